"""Times `twinrun --help` and a comparison of small files, beside Python's own start and SciPy's import."""

import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATS = 5


def measure(arguments: list[str]) -> tuple[float, float, bool]:
    """Median wall and CPU seconds, and whether torch was imported."""
    traced = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments],
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
    )
    imports_torch = any(line.rpartition("|")[2].strip() == "torch" for line in traced.stderr.splitlines())
    walls, cpus = [], []
    for _ in range(REPEATS):
        wall, cpu = time.perf_counter(), children_cpu()
        subprocess.run([sys.executable, *arguments], capture_output=True, check=True, timeout=120)
        walls.append(time.perf_counter() - wall)
        cpus.append(children_cpu() - cpu)
    return statistics.median(walls), statistics.median(cpus), imports_torch


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def write_runs(folder: Path) -> list[str]:
    generator = random.Random(0)
    paths = [folder / f"run{index}.csv" for index in range(6)]
    for path in paths:
        offset = generator.gauss(0, 0.002)
        rows = (
            f"{step},{3 + 50 / (step + 10) + offset + generator.gauss(0, 0.01)}\n" for step in range(1, 1001)
        )
        path.write_text("step,loss\n" + "".join(rows))
    return [str(path) for path in paths]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        runs = write_runs(Path(folder))
        commands = {
            "twinrun --help": ["-m", "twinrun", "--help"],
            "  peer: an empty Python": ["-c", "pass"],
            "twinrun read, 1,000 steps": ["-m", "twinrun", "read", runs[0]],
            "twinrun compare, 3 against 3": ["-m", "twinrun", "compare", "-a", *runs[:3], "-b", *runs[3:]],
            "  peer: import scipy.stats": ["-c", "import scipy.stats"],
        }
        print(f"{'command':<30}{'wall s':>8}{'CPU s':>8}  imports torch")
        for label, arguments in commands.items():
            wall, cpu, imports_torch = measure(arguments)
            print(f"{label:<30}{wall:8.2f}{cpu:8.2f}  {'yes' if imports_torch else 'no'}")


if __name__ == "__main__":
    main()
