"""What has to run next, as the run folders alone tell it."""

from collections.abc import Mapping, Sequence

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan import matching, preparation
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.runs.folders import has_ended


def next_stage(
    experiment: Experiment, folder: ExperimentFolder, replicates: Mapping[str, int]
) -> list[RunSpec]:
    """The jobs that can all start now, for this many runs an arm in each comparison. Empty at the end.

    Raises:
        InputError: the fingerprints measured so far show that the arms are not matched.
    """

    def unfinished(jobs: list[RunSpec]) -> list[RunSpec]:
        return [job for job in jobs if not has_ended(folder.run(job.id))]

    for each in experiment.comparisons:
        matching.check_fingerprints(each.name, list(each.runs(replicates[each.name])), folder)
    runs = unfinished(experiment.runs(replicates))
    return next(filter(None, map(unfinished, experiment.preparations(replicates))), runs) if runs else []


def smoke_stage(
    needed: Sequence[RunSpec], experiment: Experiment, folder: ExperimentFolder, steps: int
) -> list[RunSpec]:
    """The smoke jobs that must end before these jobs start. An arm whose first run has ended needs none."""
    untried = {run.id for run in needed} & {arm.id for arm in experiment.arms()}
    smokes = preparation.smoke_jobs([run for run in needed if run.id in untried], steps)
    for job in smokes:
        if (stored := folder.run(job.id)).exists() and stored.manifest().state == "diverged":
            raise InputError(
                f"Arm {job.arm} diverged in its smoke run, so no run was submitted. To train it anyway, "
                f"set cluster.smoke_steps=0.\nIts log is {stored.log(stored.attempts()[-1])}"
            )
    return [job for job in smokes if not has_ended(folder.run(job.id))]
