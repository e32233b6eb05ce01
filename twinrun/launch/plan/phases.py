"""What has to run next, as the run folders alone tell it. A phase is the runs that can start together."""

from collections.abc import Mapping, Sequence

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan import matching
from twinrun.launch.plan.experiment import Experiment, smoke_runs
from twinrun.launch.runs.folders import has_ended

TITLES = {
    "preflight": "Judging each arm on one GPU",
    "init": "Saving the shared init and indexing the data",
    "check": "Checking what each arm loads",
    "smoke": "Taking each arm's first steps",
    "train": "Training",
}


def next_phase(
    experiment: Experiment, folder: ExperimentFolder, replicates: Mapping[str, int]
) -> list[RunSpec]:
    """The runs that can all start now, for this many runs an arm in each comparison. Empty at the end.

    Raises:
        InputError: the fingerprints measured so far show that the arms are not matched.
    """

    def unfinished(runs: list[RunSpec]) -> list[RunSpec]:
        return [run for run in runs if not has_ended(folder.run(run.id))]

    for each in experiment.comparisons:
        matching.check_fingerprints(each.name, list(each.runs(replicates[each.name])), folder)
    runs = unfinished(experiment.runs(replicates))
    return next(filter(None, map(unfinished, experiment.preparations(replicates))), runs) if runs else []


def smoke_phase(
    needed: Sequence[RunSpec], experiment: Experiment, folder: ExperimentFolder, steps: int
) -> list[RunSpec]:
    """The smoke runs that must end before these runs start. An arm whose first run has ended needs none."""
    untried = {run.id for run in needed} & {arm.id for arm in experiment.arms()}
    smokes = smoke_runs([run for run in needed if run.id in untried], steps)
    for run in smokes:
        if (stored := folder.run(run.id)).exists() and stored.manifest().state == "diverged":
            raise InputError(
                f"Arm {run.arm} diverged in its smoke run, so no run was submitted. To train it anyway, "
                f"set cluster.smoke_steps=0.\nIts log is {stored.log(stored.attempts()[-1])}"
            )
    return [run for run in smokes if not has_ended(folder.run(run.id))]
