"""Time and memory of a command, with all the processes that it starts."""

import contextlib
import subprocess
import sys
import time

import psutil

SECONDS = 1800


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
                process.wait(0.5)
    if process.returncode:
        raise SystemExit(f"{arguments} ended with status {process.returncode}")
    return time.perf_counter() - started, peak / 1e6
