"""Choose each tuned arm's best values, as far as the run folders allow."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from twinrun.analysis.checks.divergence import divergences
from twinrun.analysis.curves.scaled import curves_of
from twinrun.analysis.curves.window import parse_window
from twinrun.analysis.readers.trackers.run_folder import read_run_folder
from twinrun.analysis.stats.tuning import Place, gain_between_values, gain_from_luck, search
from twinrun.errors import InputError
from twinrun.formats.ablations import ArmTuning, TuningRun
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan import matching
from twinrun.launch.plan.experiment import Experiment, PlannedComparison
from twinrun.launch.plan.grids import Grid, Point
from twinrun.launch.plan.phases import tuning_phase
from twinrun.launch.plan.tuning import idle_setting
from twinrun.launch.runs import reuse
from twinrun.launch.runs.folders import has_ended
from twinrun.workflows.judged_curves import as_held_out, curve_of


@dataclass(frozen=True)
class ArmChoice:
    best: Point
    tried: list[RunSpec]
    record: ArmTuning

    def with_luck(self, deltas: list[float]) -> ArmTuning:
        losses = [math.log(run.loss) for run in self.record.runs if run.loss]
        return dataclasses.replace(self.record, luck_pct=-100 * math.expm1(-gain_from_luck(losses, deltas)))

    def warnings(self) -> Iterator[str]:
        for name in self.record.at_edge:
            yield (
                f"The best {name} of {self.best.tuning_run.arm}, {self.best.values[name]}, is at the edge of "
                "its grid, so that arm may do better beyond it. Move the grid, or raise tune_beyond."
            )


@dataclass(frozen=True)
class Choice:
    baseline: ArmChoice
    candidate: ArmChoice

    def records(
        self, planned: PlannedComparison, replicates: int, folder: ExperimentFolder
    ) -> list[ArmTuning]:
        """Return both arms' tuning, with the luck that the noise of so many judged pairs leaves room for."""
        losses = [_log_loss(run, planned, folder) or 0.0 for run in planned.runs(replicates)]
        deltas = [theirs - ours for ours, theirs in zip(losses[::2], losses[1::2], strict=True)]
        finite = deltas if all(map(math.isfinite, deltas)) else []
        return [self.baseline.with_luck(finite), self.candidate.with_luck(finite)]

    def allowance(
        self, planned: PlannedComparison, replicates: int, folder: ExperimentFolder
    ) -> tuple[float, float, str]:
        """Return what a verdict must clear, so that it would hold if the losing arm were tuned perfectly."""
        baseline, candidate = (
            -math.log1p(-arm.possible_gain_pct / 100) - math.log1p(-arm.luck_pct / 100)
            for arm in self.records(planned, replicates, folder)
        )
        return baseline, candidate, "luck in tuning, or a grid that is too coarse"

    def warnings(self) -> list[str]:
        return [*self.baseline.warnings(), *self.candidate.warnings()]


@dataclass(frozen=True)
class Tuned:
    needed: list[RunSpec]
    """The runs that tuning waits for. Empty once every arm has its values."""
    experiment: Experiment
    """With the chosen values in each comparison whose tuning has ended."""
    choices: dict[str, Choice]


def tune(experiment: Experiment, folder: ExperimentFolder) -> Tuned:
    """Search each grid again from its given values. This writes nothing, so a resumed launch chooses alike.

    Raises:
        InputError: an arm's values all diverged, or made no difference.
    """
    waiting, choices, comparisons = [], {}, []
    for planned in experiment.comparisons:
        outcomes = (
            [_search(grid, planned, experiment, folder) for grid in planned.tuning.grids]
            if planned.tuning
            else []
        )
        if runs := [run for outcome in outcomes if isinstance(outcome, list) for run in outcome]:
            waiting.append((planned, runs))
        elif outcomes:
            choices[planned.name] = choice = Choice(
                *(outcome for outcome in outcomes if isinstance(outcome, ArmChoice))
            )
            planned = planned.at(choice.baseline.best, choice.candidate.best)
        comparisons.append(planned)
    return Tuned(
        tuning_phase(waiting, folder), dataclasses.replace(experiment, comparisons=comparisons), choices
    )


def _search(
    grid: Grid, planned: PlannedComparison, experiment: Experiment, folder: ExperimentFolder
) -> ArmChoice | list[RunSpec]:
    """Return the arm's choice, or the runs that it waits for."""
    if not grid.axes:
        return ArmChoice(grid.points[0], [], ArmTuning(runs=[], at_edge=[], possible_gain_pct=0.0))
    points = {
        tuple(axis.values.index(point.values[axis.name]) for axis in grid.axes): point
        for point in grid.points
    }
    losses = {place: _log_loss(point.tuning_run, planned, folder) for place, point in points.items()}
    _refuse_idle_settings({place: point for place, point in points.items() if grid.is_given(point)}, losses)
    found = search(losses, [axis.given_range for axis in grid.axes], [axis.is_ordered for axis in grid.axes])
    tried = [points[place].tuning_run for place in found.tried]
    matching.check_fingerprints(planned.name, tried, folder)
    if found.waiting:
        return [points[place].tuning_run for place in found.waiting]
    reuse.check_alike(planned.name, tried, experiment, folder)
    if found.best is None:
        names = " and ".join(axis.name for axis in grid.axes)
        raise InputError(
            f"{planned.name}: no verdict, because {tried[0].arm} diverged at every value of {names} that was "
            f"tried. Move its grid. The runs are in {folder.run(tried[0].id).path.parent}"
        )
    known = {place: loss for place in found.tried if (loss := losses[place]) is not None}
    axes = [list(map(float, axis.values)) if axis.is_ordered else None for axis in grid.axes]
    runs = [
        TuningRun(
            id=points[place].tuning_run.id,
            values=points[place].values,
            loss=math.exp(loss) if math.isfinite(loss) else None,
            added=not grid.is_given(points[place]),
        )
        for place, loss in known.items()
    ]
    record = ArmTuning(
        runs=runs,
        at_edge=[grid.axes[axis].name for axis in found.edges],
        possible_gain_pct=-100 * math.expm1(-gain_between_values(known, found.best, axes)),
    )
    return ArmChoice(points[found.best], tried, record)


def _log_loss(run: RunSpec, planned: PlannedComparison, folder: ExperimentFolder) -> float | None:
    """Return the run's mean ln(loss) in the window: infinity if it diverged, None if it has not ended."""
    if not has_ended(stored := folder.run(run.id)):
        return None
    if stored.manifest().state == "diverged":
        return math.inf
    matching.check_fingerprints(planned.name, [run], folder)
    curve = as_held_out(curve_of(read_run_folder(stored), planned.analysis.metrics[0]), run)
    if divergences([curve]):
        return math.inf
    curves = curves_of([curve], parse_window(planned.analysis.window))
    return float(curves.window.mean(curves.values)[0])


def _refuse_idle_settings(given: dict[Place, Point], losses: dict[Place, float | None]) -> None:
    """A trainer may accept a setting and ignore it. Its runs on one seed then end alike."""
    for axis in range(len(next(iter(given)))):
        pairs = [
            (one, other)
            for one, other in itertools.combinations(given, 2)
            if all((one[index] == other[index]) != (index == axis) for index in range(len(one)))
        ]
        finite = [losses[one] for one, _ in pairs if losses[one] not in (None, math.inf)]
        if finite and all(losses[one] is not None and losses[one] == losses[other] for one, other in pairs):
            one, other = (given[place] for place in pairs[0])
            raise InputError(idle_setting(one.tuning_run.arm, one.values, other.values))
