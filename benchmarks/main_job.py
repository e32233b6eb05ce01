"""Wall time and peak memory of the main job and of its repeat, beside one import of Megatron."""

import contextlib
import subprocess
import sys
import tempfile
import time

import psutil

SECONDS = 900
IMPORT_MEGATRON = "import megatron.core"


def measure(arguments: list[str]) -> tuple[float, float]:
    """Seconds, and the most megabytes that all its processes held at once, counting shared pages once."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            if time.perf_counter() - started > SECONDS:
                process.kill()
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(1)
    if process.returncode:
        raise SystemExit(f"{arguments} ended with status {process.returncode}")
    return time.perf_counter() - started, peak / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        job = ["-m", "twinrun", "launch", "arm=gtp64", "optimizer=muon", f"out={out}"]
        commands = {
            "main job, 6 runs": job,
            "the same again": job,
            f"  peer: {IMPORT_MEGATRON}": ["-c", IMPORT_MEGATRON],
        }
        print(f"{'command':<30}{'wall s':>8}{'peak MB':>9}")
        for label, arguments in commands.items():
            seconds, megabytes = measure(arguments)
            print(f"{label:<30}{seconds:8.1f}{megabytes:9.0f}")


if __name__ == "__main__":
    main()
