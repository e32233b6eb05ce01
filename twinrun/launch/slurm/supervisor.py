"""What the job of one run executes on its first node, outside any container."""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import pydantic

from twinrun.errors import RunFailedError, TwinrunError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.runs.folders import has_arrived
from twinrun.launch.slurm import endings, queue
from twinrun.launch.slurm.job_step import ClaimedError, JobStep
from twinrun.launch.slurm.records import Setup, Stop


def supervise(experiment_dir: str, spec: dict[str, Any], setup: dict[str, Any]) -> None:
    """Train one run in this job, and requeue the job if the run must resume.

    The run and its set-up come with the job, since a later launch may store others.
    """
    stop = threading.Event()
    # SLURM's notice of a cancel, a requeue, preemption or the time limit. What follows is its decision.
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    run, folder = RunSpec.from_json(spec), ExperimentFolder(Path(experiment_dir))
    try:
        _train(
            JobStep(
                Experiment.load(folder), folder, pydantic.TypeAdapter(Setup).validate_python(setup), run, stop
            )
        )
    except TwinrunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


def _train(step: JobStep) -> None:
    job_id, stored = os.environ["SLURM_JOB_ID"], step.folder.run(step.run.id)
    if Stop.load(step.folder):
        raise RunFailedError("The experiment has stopped.")
    if (allocation := queue.with_retries(lambda: queue.allocation(job_id))) is None:
        return
    try:
        needs_restart = step.attempt(allocation, is_own_job=True)
        # A requeue would cost the job its place in the queue.
        while needs_restart and not step.stop.is_set():
            allocation = queue.with_retries(lambda: queue.allocation(job_id))
            if allocation is None or not step.can_continue_in(allocation):
                break
            needs_restart = step.attempt(allocation, is_own_job=True)
    except ClaimedError:
        # A lost node's claim can outlive its job for a while.
        needs_restart = int(os.environ.get("SLURM_RESTART_COUNT", 0)) < step.setup.cluster.max_restarts
        if not needs_restart:
            raise
    # The ranks may die of a cancel before its signal comes here, and a requeue would revive the job.
    if needs_restart and not step.stop.is_set() and queue.with_retries(lambda: queue.allocation(job_id)):
        queue.with_retries(lambda: queue.requeue(job_id))
        print(endings.REQUEUED)
    elif not has_arrived(step.run, stored):
        raise RunFailedError(f"{step.run.name}: {stored.manifest().error}")
