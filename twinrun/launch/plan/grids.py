"""The values that tuning may try, with the runs of each, stored before any of them starts."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from twinrun.formats.spec import RunSpec, Scalar, Values

_DIGITS = 3


@dataclass(frozen=True, kw_only=True)
class Axis:
    """One tuned setting."""

    name: str
    given: list[Scalar]
    """As the user listed them."""
    values: list[Scalar]
    """In rising order if they are numbers, with those that may be added beyond the given ones."""

    @property
    def is_ordered(self) -> bool:
        return not any(isinstance(value, str | bool) for value in self.given)

    @property
    def given_range(self) -> range:
        indexes = list(map(self.values.index, self.given))
        return range(min(indexes), max(indexes) + 1)

    @classmethod
    def of(cls, name: str, given: Sequence[Scalar], beyond: int) -> "Axis":
        numbers = sorted(value for value in given if not isinstance(value, str | bool))
        if len(numbers) < len(given):
            return cls(name=name, given=list(given), values=list(given))
        lower, higher = (
            list(itertools.islice(_continued(ends), beyond)) for ends in (numbers[::-1], numbers)
        )
        return cls(name=name, given=list(given), values=[*lower[::-1], *numbers, *higher])


@dataclass(frozen=True, kw_only=True)
class Point:
    """One value of each tuned setting."""

    tuning_run: RunSpec
    """On a seed of its own, which no verdict uses."""
    runs: list[RunSpec]
    """The replicates that are judged if this point is the best."""

    @property
    def values(self) -> Values:
        return self.tuning_run.tuned


@dataclass(frozen=True, kw_only=True)
class Grid:
    """The points of one arm. An arm that is not tuned has no axis, and one point whose tuning run is idle."""

    axes: list[Axis]
    points: list[Point]
    """The first has the values that the user listed first. An added value that is refused has none."""

    def is_given(self, point: Point) -> bool:
        return all(point.values[axis.name] in axis.given for axis in self.axes)

    def tuning_runs(self, *, only_given: bool = False) -> list[RunSpec]:
        points = [point for point in self.points if self.is_given(point) or not only_given]
        return [point.tuning_run for point in points] if self.axes else []

    def with_the_costliest_runs(self) -> "Grid":
        """Keep the judged runs of only that point whose ranks take the most steps."""
        costliest = max(
            self.points, key=lambda point: point.tuning_run.processes * point.tuning_run.last_step
        )
        points = [point if point is costliest else replace(point, runs=[]) for point in self.points]
        return replace(self, points=points)


@dataclass(frozen=True, kw_only=True)
class Tuning:
    baseline: Grid
    candidate: Grid

    @property
    def grids(self) -> tuple[Grid, Grid]:
        return self.baseline, self.candidate

    def runs(self, *, only_given: bool = False) -> list[RunSpec]:
        return [run for grid in self.grids for run in grid.tuning_runs(only_given=only_given)]


def combinations(axes: Sequence[Axis]) -> list[Values]:
    """Return every point of these axes, the given ones first."""
    ordered = [dict.fromkeys([*axis.given, *axis.values]) for axis in axes]
    return [
        {axis.name: value for axis, value in zip(axes, point, strict=True)}
        for point in itertools.product(*ordered)
    ]


def _continued(numbers: Sequence[float]) -> Iterator[float]:
    """Go on beyond the last number as the grid goes: by sums, by factors, or by factors towards 1."""
    values, gaps = list(numbers), [after - before for before, after in itertools.pairwise(numbers)]
    is_even = len(gaps) > 1 and all(math.isclose(gap, gaps[0]) for gap in gaps)
    are_whole = all(isinstance(number, int) for number in numbers)
    # Such as momentum, which is tuned by its distance from 1.
    is_decay = all(0.5 <= number < 1 for number in numbers)
    while True:
        # The gap before the last one continues a grid such as 1, 3, 10, 30.
        before, after = values[-3:-1] if len(numbers) > 2 else values[-2:]
        if is_decay and not is_even:
            value = 1 - float(f"{(1 - values[-1]) * (1 - after) / (1 - before):.2g}")
        elif is_even or min(*values[-3:]) <= 0:
            value = 2 * values[-1] - values[-2]
        else:
            value = values[-1] * after / before
        value = (
            round(value)
            if are_whole
            else float(f"{value:.{2 * _DIGITS if is_decay or is_even else _DIGITS}g}")
        )
        leaves_its_range = (
            (value <= 0 < min(numbers)) or (value < 0 <= min(numbers)) or (is_decay and value >= 1)
        )
        if leaves_its_range or value in values or not math.isfinite(value):
            return
        values.append(value)
        yield value
