"""What has to run next, as the run folders alone tell it."""

from collections.abc import Mapping

from twinrun.launch import matching
from twinrun.launch.experiment import Experiment
from twinrun.launch.runs import has_ended
from twinrun.spec import RunSpec
from twinrun.store import ExperimentFolder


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
        matching.check_fingerprints(each, folder, replicates[each.name])
    runs = unfinished(experiment.runs(replicates))
    return next(filter(None, map(unfinished, experiment.preparations(replicates))), runs) if runs else []
