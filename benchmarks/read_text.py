"""Reads large text logs in which every line is a step's line, beside a plain regex loop."""

import argparse
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MEGATRON = (
    " [2026-01-05 10:00:00.000001] iteration {step:8d}/ 9000000 | consumed samples: {samples:12d} |"
    " elapsed time per iteration (ms): {milliseconds:.1f} | throughput per GPU (TFLOP/s/GPU): 412.3 |"
    " learning rate: 3.000000E-04 | global batch size:   256 | lm loss: {loss:.6E} | loss scale: 1.0 |"
    " grad norm: {norm:.3f} | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
)
MEGATRON_NAN = MEGATRON.replace(" lm loss: {loss:.6E} |", "").replace("{norm:.3f}", "nan")
PRINTED = "step {step:5d} | loss: {loss:.6f} | lr 6.0000e-04 | norm: {norm:.4f} | dt: {milliseconds:.2f}ms\n"
PRINTED_NAN = PRINTED.replace("{loss:.6f}", "nan").replace("{norm:.4f}", "nan")
BAR = (
    "\rEpoch 0:  12%|\u2588\u258e        | {step}/9000000 [10:01<59:00, {norm:.2f}it/s, v_num=0, "
    "train_loss_step={loss:.3f}]"
)
TABLE = "{step},{loss:.4f}\n"
WIDE_TABLE = "{step},{loss:.6f},{norm:.4f},{samples},0.0003,{milliseconds:.1f}\n"
MEGATRON_REGEX = r"iteration\s+(\d+)/.*lm loss: (\S+)"
PRINTED_REGEX = r"step\s+(\d+) \| loss: (\S+)"

# The first line, the other lines, the peer's expression, and the size in MB.
LOGS = {
    "Megatron": (MEGATRON, MEGATRON, MEGATRON_REGEX, 100),
    "Megatron, NaNs": (MEGATRON, MEGATRON_NAN, None, 100),
    "Megatron, large": (MEGATRON, MEGATRON, MEGATRON_REGEX, 1000),
    "printed": (PRINTED, PRINTED, PRINTED_REGEX, 100),
    "printed, NaNs": (PRINTED, PRINTED_NAN, None, 100),
    "progress bar": (BAR, BAR, r"(\d+)/\d+ \[.*loss_step=([\d.]+)", 100),
    "table, 2 columns": ("step,loss\n" + TABLE, TABLE, r"^(\d+),([\d.]+)", 100),
    "table, 6 columns": (
        "step,loss,grad_norm,samples,lr,ms\n" + WIDE_TABLE,
        WIDE_TABLE,
        r"^(\d+),([\d.]+)",
        100,
    ),
}


def write_log(path: Path, first: str, others: str, size: int) -> int:
    step = 0
    with path.open("w") as file:
        written = file.write(f"  seq_length {'.' * 38} 4096\n")
        while written < size:
            step += 1
            wobble = step * 7919 % 1000
            written += file.write(
                (first if step == 1 else others).format(
                    step=step,
                    samples=step * 256,
                    milliseconds=950 + wobble / 10,
                    loss=2 + wobble / 997,
                    norm=0.2 + wobble / 500,
                )
            )
    return step


def with_a_regex_loop(path: Path, expression: str) -> int:
    """The usual script: only the step and the loss, and no checks."""
    pattern = re.compile(expression)
    with path.open() as file:
        return len({int(found[1]): float(found[2]) for line in file if (found := pattern.search(line))})


def measure_here(path: Path, expression: str) -> None:
    if not expression:
        from twinrun.analysis.readers import read  # Start-up has its own benchmark.
    start = time.process_time()
    points = with_a_regex_loop(path, expression) if expression else read(path)[0].steps.size
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps([time.process_time() - start, points, peak]))


def measure(path: Path, expression: str) -> list[float]:
    """In a process of its own, so that the peak memory is this reader's."""
    command = [sys.executable, __file__, "--measure", str(path), expression]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)


def main(names: list[str]) -> None:
    print(f"{'log':<17}{'MB':>5}{'lines':>11}  {'reader':<11}{'CPU s':>6}{'peak MB':>9}{'speed':>7}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.log"
        for name in names:
            first, others, expression, megabytes = LOGS[name]
            lines = write_log(path, first, others, megabytes * 10**6)
            readers = {"regex loop": expression, "twinrun": ""} if expression else {"twinrun": ""}
            # In turn, so that a change in the machine's load meets both.
            rounds = [{reader: measure(path, read) for reader, read in readers.items()} for _ in range(3)]
            best = {reader: min(timings[reader] for timings in rounds) for reader in readers}
            for reader, (seconds, points, peak) in best.items():
                assert points == lines
                speed = f"{best['regex loop'][0] / seconds:6.2f}x" if expression else ""
                print(
                    f"{name:<17}{megabytes:5}{lines:11,}  {reader:<11}{seconds:6.2f}{peak / 1e6:9.0f}{speed}"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "logs", nargs="*", metavar="LOG", help=f"of {', '.join(map(repr, LOGS))}; all by default"
    )
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if chosen.measure:
        measure_here(Path(chosen.measure[0]), chosen.measure[1])
    else:
        main(chosen.logs or list(LOGS))
