"""Why ranks or a job ended early, as their logs tell it, and whether another attempt could get further."""

import re
from pathlib import Path

from twinrun.formats.stored_files import log_tail

_TASK_ENDING = re.compile(r"^srun: error: (\S+): tasks? ([\d,-]+): (.+)$", re.MULTILINE)
_SRUN_ERROR = re.compile(r"^(?:srun|slurmstepd\S*): (?:error: |unrecognized ).+$", re.MULTILINE)
_INFRASTRUCTURE_ERROR = re.compile(
    r"Node failure|Address already in use|EADDRINUSE|Dist(?:Network|Store)Error|nccl(?:System|Remote)Error"
    r"|uncorrectable ECC|CUDA-capable device\(s\) is/are busy"
)
_JOB_ENDING = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ (?:DUE TO ([A-Z ]+))?", re.IGNORECASE)
_JOB_START = "Starting with JobEnvironment"
CANCELLED = "its job was cancelled"
TIMED_OUT = "its job hit the time limit"
PREEMPTED = "its job was preempted"
REQUEUED = "The job has requeued itself."
_CLUSTER_REASONS = {
    "TIME LIMIT": TIMED_OUT,
    "PREEMPTION": PREEMPTED,
    "NODE FAILURE": "a node of its job failed",
}


def why_ranks_ended(log: Path, status: int) -> str:
    """Say why the ranks ended. srun lists first the task that ended first, and kills the others."""
    text = log_tail(log)
    if first := _TASK_ENDING.search(text):
        return f"rank {first[2]} on {first[1]} ended: {first[3]}"
    return complaint[0] if (complaint := _SRUN_ERROR.search(text)) else f"srun ended with status {status}"


def is_infrastructure_failure(log: Path, status: int) -> bool:
    """Tell whether a signal, the network or a device ended ranks that took no step, not the config."""
    text = log_tail(log)
    first = _TASK_ENDING.search(text)
    was_killed = not first[3].startswith("Exited") if first else status < 0
    return was_killed or bool(_INFRASTRUCTURE_ERROR.search(text))


def why_job_ended(log: Path) -> str | None:
    """Say why SLURM ended a job that has left the queue, or return None if it did not.

    The log outlasts SLURM's own memory. A job whose last word is of a requeue was cancelled while queued.
    """
    latest_start = log_tail(log).rpartition(_JOB_START)[2] if log.exists() else ""
    if ending := _JOB_ENDING.search(latest_start):
        reason = (ending[1] or "").strip().upper()
        return _CLUSTER_REASONS.get(reason, CANCELLED)
    return CANCELLED if REQUEUED in latest_start else None
