"""Have each arm's trainer check and resolve its flags, before any run starts."""

import itertools
from collections.abc import Mapping

from twinrun.errors import InputError, about_arm
from twinrun.formats.spec import RunSpec, Settings
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan.experiment import Experiment
from twinrun.processes.workers import Workers
from twinrun.secrets import without_secrets

_AT_ONCE = 4


def resolve(experiment: Experiment, folder: ExperimentFolder, workers: Workers) -> dict[str, Settings]:
    """The resolved settings of every run, by its id. An arm that has run before is not asked again."""
    arms = [arm for each in experiment.comparisons for arm in (each.baseline, each.candidate)]
    firsts = {arm[0].id: arm[0] for arm in arms}
    known = {id_: folder.run(id_).manifest().settings for id_ in firsts if folder.run(id_).exists()}
    new = [run for run in firsts.values() if run.id not in known]
    for start in range(0, len(new), _AT_ONCE):
        asked = [(run, trainer_of(run).resolve(run, workers)) for run in new[start : start + _AT_ONCE]]
        for run, answer in asked:
            with about_arm(run.arm):
                known[run.id] = without_secrets(answer())
    return {run.id: {**known[arm[0].id], **_own_settings(run)} for arm in arms for run in arm}


def check_comparisons(experiment: Experiment, settings: Mapping[str, Settings], workers: Workers) -> None:
    """Refuse arms that would not be matched, or would not record a declared metric."""
    for each in experiment.comparisons:
        baseline, candidate = each.runs(1)
        try:
            trainer_of(baseline).check_pair(baseline, candidate, settings, workers)
        except InputError as error:
            raise InputError(f"{each.name}: {error}") from None
        for run, metric in itertools.product((baseline, candidate), each.analysis.metrics):
            trainer_of(run).check_metric(metric, run, settings[run.id])


def code_settings(run: RunSpec) -> Settings:
    sources = {"code": run.code, "script": run.script}
    return {key: f"{source.name} ({source.digest[:8]})" for key, source in sources.items() if source}


def _own_settings(run: RunSpec) -> Settings:
    """What an arm can change beside its trainer's flags, and what its replicates can."""
    return {
        **run.seed_setting,
        **code_settings(run),
        **({} if run.words else {"code.pad_for_alignment": str(run.pad_for_alignment)}),
        **{f"env.{name}": value for name, value in run.variables.items()},
    }
