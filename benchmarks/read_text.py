"""Reads a 1 GB Megatron log in which every line is an iteration line, beside a plain regex loop."""

import argparse
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LINE = (
    " [2026-01-05 10:00:00.000001] iteration {step:8d}/ 9000000 | consumed samples: {samples:12d} |"
    " elapsed time per iteration (ms): {milliseconds:.1f} | throughput per GPU (TFLOP/s/GPU): 412.3 |"
    " learning rate: 3.000000E-04 | global batch size:   256 | lm loss: {loss:.6E} | loss scale: 1.0 |"
    " grad norm: {norm:.3f} | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
)


def write_log(path: Path, size: int) -> int:
    step = 0
    with path.open("w") as file:
        written = file.write(f"  seq_length {'.' * 38} 4096\n")
        while written < size:
            step += 1
            wobble = step * 7919 % 1000
            written += file.write(
                LINE.format(
                    step=step,
                    samples=step * 256,
                    milliseconds=950 + wobble / 10,
                    loss=2 + wobble / 997,
                    norm=0.2 + wobble / 500,
                )
            )
    return step


def with_twinrun(path: Path) -> int:
    from twinrun.analysis.readers import read

    [run] = read(path)
    return run.steps.size


def with_a_regex_loop(path: Path) -> int:
    """The usual script: only the step and the loss, and no checks."""
    pattern = re.compile(r"iteration\s+(\d+)/.*lm loss: (\S+)")
    with path.open() as file:
        return len({int(found[1]): float(found[2]) for line in file if (found := pattern.search(line))})


READERS = {"twinrun": with_twinrun, "regex loop": with_a_regex_loop}


def measure_here(reader: str, path: Path) -> None:
    if reader == "twinrun":
        import twinrun.analysis.readers  # noqa: F401  Start-up has its own benchmark.
    wall, cpu = time.perf_counter(), time.process_time()
    points = READERS[reader](path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps([points, time.perf_counter() - wall, time.process_time() - cpu, peak]))


def measure(reader: str, path: Path) -> list[float]:
    """In a process of its own, so that the peak memory is this reader's."""
    command = [sys.executable, __file__, "--measure", reader, str(path)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)


def main() -> None:
    print(f"{'reader':<11}{'MB':>6}{'lines':>11}{'wall s':>8}{'CPU s':>7}{'MB/CPU s':>10}{'peak MB':>9}")
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.log"
        for size in (10**8, 10**9):
            lines = write_log(path, size)
            for reader in READERS:
                points, wall, cpu, peak = min(
                    (measure(reader, path) for _ in range(3)), key=lambda run: run[1]
                )
                assert points == lines
                print(
                    f"{reader:<11}{size / 1e6:6.0f}{lines:11,}{wall:8.2f}{cpu:7.2f}"
                    f"{size / 1e6 / cpu:10.0f}{peak / 1e6:9.0f}"
                )
                if reader == "twinrun":
                    seconds.append(cpu)
    print(f"Ten times the lines cost twinrun {seconds[1] / seconds[0]:.1f} times the CPU time.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    if chosen := parser.parse_args().measure:
        measure_here(chosen[0], Path(chosen[1]))
    else:
        main()
