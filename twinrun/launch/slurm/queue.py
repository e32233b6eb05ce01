"""Ask SLURM about jobs, and tell it to end or requeue them. None of this needs accounting.

A job's name says which experiment submitted it and what it trains. So no stored job id, which SLURM will one
day give to another job, is ever acted on.
"""

import logging
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec, digest_of
from twinrun.formats.store import ExperimentFolder

_Answer = TypeVar("_Answer")
_ANSWER_SECONDS = 300
_PAUSE_SECONDS = (10, 60, 300)
_LINE = re.compile(r"(\d+)\|(\w+)\|(.*)\|[\w-]*\.twinrun\.(\w+)\.(\w+)")
_DURATION = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


class SlurmError(InputError):
    """SLURM refused, or did not answer."""


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    reason: str
    """Why it is pending."""
    owner: str
    """The `owner_key` of the experiment that submitted it."""
    work: str
    """Its `work_key`."""


def owner_key(folder: ExperimentFolder) -> str:
    """Return the part of a job's name that identifies the experiment which submitted it."""
    return digest_of(str(folder.path))[:12]


def work_key(folder: ExperimentFolder, run: RunSpec | None) -> str:
    """Return the part of a job's name that identifies its run or, given None, the analysis.

    Experiments in one `out` may share a run, and then give it the same key.
    """
    return digest_of(str(folder.run(run.id).path if run else folder.result))[:12]


def job_name(folder: ExperimentFolder, run: RunSpec | None) -> str:
    label = re.sub(r"[^A-Za-z0-9_-]+", "_", run.name)[:40] if run else "analysis"
    return f"{label}.twinrun.{owner_key(folder)}.{work_key(folder, run)}"


def require(*programs: str) -> None:
    for program in programs:
        if shutil.which(program) is None:
            raise InputError(
                f"There is no `{program}` on the PATH, so this machine cannot reach SLURM. "
                "Use a login node of the cluster, or load its SLURM module."
            )


def call(*words: str, stdin: str = "") -> str:
    """Run one of SLURM's commands and return its output. An error is passed on in SLURM's words."""
    require(words[0])
    # SQUEUE_STATES and its like would hide jobs, which would then be submitted twice or never cancelled.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            words,
            input=stdin,
            env=env,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"SLURM's {words[0]} did not answer within {_ANSWER_SECONDS} s.") from None
    if done.returncode:
        raise SlurmError(f"SLURM's {words[0]} said: {done.stderr.strip() or done.returncode}")
    return done.stdout


def with_retries(ask: Callable[[], _Answer]) -> _Answer:
    """Repeat a request after longer and longer pauses, since a busy controller drops some."""
    for pause in _PAUSE_SECONDS:
        try:
            return ask()
        except SlurmError as error:
            logging.getLogger(__name__).warning(f"{error}\nTrying again in {pause} s.")
            time.sleep(pause)
    return ask()


def jobs() -> list[Job]:
    """List this user's twinrun jobs that are still in the queue, with one query."""
    lines = _squeue("--me", "--format=%i|%T|%r|%j").splitlines()
    return [Job(*found.groups()) for found in map(_LINE.fullmatch, lines) if found]


def cancel(ids: Iterable[str]) -> None:
    if ids := list(ids):
        call("scancel", "--quiet", *ids)


def release(ids: Iterable[str]) -> None:
    if ids := list(ids):
        call("scontrol", "release", ",".join(ids))


def requeue(job_id: str) -> None:
    call("scontrol", "requeue", job_id)


@dataclass(frozen=True)
class Allocation:
    job_id: str
    nodes: list[str]
    seconds_left: int | None
    """None without a time limit."""


def allocation(job_id: str) -> Allocation | None:
    """Return a running job's nodes and time left, or None if it is not running."""
    state, _, held = _squeue(f"--jobs={job_id}", "--format=%T|%L|%N").strip().partition("|")
    if state != "RUNNING":
        return None
    left, _, nodes = held.partition("|")
    seconds = None
    if found := _DURATION.fullmatch(left):
        seconds = sum(
            int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True)
        )
    return Allocation(job_id, call("scontrol", "show", "hostnames", nodes).split(), seconds)


def is_preempted(job_id: str) -> bool:
    """Tell whether a job is in its grace time, when SLURM signals its steps and not its script."""
    return _squeue(f"--jobs={job_id}", "--Format=PreemptTime").strip()[:1].isdigit()


def _squeue(*flags: str) -> str:
    return call("squeue", "--noheader", "--all", *flags)
