"""Have each arm's trainer check and resolve its flags, before any run starts."""

import contextlib
import itertools
from collections.abc import Mapping

from twinrun.errors import InputError, about_arm
from twinrun.formats.spec import ModelSize, RunSpec, Settings
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.plan.grids import Grid
from twinrun.launch.plan.tuning import idle_setting
from twinrun.processes.workers import Workers
from twinrun.secrets import without_secrets

_AT_ONCE = 4


def resolve(experiment: Experiment, folder: ExperimentFolder, workers: Workers) -> dict[str, Settings]:
    """Return the resolved settings of every run, by its id. An arm that has run before is not asked again.

    A value that tuning would add, and that the trainer refuses, has none.
    """
    sets, added = experiment.replicate_sets(), _added_values(experiment)
    firsts = {runs[0].id: runs[0] for runs in sets}
    known = {id_: folder.run(id_).manifest().settings for id_ in firsts if folder.run(id_).exists()}
    new = [run for run in firsts.values() if run.id not in known]
    for start in range(0, len(new), _AT_ONCE):
        asked = [(run, trainer_of(run).resolve(run, workers)) for run in new[start : start + _AT_ONCE]]
        for run, answer in asked:
            with contextlib.suppress(*[InputError] * (run.id in added)), about_arm(run.arm):
                known[run.id] = without_secrets(answer())
    return {
        run.id: {**known[runs[0].id], **_own_settings(run)}
        for runs in sets
        if runs[0].id in known
        for run in runs
    }


def _added_values(experiment: Experiment) -> set[str]:
    return {run.id for run in experiment.runs() if run.is_tuning_run} - {
        run.id for run in experiment.fewest_runs()
    }


def check_comparisons(experiment: Experiment, settings: Mapping[str, Settings], workers: Workers) -> None:
    """Refuse arms that would not be matched, or would not record a declared metric."""
    for planned in experiment.comparisons:
        baseline, candidate = planned.runs(1)
        try:
            trainer_of(baseline).check_pair(baseline, candidate, settings, workers)
            for grid in planned.tuning.grids if planned.tuning else ():
                _check_grid(grid, settings, workers)
        except InputError as error:
            raise InputError(f"{planned.name}: {error}") from None
        for run, metric in itertools.product((baseline, candidate), planned.analysis.metrics):
            trainer_of(run).check_metric(metric, run, settings[run.id])
    _check_sizes(experiment, settings)


def _check_grid(grid: Grid, settings: Mapping[str, Settings], workers: Workers) -> None:
    """Hold the first two values of each setting to each other, as if they were two arms."""
    first = grid.points[0]
    for axis in grid.axes:
        second = next(
            point for point in grid.points if point.values == first.values | {axis.name: axis.given[1]}
        )
        ours, theirs = first.tuning_run, second.tuning_run
        if settings[ours.id] == settings[theirs.id]:
            raise InputError(idle_setting(ours.arm, first.values, second.values))
        try:
            trainer_of(ours).check_pair(ours, theirs, settings, workers)
        except InputError as error:
            raise InputError(f"Taking two values of the tuned {axis.name} as arms, {error}") from None


def _check_sizes(experiment: Experiment, settings: Mapping[str, Settings]) -> None:
    for series in experiment.size_series().values():
        for smaller, larger in itertools.combinations(series, 2):
            for ours, theirs in zip(smaller.runs(1), larger.runs(1), strict=True):
                if settings[ours.id] == settings[theirs.id]:
                    raise InputError(
                        f"The sizes {smaller.size} and {larger.size} do not differ: {ours.arm} and "
                        f"{theirs.arm} have the same settings. Leave out what overrides their shape."
                    )


def model_sizes(experiment: Experiment, folder: ExperimentFolder, workers: Workers) -> dict[str, ModelSize]:
    """Count the models of the comparisons that report their sizes. What an earlier launch counted is kept."""
    sized = [planned for planned in experiment.comparisons if planned.baseline[0].held_out or planned.size]
    sizes = dict(Experiment.load(folder).model_sizes) if sized and folder.plan.exists() else {}
    for planned in sized:
        firsts = [next(run for run in runs if not run.is_tuning_run) for runs in planned.replicate_sets()]
        sizes |= trainer_of(firsts[0]).model_sizes([run for run in firsts if run.id not in sizes], workers)
    return sizes


def code_settings(run: RunSpec) -> Settings:
    sources = {"code": run.code, "script": run.script}
    return {key: f"{source.name} ({source.digest[:8]})" for key, source in sources.items() if source}


def _own_settings(run: RunSpec) -> Settings:
    """Return what an arm can change beside its trainer's flags, and what its replicates can."""
    return {
        **run.seed_setting,
        **code_settings(run),
        **({"resume_at": str(run.resume_at)} if run.resume_at else {}),
        **({} if run.words else {"code.pad_for_alignment": str(run.pad_for_alignment)}),
        **{f"env.{name}": value for name, value in run.variables.items()},
    }
