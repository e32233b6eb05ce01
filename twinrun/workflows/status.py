"""How far an experiment has come, and ending its jobs."""

import contextlib
import math
import statistics

from twinrun.errors import InputError, RunFailedError
from twinrun.formats.results import Result
from twinrun.formats.status import Cancelled, Status
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import Experiment, PlannedComparison
from twinrun.launch.slurm import queue
from twinrun.launch.slurm.records import Stop, Submission
from twinrun.launch.survey import survey
from twinrun.wording import amount


def status(folder: ExperimentFolder) -> Status:
    experiment = Experiment.load(folder)
    result = Result.load(folder.result) if folder.result.exists() else None
    experiment, being_tuned = _as_tuned(experiment, folder)
    progress = survey(experiment, folder)
    return Status(
        name=experiment.name,
        folder=folder.path,
        progress=progress,
        result=result,
        provisional={}
        if result
        else {
            planned.name: "no provisional delta before tuning has ended."
            if planned.name in being_tuned
            else _provisional(planned, folder)
            for planned in experiment.comparisons
        },
    )


def _as_tuned(experiment: Experiment, folder: ExperimentFolder) -> tuple[Experiment, set[str]]:
    """Return the experiment at the values chosen so far, and the comparisons that are still being tuned."""
    names = {planned.name for planned in experiment.comparisons if planned.tuning}
    if names:
        # Imported here, so that no other experiment's status waits for SciPy.
        from twinrun.workflows.tuning import tune

        # The launch has said why tuning chose nothing, and the runs are still worth listing.
        with contextlib.suppress(InputError):
            tuned = tune(experiment, folder)
            return tuned.experiment, names - tuned.choices.keys()
    return experiment, names


def cancel(folder: ExperimentFolder) -> Cancelled:
    """End the jobs that the experiment submitted, and no others."""
    if not folder.submission.exists():
        raise InputError(f"{folder.path} was not launched on SLURM. Ctrl-C ends a local launch.")
    with folder.submitting():
        job_ids = [job.id for job in queue.jobs() if job.owner == queue.owner_key(folder)]
        is_over = folder.result.exists() or folder.stop.exists()
        if not is_over:
            # First, so that no job of it submits or requeues another.
            Stop("It was cancelled. Launch again to resume.", RunFailedError.exit_status).save(folder)
        queue.cancel(job_ids)
    return Cancelled(
        job_ids=job_ids, allocation=None if is_over else Submission.load(folder).setup.cluster.job_id
    )


def _provisional(planned: PlannedComparison, folder: ExperimentFolder) -> str:
    """The delta over the second half of the steps that every started pair of runs has taken.

    It has no interval, since it must not pass for a verdict.
    """
    if planned.baseline[0].held_out:
        return "no provisional delta, since an ablation's training losses are not comparable."
    pairs = []
    for pair in zip(planned.baseline, planned.candidate, strict=True):
        curves = [
            {row["step"]: row["loss"] for row in folder.run(run.id).metrics() if "loss" in row}
            for run in pair
        ]
        if not all(0 < loss < math.inf for curve in curves for loss in curve.values()):
            return "no provisional delta, since a run has diverged."
        # Whole pairs only: where seeds vary, a run without its partner would bring its seed's luck along.
        if all(curves):
            pairs.append(curves)
    shared = sorted(set.intersection(*(set(curve) for pair in pairs for curve in pair))) if pairs else []
    if not shared:
        return "no provisional delta before both runs of a pair have taken a step."
    steps = shared[len(shared) // 2 :]
    delta = statistics.fmean(math.log(theirs[step] / ours[step]) for ours, theirs in pairs for step in steps)
    return (
        f"provisional delta {amount(100 * math.expm1(delta))} over steps {steps[0]:.0f} to {steps[-1]:.0f}, "
        f"from {len(pairs)} of {max(planned.analysis.replicates, len(pairs))} runs an arm. It may be noise."
    )
