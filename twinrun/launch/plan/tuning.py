"""Plan a tuned comparison: every point of both arms' grids, with the runs that each may need."""

import dataclasses
from collections.abc import Iterator

from twinrun.configs.schema import MOST_REPLICATES, Config
from twinrun.errors import InputError
from twinrun.formats.spec import TUNING_REPLICATE, RunSpec, Values, spelled_values
from twinrun.frameworks.protocol import ArmPair
from twinrun.frameworks.trainers import trainer_named, trainer_of
from twinrun.launch.plan.grids import Axis, Grid, Point, Tuning, combinations
from twinrun.processes.workers import Workers
from twinrun.wording import plural

MOST_RUNS = 5000
"""In the plan of one arm, which holds the replicates of every point."""
_OTHER_SEEDS = "Tuning has a seed of its own, and the verdict comes from other seeds."


def plan_tuning(config: Config, workers: Workers) -> tuple[ArmPair, Tuning]:
    """Return the arms at the values that were listed first, and the grids."""
    trainer, replicates = trainer_named(config.trainer.name), config.max_replicates or config.replicates
    axes = [
        [Axis.of(name, given, config.tune_beyond) for name, given in config.grids_of(arm).items()]
        for arm in (config.baseline, config.arm)
    ]
    points = list(map(combinations, axes))
    if max(map(len, points)) * replicates > MOST_RUNS:
        raise InputError(f"An arm's grid times its replicates is over {MOST_RUNS:,}. Give fewer values.")
    first = trainer.variant(config, (points[0][0], points[1][0]), workers)
    anchor = dataclasses.replace(first.baseline, tuned=points[0][0])

    def first_runs(role: int) -> Iterator[RunSpec]:
        for values in points[role]:
            both = (points[0][0], values) if role else (values, points[1][0])
            try:
                pair = trainer.variant(config, both, workers)
            except InputError as error:
                if all(values[axis.name] in axis.given for axis in axes[role]):
                    raise InputError(f"With {spelled_values(values)}: {error}") from None
                continue
            name = (first.candidate if role else first.baseline).arm
            yield dataclasses.replace(pair.candidate if role else pair.baseline, arm=name, tuned=values)

    ours, theirs = list(first_runs(0)), list(first_runs(1))
    # Both arms may choose the very same run, and then each needs its own replicates.
    taken = {run.id for run in ours}
    grids = (
        Grid(axes=axes[0], points=[_point(anchor, run, replicates, 0) for run in ours]),
        Grid(
            axes=axes[1],
            points=[_point(anchor, run, replicates, MOST_REPLICATES * (run.id in taken)) for run in theirs],
        ),
    )
    for grid in grids:
        _refuse_equal_points(grid)
    notes = [*first.notes, *(_note(grid) for grid in grids if grid.axes), _OTHER_SEEDS]
    return dataclasses.replace(first, notes=notes), Tuning(baseline=grids[0], candidate=grids[1])


def _point(anchor: RunSpec, run: RunSpec, replicates: int, offset: int) -> Point:
    """Pair every point with the baseline's first one, so that all can start from one saved init."""

    def replicate(index: int, number: int) -> RunSpec:
        return trainer_of(run).replicate(ArmPair(anchor, run), index, (number, number))[1]

    return Point(
        tuning_run=replicate(MOST_REPLICATES, TUNING_REPLICATE),
        runs=[replicate(index, offset + index) for index in range(replicates)],
    )


def _refuse_equal_points(grid: Grid) -> None:
    seen: dict[str, Values] = {}
    for point in grid.points:
        if (other := seen.setdefault(point.tuning_run.id, point.values)) is not point.values:
            raise InputError(idle_setting(point.tuning_run.arm, other, point.values))


def idle_setting(arm: str, one: Values, other: Values) -> str:
    names = " and ".join(name for name in one if one[name] != other[name])
    return (
        f"Tuning {names} changes nothing in {arm}: {spelled_values(one)} and {spelled_values(other)} give "
        "the same run. Tune a setting on which its trainer acts."
    )


def _note(grid: Grid) -> str:
    given, most = len(grid.tuning_runs(only_given=True)), len(grid.points)
    listed = " and ".join(f"{axis.name} in {', '.join(map(str, axis.given))}" for axis in grid.axes)
    more = f", and up to {most} if the best lies at an edge" if most > given else ""
    return f"{grid.points[0].tuning_run.arm} tunes {listed}: {plural(given, 'run')}{more}."
