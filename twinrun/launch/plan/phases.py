"""What has to run next, as the run folders alone tell it. A phase is the runs that can start together."""

import dataclasses
from collections.abc import Mapping, Sequence

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan import matching
from twinrun.launch.plan.early_looks import EarlyLook
from twinrun.launch.plan.experiment import Experiment, PlannedComparison, merged, smoke_runs
from twinrun.launch.runs.folders import has_arrived, has_ended

_TITLES = {
    "preflight": "Judging each arm on one GPU",
    "init": "Saving the shared init and indexing the data",
    "check": "Checking what each arm loads",
    "smoke": "Taking each arm's first steps",
    "record": "Recording each arm's steps",
    "train": "Training",
}


def title(phase: Sequence[RunSpec]) -> str:
    if phase[0].is_tuning_run and phase[0].purpose == "train":
        return "Tuning"
    pauses = " or ".join(dict.fromkeys(f"{run.pause_at:,}" for run in phase if run.pause_at))
    return f"Training up to the look at step {pauses}" if pauses else _TITLES[phase[0].purpose]


def next_phase(
    experiment: Experiment,
    folder: ExperimentFolder,
    replicates: Mapping[str, int],
    look: EarlyLook | None = None,
) -> list[RunSpec]:
    """Return the runs that can all start now, for this many runs an arm in each comparison. Empty at the end.

    For an early look, that end is the look's step, and the runs pause there.

    Raises:
        InputError: the fingerprints measured so far show that the arms are not matched.
    """

    def unfinished(runs: list[RunSpec]) -> list[RunSpec]:
        return [run for run in runs if not has_arrived(run, folder.run(run.id))]

    for comparison in experiment.comparisons:
        matching.check_fingerprints(
            comparison.name, list(comparison.runs(replicates[comparison.name])), folder
        )
    runs = experiment.runs(replicates)
    runs = unfinished([dataclasses.replace(run, pause_at=look.step(run)) for run in runs] if look else runs)
    return next(filter(None, map(unfinished, experiment.preparations(replicates))), runs) if runs else []


def tuning_phase(
    wanted: Sequence[tuple[PlannedComparison, list[RunSpec]]], folder: ExperimentFolder
) -> list[RunSpec]:
    """Return those of each comparison's tuning runs that can start now, or their preparations."""
    phases = merged(planned.preparations(runs) for planned, runs in wanted)
    phases += merged([runs] for _, runs in wanted)
    unfinished = ([run for run in phase if not has_ended(folder.run(run.id))] for phase in phases)
    return next(filter(None, unfinished), [])


def smoke_phase(
    needed: Sequence[RunSpec], experiment: Experiment, folder: ExperimentFolder, steps: int
) -> list[RunSpec]:
    """Return the smoke runs that must end before these runs start.

    An arm whose first run has ended needs none.
    """
    arms = {arm.id: arm for arm in experiment.arms()}
    smokes = smoke_runs([arms[run.id] for run in needed if run.id in arms], steps)
    # A value that diverges is for tuning to pass over.
    for run in (run for run in smokes if not run.is_tuning_run):
        if (stored := folder.run(run.id)).exists() and stored.manifest().state == "diverged":
            raise InputError(
                f"Arm {run.arm} diverged in its smoke run, so no run was submitted. To train it anyway, "
                f"set cluster.smoke_steps=0.\nIts log is {stored.log(stored.attempts()[-1])}"
            )
    return [run for run in smokes if not has_ended(folder.run(run.id))]
