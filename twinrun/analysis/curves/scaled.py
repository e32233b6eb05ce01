"""Aligned runs on the scale of the comparison, and their means over a stretch of training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinrun.analysis.curves.align import AlignedCurves, align, align_ends, shown_axis
from twinrun.analysis.curves.coverage import END_SHARE, Shortfall, missing_end, missing_stretch, unfinished
from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.curves.window import Bound, Window
from twinrun.errors import InputError
from twinrun.formats.results import Axis
from twinrun.wording import place

_ROUNDING = 1e-12
# As shares of the window, and of the last 10 %.
_LONGEST_HOLE, _LONGEST_LAST_HOLE = 0.25, 0.5


@dataclass(frozen=True)
class Span:
    """A stretch of the axis and the points in it."""

    start: float
    end: float
    points: slice
    weights: Floats
    """They sum to 1."""

    def mean(self, values: Floats) -> Floats:
        """Take the weighted mean over this span, along the last axis of `values`."""
        # Not a matrix product, whose rounding depends on a row's place: equal curves must give equal means.
        return np.einsum("...i,i->...", values[..., self.points], self.weights)


@dataclass(frozen=True, kw_only=True)
class Curves:
    axis: Axis
    positions: Floats
    steps: Floats | None
    """None where the runs reach a position at different steps."""
    weights: Floats
    values: Floats
    """(runs, points): the logarithm of the metric, or the metric itself for an absolute margin."""
    window: Span
    last_tenth: Span
    alignment_error: Floats | None
    """(runs, points): how far another way of bringing the runs onto one grid would move each value."""
    resolution: float
    """One unit of the coarsest log's last digit, on the scale of `values`; 0 if no log is rounded."""
    shortfall: Shortfall | None
    warnings: list[str]
    at_end: bool = False
    """The one point is each run's own last, and the window spans the places where the runs end."""

    def endings(self) -> list[Span]:
        """Return the last point, the last 2 % and the last 10 %."""
        if self.at_end:
            return [self.window]
        last, length = self.last_tenth.end, 10 * (self.last_tenth.end - self.last_tenth.start)
        spans = (_span(self.positions, self.weights, last - share * length, last) for share in (0, END_SHARE))
        return [*filter(None, spans), self.last_tenth]

    def bins(self, most: int) -> list[Span]:
        """Return equal stretches of the whole axis, less those with no points."""
        edges = np.linspace(self.positions[0] - self.weights[0], self.positions[-1], most + 1)
        stops = self.positions.searchsorted(edges * (1 + _ROUNDING), "right")
        return [
            Span(float(start), float(end), slice(first, stop), weights / weights.sum())
            for start, end, first, stop in zip(edges, edges[1:], stops, stops[1:], strict=False)
            if (weights := self.weights[first:stop]).sum() > 0
        ]


def curves_of(runs: Sequence[Run], window: Window, *, absolute: bool = False) -> Curves:
    if not absolute:
        _refuse_non_positive(runs)
    if window.at_end:
        return _ends_of(runs, absolute)
    aligned = align(runs)
    positions, values, error = aligned.positions, aligned.values, aligned.alignment_error
    if not absolute:
        error = None if error is None else error / values
        np.log(values, out=values)
    weights = _weights(positions)
    origin, last = float(positions[0] - weights[0]), float(positions[-1])
    shortest = runs[int(np.argmin(aligned.ends))].name
    shown = shown_axis(aligned.axis, runs)
    latest = max(runs, key=lambda run: getattr(run, aligned.axis)[0]).name

    warnings = list(aligned.warnings)
    if aligned.axis != "tokens" and "tokens" in (window.start.unit, window.end.unit):
        warnings.append(_window_without_tokens(runs, window, aligned))
    start, end = _position(window.start, aligned), _position(window.end, aligned)
    span = _span(positions, weights, start, end)
    last_tenth = _span(positions, weights, last - (last - origin) / 10, last)
    if span is None or last_tenth is None:
        raise InputError(
            f"The window {window.text} holds no points that all runs have: they go from "
            f"{place(positions[0], shown)} (run {latest!r}) to {place(last, shown)} "
            f"(run {shortest!r}). In a window, plain numbers are steps and K, M, B or T marks tokens."
        )

    if last < 0.999 * max(aligned.ends):
        warnings.append(
            f"The runs were cut at {place(last, shown)}, the last point that all have. The shortest "
            f"is {shortest!r}, and the longest reaches {place(max(aligned.ends), shown)}."
        )
    shortfall = None
    # Users round a window's ends, so allow a run to miss them by one point or 1 %, whichever is less.
    slack = min(weights[-1], 0.01 * end) * (1 - 1e-6)
    if origin > start + slack:
        late = f"run {latest!r} has no points before {place(positions[0], shown)}"
        warnings.append(f"The window {window.text} is not covered: {late}.")
        shortfall = None if window.start.unit == "percent" else Shortfall(f"{late}, inside the window")
    if min(aligned.ends) + slack < end:
        early = f"run {shortest!r} ends at {place(min(aligned.ends), shown)}, before the window does"
        warnings.append(f"The window {window.text} is not covered: {early}.")
        shortfall = Shortfall(early)
    # A window in percent shrinks with the shortest run, so check that it still reaches the end of training.
    elif window.end.unit == "percent" or end - last > END_SHARE * end:
        shortfall = shortfall or missing_end(runs, aligned, start)
    shortfall = shortfall or missing_stretch(runs, aligned, start, span.end, _LONGEST_HOLE)
    if span.end >= last:
        shortfall = shortfall or missing_stretch(
            runs, aligned, max(start, last_tenth.start), last, _LONGEST_LAST_HOLE
        )
    return Curves(
        axis=aligned.axis,
        positions=positions,
        steps=aligned.steps,
        weights=weights,
        values=values,
        window=span,
        last_tenth=last_tenth,
        alignment_error=error,
        resolution=_resolution(runs, span.mean(values[0]), absolute),
        shortfall=shortfall,
        warnings=warnings,
    )


