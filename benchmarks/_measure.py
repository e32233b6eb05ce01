"""Time and memory of a command, with all the processes that it starts."""

import contextlib
import sys
import tempfile
import time
from dataclasses import dataclass

import psutil

SECONDS = 1800


@dataclass(frozen=True)
class Observed:
    status: int
    output: str
    errors: str
    seconds: float
    megabytes: float
    """The most that all its processes held at once, counting shared pages once."""


def observe(arguments: list[str]) -> Observed:
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        with psutil.Popen([sys.executable, *arguments], stdout=output, stderr=errors) as process:
            while process.poll() is None:
                if time.perf_counter() - started > SECONDS:
                    process.kill()
                with contextlib.suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(member.memory_full_info().pss for member in family))
                with contextlib.suppress(psutil.TimeoutExpired):
                    process.wait(0.5)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        return Observed(process.returncode, output.read(), errors.read(), seconds, peak / 1e6)


def measure(arguments: list[str]) -> tuple[float, float]:
    """The seconds and megabytes of a command that must succeed."""
    if (ran := observe(arguments)).status:
        raise SystemExit(f"{arguments} ended with status {ran.status}")
    return ran.seconds, ran.megabytes
