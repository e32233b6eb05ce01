"""What the job of one run executes on its first node, outside any container."""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import pydantic

from twinrun.errors import RunFailedError, TwinrunError
from twinrun.launch.experiment import Experiment
from twinrun.launch.runs import has_ended
from twinrun.launch.slurm import queue
from twinrun.launch.slurm.records import Setup, Stop
from twinrun.launch.slurm.step import Step
from twinrun.spec import RunSpec
from twinrun.store import ExperimentFolder


def supervise(experiment_dir: str, spec: dict[str, Any], setup: dict[str, Any]) -> None:
    """The run and its set-up come with the job, since a later launch may store others."""
    stop = threading.Event()
    # SLURM's notice of a cancel, a requeue, preemption or the time limit. What follows is its decision.
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    folder, run, job_id = (
        ExperimentFolder(Path(experiment_dir)),
        RunSpec.from_json(spec),
        os.environ["SLURM_JOB_ID"],
    )
    try:
        if Stop.load(folder) or not (allocation := queue.allocation(job_id)):
            return
        step = Step(
            Experiment.load(folder), folder, pydantic.TypeAdapter(Setup).validate_python(setup), run, stop
        )
        # The ranks may die of a cancel before its signal comes here, and a requeue would revive the job.
        if step.attempt(allocation, is_own_job=True) and not stop.is_set() and queue.allocation(job_id):
            queue.requeue(job_id)
        elif not has_ended(folder.run(run.id)):
            raise RunFailedError(f"{run.name}: {folder.run(run.id).manifest().error}")
    except TwinrunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
