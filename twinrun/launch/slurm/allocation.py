"""Train runs as steps of an allocation that the user holds, as many at a time as its nodes allow."""

import concurrent.futures
import dataclasses
import threading
from collections.abc import Sequence
from queue import SimpleQueue

from twinrun.errors import InputError, RunFailedError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.progress import OpenDisplay, following
from twinrun.launch.runs import folders
from twinrun.launch.slurm import queue, submitting
from twinrun.launch.slurm.job_step import JobStep, minutes_to_train
from twinrun.launch.slurm.records import Setup, Stop, Submission
from twinrun.launch.slurm.shape import shape_of

_WATCH_SECONDS = 1


def check(runs: Sequence[RunSpec], setup: Setup) -> list[list[str]]:
    """Check that the allocation can hold the runs, and split its nodes into groups that each fit one."""
    held = queue.allocation(str(setup.cluster.job_id))
    if held is None:
        raise InputError(f"cluster.job_id: job {setup.cluster.job_id} is not running.")
    nodes, size = (
        held.nodes[: setup.budget.max_nodes],
        max(shape_of(run, setup.cluster).nodes for run in runs),
    )
    if size > len(nodes):
        raise InputError(f"A run needs {size} nodes, and job {held.job_id} has {len(nodes)}.")
    return [nodes[first : first + size] for first in range(0, len(nodes) - size + 1, size)]


def train(
    needed: Sequence[RunSpec],
    experiment: Experiment,
    folder: ExperimentFolder,
    open_display: OpenDisplay | None,
) -> None:
    """Train the runs in the allocation. If one fails, the others still end before that is raised."""
    with folder.submitting():
        submission = Submission.load(folder)
        submitting.prepare(needed, experiment, folder, submission)
        submission.save(folder)
    setup, stop, free = submission.setup, threading.Event(), SimpleQueue[list[str]]()
    for group in check(needed, setup):
        free.put(group)

    def train_to_the_end(run: RunSpec) -> None:
        group, step = free.get(), JobStep(experiment, folder, setup, run, stop)
        try:
            while not stop.is_set():
                held = queue.allocation(str(setup.cluster.job_id))
                if held is None or _is_about_to_end(held, run, setup):
                    raise RunFailedError(
                        f"Job {setup.cluster.job_id} has ended, or is about to. {folders.HOW_TO_RESUME}"
                    )
                own_nodes = dataclasses.replace(held, nodes=group[: shape_of(run, setup.cluster).nodes])
                if not step.attempt(own_nodes, is_own_job=False):
                    return
        finally:
            free.put(group)

    with (
        following(needed, open_display) as progress,
        concurrent.futures.ThreadPoolExecutor(free.qsize()) as pool,
    ):
        active = {pool.submit(train_to_the_end, run): run for run in needed}
        errors = []
        try:
            while active:
                for future in concurrent.futures.wait(active, _WATCH_SECONDS).done:
                    run = active.pop(future)
                    errors += [error] if (error := future.exception()) else []
                    progress.ended(run, folder.run(run.id).manifest().state)
                if stopped := Stop.load(folder):
                    raise stopped.error()
                for run in (run for future, run in active.items() if future.running()):
                    progress.reached(run, folder.run(run.id).last_step())
        finally:
            stop.set()
    if errors:
        raise errors[0]
    folders.raise_failures(needed, folder)


def _is_about_to_end(held: queue.Allocation, run: RunSpec, setup: Setup) -> bool:
    """Tell whether too little time is left to train and save."""
    return (
        run.takes_steps
        and held.seconds_left is not None
        and not minutes_to_train(run, setup.cluster, held.seconds_left)
    )