def _ends_of(runs: Sequence[Run], absolute: bool) -> Curves:
    aligned = align_ends(runs)
    values = aligned.values if absolute else np.log(aligned.values)
    span = Span(min(aligned.ends), max(aligned.ends), slice(0, 1), np.ones(1))
    return Curves(
        axis=aligned.axis,
        positions=aligned.positions,
        steps=None,
        weights=span.weights,
        values=values,
        window=span,
        last_tenth=span,
        alignment_error=None,
        resolution=_resolution(runs, values[0, 0], absolute),
        shortfall=unfinished(runs),
        warnings=aligned.warnings,
        at_end=True,
    )


def _resolution(runs: Sequence[Run], level: Floats, absolute: bool) -> float:
    coarsest = max(run.resolution or 0.0 for run in runs)
    return coarsest if absolute else coarsest / float(np.exp(level))


def _refuse_non_positive(runs: Sequence[Run]) -> None:
    for run in runs:
        if run.values.min() <= 0:
            index = int(np.argmax(run.values <= 0))
            raise InputError(
                f"Run {run.name!r} has {run.metric} = {run.values[index]:g} at "
                f"{place(run.steps[index], run.step_unit)}, and a value of 0 or less has no percent change. "
                "If the value is real, give the margin in the metric's own units with --margin-abs."
            )


def _weights(positions: Floats) -> Floats:
    weights = np.diff(positions, prepend=min(0.0, positions[0]))
    if weights.size > 1:
        # In a log that starts at a checkpoint, the first point does not stand for all that came before.
        weights[0] = min(weights[0], weights[1])
    return weights


def _window_without_tokens(runs: Sequence[Run], window: Window, aligned: AlignedCurves) -> str:
    lacking = next((run for run in runs if run.tokens is None), runs[0]).name
    problem = f"The window {window.text} is in tokens, and run {lacking!r} has no rising count of tokens"
    reach = max(bound.value for bound in (window.start, window.end) if bound.unit == "tokens")
    if aligned.axis != "steps" or aligned.positions[-1] < reach / 2:
        raise InputError(f"{problem}. Give the window in steps (1000:5000) or in percent (50%:100%).")
    return f"{problem}, so it was read on the log's own x axis."


def _position(bound: Bound, aligned: AlignedCurves) -> float:
    positions, steps = aligned.positions, aligned.steps
    if bound.unit == "percent":
        return float(positions[-1] * (bound.value / 100))
    if bound.unit == "tokens" or aligned.axis == "steps":
        return bound.value
    if steps is None:
        raise InputError(
            f"The runs take different numbers of {aligned.axis} a step, so a window in steps is another "
            "stretch of training in each. Give it in tokens (4B:16.8B) or in percent (50%:100%)."
        )
    if steps[0] <= bound.value <= steps[-1]:
        return float(np.interp(bound.value, steps, positions))
    nearest = 0 if bound.value < steps[0] else -1
    return float(positions[nearest] * bound.value / max(steps[nearest], 1))


def _span(positions: Floats, weights: Floats, start: float, end: float) -> Span | None:
    points = slice(
        int(positions.searchsorted(start * (1 - _ROUNDING))),
        int(positions.searchsorted(end * (1 + _ROUNDING), "right")),
    )
    total = weights[points].sum()
    return Span(start, min(end, float(positions[-1])), points, weights[points] / total) if total > 0 else None
