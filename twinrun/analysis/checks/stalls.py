"""A loss that stopped moving: a trainer that hung, or a logger that repeats its last value."""

from collections.abc import Iterator, Sequence

import numpy as np

from twinrun.analysis.checks.caveats import Caveat
from twinrun.analysis.curves.run import Run

_SHORTEST_SHARE = 0.02
_POINTS_BEFORE, _CHANGES_BEFORE = 200, 5
_FEWEST_POINTS, _ROUNDING = 10, 1e-12
_CHANCE = 1e-4
_FEWEST_DIGITS_MOVED = 5


def stalls(runs: Sequence[Run]) -> Iterator[Caveat]:
    """Find the runs in which a loss holds one value for longer than its digits explain."""
    for curves_of in (lambda run: [run], lambda run: [run.training], lambda run: run.validation):
        curves = [(run, curve) for run in runs for curve in curves_of(run) if curve and curve.kind != "other"]
        found = [(run, curve, stretch) for run, curve in curves if (stretch := _stall(curve))]
        # With a learning rate of 0, every run's validation loss is constant, and that is the recipe.
        if len(found) == len(curves) > 1 and not (
            curves[0][1] is runs[0] and runs[0].kind == "training_loss"
        ):
            continue
        for run, curve, stretch in found:
            first, last = curve.steps[list(stretch)]
            yield Caveat(
                "stalled",
                f"the {curve.metric} of run {run.name!r} is {curve.values[stretch[0]]:.7g} at every point "
                f"from {curve.step_unit[:-1]} {first:,.15g} to {last:,.15g}",
                "Check that it still trained, and that its logger did not repeat an old value.",
            )


def _stall(run: Run) -> tuple[int, int] | None:
    """Find the first and last index of the longest constant stretch, if it is no coincidence."""
    changes = np.diff(run.values)
    if changes.all():
        return None
    edges = np.concatenate([[-1], np.flatnonzero(changes), [changes.size]])
    longest = int(np.diff(edges).argmax())
    first, last = int(edges[longest]) + 1, int(edges[longest + 1])
    before = np.abs(changes[max(0, first - _POINTS_BEFORE) : first])
    if not before.size:
        return (first, last) if last == changes.size >= _FEWEST_POINTS else None
    if last - first < _SHORTEST_SHARE * changes.size:
        return None
    if np.median(before[-_CHANGES_BEFORE:]) < _FEWEST_DIGITS_MOVED * max(run.resolution or 0.0, _ROUNDING):
        return None
    # Laplace's estimate of how often this log repeats a value. A table that is filled forward often does.
    repeats = ((before == 0).sum() + 1) / (before.size + 2)
    return (first, last) if repeats ** (last - first) < _CHANCE else None
