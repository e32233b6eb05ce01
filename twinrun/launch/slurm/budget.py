"""GPU-hours: what an experiment has used, what its runs will take, and whether the budget allows them."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder, RunFolder
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan.early_looks import EarlyLook
from twinrun.launch.plan.experiment import Experiment, smoke_runs
from twinrun.launch.runs.folders import has_ended
from twinrun.launch.slurm.records import Setup, Usage
from twinrun.launch.slurm.shape import shape_of
from twinrun.wording import hours

_BASES = ("the arms' own step times", "budget.step_seconds", "one full time limit a run")


@dataclass(frozen=True)
class Cost:
    gpu_hours: float
    basis: str
    is_timed: bool
    """Whether every run's step time is known."""


def used_by(stored: RunFolder, folder: ExperimentFolder) -> float:
    """Return the GPU-hours that this experiment has spent on one run."""
    usages = (usage for usage in Usage.of(stored) if usage.experiment == folder.path.name)
    return sum(usage.gpus * usage.seconds for usage in usages) / 3600


def used(experiment: Experiment, folder: ExperimentFolder, setup: Setup) -> float:
    """Return the GPU-hours that the experiment has spent on all its runs."""
    return sum(
        used_by(folder.run(run.id), folder)
        for run in experiment.runs_and_preparations(setup.cluster.smoke_steps)
    )


def estimate(
    runs: Iterable[RunSpec],
    experiment: Experiment,
    folder: ExperimentFolder,
    setup: Setup,
    *,
    fresh: bool = False,
    look: EarlyLook | None = None,
) -> Cost:
    """Estimate the GPU-hours of the steps that these runs have left, without start-up and saving.

    That is to their end, unless a `look` is given: no run starts that the budget could not finish.
    """
    arm_of = {run.id: arm for arm in experiment.replicate_sets() for run in arm}
    # A value that tuning has yet to try goes by the arm's first one, if it takes as many steps.
    first_of = {(run.arm, run.last_step): run for run in experiment.arms()}
    timed: dict[str, float | None] = {}
    gpu_seconds, bases = 0.0, set()
    for run in runs:
        stored, gpus = folder.run(run.id), shape_of(run, setup.cluster).gpus
        if not gpus or run.id not in arm_of or (has_ended(stored) and not fresh):
            continue
        arm = arm_of[run.id]
        if arm[0].id not in timed:
            first = first_of.get((run.arm, run.last_step), arm[0]) if run.tuned else arm[0]
            smokes = smoke_runs([first], setup.cluster.smoke_steps)
            timed[arm[0].id] = _step_seconds([*arm, first, *smokes], folder)
        saved = None if fresh else trainer_of(run).saved_step(stored.checkpoints)
        steps = run.final_step - (saved or run.first_step)
        guesses = (
            timed[arm[0].id],
            setup.budget.step_seconds,
            60 * setup.cluster.time_minutes / max(steps, 1),
        )
        basis, seconds = next(guess for guess in zip(_BASES, guesses, strict=True) if guess[1] is not None)
        if look:
            steps = max(steps - (run.last_step - look.step(run)), 0)
        gpu_seconds += gpus * steps * (seconds or 0)
        bases.add(basis)
    return Cost(gpu_seconds / 3600, " and ".join(sorted(bases)), is_timed=_BASES[-1] not in bases)


def refusal(needed: Cost, used_hours: float, setup: Setup) -> str | None:
    """Explain why the budget does not allow this much more, or return None if it does."""
    limit = setup.budget.gpu_hours
    if limit is None or used_hours + needed.gpu_hours <= limit:
        return None
    if not needed.gpu_hours:
        return f"budget.gpu_hours is {limit:g}, and {hours(used_hours)} are used."
    return (
        f"budget.gpu_hours is {limit:g}, {hours(used_hours)} are used, and the next runs would take "
        f"{hours(needed.gpu_hours)}, going by {needed.basis}."
    )


def check_nodes(runs: Sequence[RunSpec], setup: Setup) -> None:
    for run in runs:
        nodes = shape_of(run, setup.cluster).nodes
        if nodes > (setup.budget.max_nodes or nodes):
            raise InputError(
                f"Arm {run.arm} needs {nodes} nodes, and budget.max_nodes is {setup.budget.max_nodes}."
            )


def _step_seconds(runs: Iterable[RunSpec], folder: ExperimentFolder) -> float | None:
    for run in runs:
        # The first step also compiles and warms up.
        if times := [
            row["step_seconds"] for row in folder.run(run.id).metrics()[1:] if "step_seconds" in row
        ]:
            return statistics.median(times)
    return None
