"""The noise of one pair of twins, from the scatter of their own delta.

Twins start from the same weights and read the same batches. Chaos moves them apart by a lasting offset and
by a scatter from batch to batch, and the offset is rarely larger than twice the scatter. That is a measured
regularity, not a theorem, so `reach` holds it to the kind of runs on which it was measured.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from twinrun.analysis.checks.variation import seeds_of
from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.curves.scaled import Curves, Span
from twinrun.analysis.readers.names import is_side_loss
from twinrun.analysis.stats.estimate import MAD_TO_SD, Estimate, from_scatter
from twinrun.wording import amount, plural

FEWEST_POINTS = 20
FIRST_LOSS_TOLERANCE = 1e-4
# Changes from point to point have an autocorrelation of -0.5 under independent batches, and of
# -(1 - a) / 2 after a moving average that keeps a share `a`.
_SMOOTHED_ABOVE = -0.25
_POINTS_FOR_JITTER, _MOST_POINTS = 100, 20_000
# The loss of one batch jitters by more than this in nearly every public log.
_JITTER_OF_MEANS = 0.01
_GPT2_VOCABULARY = 50257
_OUR_ROUNDING = 1e-12


@dataclass(frozen=True)
class OutOfReach:
    """The condition of the one-pair rule that failed."""

    condition: Literal["training_loss", "twins", "points", "jitter"]
    text: str


def reach(pair: Sequence[Run], curves: Curves, rows: Sequence[int]) -> OutOfReach | None:
    """Say why the pair's scatter does not bound its noise, or None if it does. `rows` are its curves."""
    if curves.at_end:
        return OutOfReach("points", "a final value has no scatter")
    if pair[0].kind != "training_loss" or is_side_loss(pair[0].metric):
        return OutOfReach("training_loss", f"{pair[0].metric} is not the training loss")
    if why := _why_not_twins(pair, curves, rows):
        return OutOfReach("twins", f"the runs are not shown to be twins, since {why}")
    if (points := curves.window.weights.size) < FEWEST_POINTS:
        return OutOfReach("points", f"the window has {plural(points, 'point')}, and needs {FEWEST_POINTS}")
    if not all(_has_jitter(_recent(curves, row), curves.resolution) for row in rows):
        return OutOfReach("jitter", "the loss has no jitter from batch to batch, as if it were smoothed")
    return None


def scatter_estimates(pair: Sequence[Run], curves: Curves, rows: Sequence[int]) -> tuple[Estimate, Estimate]:
    """Estimate the delta in the window and in the last 10 %, for a pair that is within reach."""
    delta = curves.values[rows[1]] - curves.values[rows[0]]
    averaged = _steps_averaged(pair, curves, rows)

    def scatter(span: Span) -> float:
        if (in_span := delta[span.points]).size < 2:
            return 0.0
        # A mean of k steps keeps 1/k of the batches' variance. Put the rest back.
        hidden = (averaged - 1) * float(np.diff(in_span).var()) / 2
        return math.sqrt(float(in_span.var(ddof=1)) + hidden)

    window = max(scatter(curves.window), curves.resolution / math.sqrt(6), _OUR_ROUNDING)
    return (
        from_scatter(float(curves.window.mean(delta)), window),
        from_scatter(float(curves.last_tenth.mean(delta)), max(window, scatter(curves.last_tenth))),
    )


def jitter_of(values: Floats) -> float:
    """Estimate the sd of a curve's noise from point to point. A trend, a jump or a spike hardly moves it."""
    if values.size < 3:
        return 0.0
    return MAD_TO_SD * float(np.median(np.abs(np.diff(values[-_MOST_POINTS:], 2)))) / math.sqrt(6)


def _why_not_twins(pair: Sequence[Run], curves: Curves, rows: Sequence[int]) -> str | None:
    ours, theirs = map(seeds_of, pair)
    for key in ours.keys() & theirs.keys():
        if ours[key] != theirs[key]:
            return f"they differ in {key.removeprefix('twinrun.').replace('_', ' ')}"
    if {"twinrun.init_fingerprint", "twinrun.data_fingerprint"} <= ours.keys() & theirs.keys():
        return None
    if curves.steps is None:
        return "they take other batches"
    steps, *places = np.intersect1d(pair[0].steps, pair[1].steps, assume_unique=True, return_indices=True)
    first, second = (run.values[indices] for run, indices in zip(pair, places, strict=True))
    unit = max(run.resolution or 0.0 for run in pair)
    start = next((at for at, loss in enumerate(first) if not _is_uniform(loss, unit)), steps.size)
    if start == steps.size:
        return "they share no first loss"
    # Other weights can agree by chance in one loss that is coarsely printed, or that comes late.
    is_coarse = unit > 2 * FIRST_LOSS_TOLERANCE * abs(first[start])
    is_late = steps[0] > max(1, steps[-1] / 100) or pair[0].axis == "epoch"
    for at in range(start, min(steps.size, start + 1 + is_late + 2 * is_coarse)):
        if abs(second[at] - first[at]) > max(FIRST_LOSS_TOLERANCE * abs(first[at]), 1.01 * unit * is_coarse):
            gap = amount(100 * (second[at] / first[at] - 1)) if first[at] else "apart"
            where = f"{pair[0].step_unit[:-1]} {steps[at]:,.15g}"
            return f"their losses at {where} are {gap} apart, and twins agree within 0.01 %"
    return None


def _is_uniform(loss: float, unit: float) -> bool:
    """Tell whether a loss is ln(vocabulary), which an output layer of zeros gives for any other weights."""
    if not 4 < loss < 14:
        return False
    size = math.exp(loss)
    slack = size * max(unit / 2, 2e-6)
    sizes = [64 * round(size / 64), _GPT2_VOCABULARY, *[round(size)] * (slack < 0.01)]
    return slack < 4 and any(abs(size - vocabulary) <= slack for vocabulary in sizes)


def _recent(curves: Curves, row: int) -> Floats:
    """Take the window's points, and those before it if they are few, but not the steep first tenth."""
    start, stop = curves.window.points.start, curves.window.points.stop
    start = min(start, max(stop - _POINTS_FOR_JITTER, stop // 10))
    return curves.values[row, max(start, stop - _MOST_POINTS) : stop]


def _has_jitter(values: Floats, resolution: float) -> bool:
    if jitter_of(values) <= max(resolution, _OUR_ROUNDING):
        return False
    changes, places = np.diff(values), np.linspace(-1, 1, values.size - 1)
    changes = changes - np.polyval(np.polyfit(places, changes, 2), places)
    # One spike would pass for jitter.
    changes = changes.clip(*np.quantile(changes, [0.02, 0.98]))
    changes -= changes.mean()
    return bool(changes[1:] @ changes[:-1] < _SMOOTHED_ABOVE * (changes @ changes))


def _steps_averaged(pair: Sequence[Run], curves: Curves, rows: Sequence[int]) -> float:
    """Count the steps that one point is the mean of. Where a log does not say, its jitter suggests it."""
    steps = pair[0].steps if curves.steps is None else curves.steps
    gap = max(1.0, float(np.median(np.diff(steps[-1000:]))))
    if any(run.sampling == "interval_mean" for run in pair):
        return gap
    if all(run.sampling == "single_step" for run in pair):
        return 1.0
    return gap if jitter_of(_recent(curves, rows[0])) < _JITTER_OF_MEANS else 1.0
