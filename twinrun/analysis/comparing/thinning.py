"""A comparison's curves at the size of a plot, however many points the runs have."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrun.analysis.comparing.comparison import Comparison
from twinrun.analysis.curves.align import AXES, positions_on, shown_axis
from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.curves.scaled import Curves, curves_of
from twinrun.analysis.curves.window import parse_window
from twinrun.errors import InputError
from twinrun.formats.results import Axis, DeltaCurve, Number, PlotCurves, RunCurve

RUN_POINTS = 300
DELTA_POINTS = 100
_DIGITS = 7


def thinned_curves(comparison: Comparison) -> PlotCurves | None:
    """Return each run's own curve, and the delta. None for a contrast, which has no runs of its own."""
    if not (runs := comparison.runs):
        return None
    axis = _axis(runs)
    diverged = {divergence.run: divergence.step for divergence in comparison.divergences}
    run_curves = [_thinned_run_curve(run, axis, diverged.get(run.name)) for run in runs]
    split = len(comparison.baseline)
    return PlotCurves(
        axis=shown_axis(axis, runs),
        baseline=run_curves[:split],
        candidate=run_curves[split:],
        delta=_delta_curves(comparison),
    )


def whole_curves(comparison: Comparison) -> Curves | None:
    """Align the runs over all that they share, up to the first divergence. None if they cannot be."""
    runs = _before_divergence(comparison, _axis(comparison.runs))
    if not all(run.steps.size for run in runs):
        return None
    try:
        return curves_of(runs, parse_window("0%:100%"), absolute=comparison.margin.absolute)
    except InputError:
        # Runs that diverged, or are compared at their ends, need not share a grid.
        return None


def _axis(runs: Sequence[Run]) -> Axis:
    return next(axis for axis in AXES if all(positions_on(run, axis) is not None for run in runs))


def _thinned_run_curve(run: Run, axis: Axis, diverged_step: float | None) -> RunCurve:
    """Thin a run to each stretch's mean and extremes: a mean alone would hide a spike of one step."""
    positions, values = getattr(run, axis), run.values
    diverged_at = None if diverged_step is None else float(np.interp(diverged_step, run.steps, positions))
    if not (finite := np.isfinite(values)).all():
        positions, values = positions[finite], values[finite]
    if positions.size <= RUN_POINTS:
        return RunCurve(x=_rounded(positions), mean=[*_rounded(values)], diverged_at=diverged_at)
    starts = _stretches(positions, RUN_POINTS)
    sizes = np.diff(starts, append=positions.size)
    return RunCurve(
        x=_rounded(np.add.reduceat(positions, starts) / sizes),
        mean=[*_rounded(np.add.reduceat(values, starts) / sizes)],
        min=[*_rounded(np.minimum.reduceat(values, starts))],
        max=[*_rounded(np.maximum.reduceat(values, starts))],
        diverged_at=diverged_at,
    )


def _delta_curves(comparison: Comparison) -> DeltaCurve | None:
    """Subtract the baseline's mean, or its partner, from each run; averaged as the verdict averages."""
    if (curves := whole_curves(comparison)) is None:
        return None
    starts = _stretches(curves.positions, DELTA_POINTS)
    weights = np.where(curves.weights > 0, curves.weights, np.finfo(float).eps)

    def means(row: Floats) -> Floats:
        return np.add.reduceat(row * weights, starts) / np.add.reduceat(weights, starts)

    def shown(row: Floats) -> list[Number]:
        return [*_rounded([comparison.margin.shown(value) for value in row.tolist()])]

    split = len(comparison.baseline)
    x, table = means(curves.positions), np.array([means(row) for row in curves.values])
    end, measured = float(curves.positions[-1]), comparison.measurement
    if comparison.window.at_end and measured and measured.window.end > end:
        # Where schedules differ, the shared steps can point the other way from the final values.
        end, finals = (
            measured.window.end,
            [run.window_mean for run in comparison.baseline + comparison.candidate],
        )
        x, table = np.append(x, end), np.column_stack([table, finals])
    ours, theirs = np.split(table, [split])
    ours_mean, theirs_mean = (
        rows[[run.counted for run in arm]].mean(axis=0)
        for rows, arm in ((ours, comparison.baseline), (theirs, comparison.candidate))
    )
    return DeltaCurve(
        start=float(curves.positions[0]),
        end=end,
        x=_rounded(x),
        mean=shown(theirs_mean - ours_mean),
        baseline=[] if comparison.paired else [shown(row) for row in ours - ours_mean],
        candidate=[shown(row) for row in theirs - (ours if comparison.paired else ours_mean)],
    )


def _before_divergence(comparison: Comparison, axis: Axis) -> Sequence[Run]:
    if not comparison.divergences:
        return comparison.runs
    step = min(divergence.step for divergence in comparison.divergences)

    def cut(run: Run) -> Run:
        end = run.steps.searchsorted(step)
        # Keep only the axis of the whole runs. The cut runs might allow another, and the plots would differ.
        columns: dict[str, Any] = dict.fromkeys(AXES)
        columns |= {name: getattr(run, name)[:end] for name in ("steps", "values", axis)}
        return dataclasses.replace(run, **columns)

    return [cut(run) for run in comparison.runs]


def _stretches(positions: Floats, most: int) -> NDArray[np.intp]:
    """Return the first point of each of `most` equal stretches of the axis, less the empty ones."""
    if positions.size <= most:
        return np.arange(positions.size)
    return np.unique(positions.searchsorted(np.linspace(positions[0], positions[-1], most, endpoint=False)))


def _rounded(values: Floats | Sequence[float]) -> list[float]:
    return [float(f"{value:.{_DIGITS}g}") for value in values]
