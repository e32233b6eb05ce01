"""Times `twinrun compare` on many large logs, with all cores and with one."""

import os
import tempfile
from pathlib import Path

import numpy as np
from _measure import observe

RUNS_AN_ARM, STEPS = 10, 200_000


def write_logs(folder: Path) -> list[str]:
    random, steps = np.random.default_rng(0), np.arange(1, STEPS + 1)
    paths = [folder / f"run{index}.csv" for index in range(2 * RUNS_AN_ARM)]
    for path in paths:
        loss = (2 + 8 * steps**-0.3) * random.normal(random.normal(1, 2e-4), 0.01, STEPS)
        rows = map(
            "{},{:.6f},{:.4f}\n".format, steps.tolist(), loss.tolist(), random.uniform(1, 2, STEPS).tolist()
        )
        path.write_text("step,loss,grad_norm\n" + "".join(rows))
    return [str(path) for path in paths]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        logs = write_logs(Path(folder))
        print(f"{len(logs)} CSV files, {sum(Path(log).stat().st_size for log in logs) / 1e6:.0f} MB")
        print("cores  wall s  CPU s  peak MB")
        command = ["-m", "twinrun", "compare", "-a", *logs[:RUNS_AN_ARM], "-b", *logs[RUNS_AN_ARM:], "--json"]
        answers = set()
        for cores in (os.cpu_count(), 1):
            os.environ["LOKY_MAX_CPU_COUNT"] = str(cores)
            before = sum(os.times()[2:4])
            ran = observe(command)
            print(f"{cores:5}{ran.seconds:8.1f}{sum(os.times()[2:4]) - before:7.1f}{ran.megabytes:9.0f}")
            answers.add((ran.status, ran.output))
        if len(answers) != 1 or ran.status:
            raise SystemExit(f"The answers differ, or the command failed: {ran.errors}")


if __name__ == "__main__":
    main()
