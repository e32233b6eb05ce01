"""A loss delta, restated as how much more training the candidate needs to catch up."""

import math
from dataclasses import dataclass

import numpy as np

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.curves.scaled import Curves
from twinrun.analysis.stats.estimate import Estimate

_MOST_KNOTS = 40
_FALL_SDS = 4
_TRIAL_LAGS = 200


@dataclass(frozen=True)
class Lag:
    """On the comparison's axis, positive when the candidate is behind. NaN where the curve cannot say."""

    value: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    reason: str | None = None
    """Why there is no value."""


def lag_of(curves: Curves, baseline: Floats, candidate: Floats, window: Estimate) -> Lag:
    """Solve mean[f(t - lag) - f(t)] = delta, for arms of shape (runs, points).

    f is the curve of the arm that is ahead, which is only ever read backwards, so nothing is extrapolated.
    """
    knots, weights, (ours, theirs) = _smooth(curves, baseline, candidate)
    inside = (knots >= curves.window.start) & (knots <= curves.window.end) & (knots > knots[:1])
    if not inside.any():
        return Lag(reason="too few points lie before the end of the window")
    stretch = slice(int(inside.argmax()) - 1, int(np.flatnonzero(inside)[-1]) + 1)
    if not (_falls(ours[stretch]) and _falls(theirs[stretch])):
        return Lag(reason="the curve is flat or rising in the window")

    times, shares = knots[inside], weights[inside] / weights[inside].sum()
    lags = (times[0] - knots[0]) * np.linspace(0, 1, _TRIAL_LAGS) ** 3

    def gaps(curve: Floats) -> Floats:
        # Loss curves are nearly straight against the logarithm of the position.
        earlier = np.interp(np.log(times - lags[:, None]), np.log(knots), _falling_fit(curve, weights))
        return (earlier - earlier[0]) @ shares

    behind, ahead = gaps(ours), gaps(theirs)

    def solve(delta: float) -> float:
        size = np.interp(abs(delta), behind if delta > 0 else ahead, lags, right=math.nan)
        return math.copysign(size, delta) if delta else 0.0

    value = solve(window.delta)
    if math.isnan(value):
        return Lag(reason="the delta is larger than the curve falls before the window")
    low, high = window.interval()
    return Lag(value, (solve(low), solve(high)))


def _falling_fit(curve: Floats, weights: Floats) -> Floats:
    """Return the nearest curve that never rises."""
    if (np.diff(curve) <= 0).all():
        return curve
    # Only here, since this import takes a fifth as long as a whole `twinrun compare`.
    from scipy.optimize import isotonic_regression

    return isotonic_regression(curve, weights=weights, increasing=False).x


def _smooth(curves: Curves, *arms: Floats) -> tuple[Floats, Floats, list[Floats]]:
    """Return each arm's mean curve, averaged over at most _MOST_KNOTS bins of positive positions."""
    first = int(curves.positions.searchsorted(0, "right"))
    size = curves.positions.size - first
    starts = np.linspace(0, size, min(size, _MOST_KNOTS), endpoint=False).astype(int)
    weights = curves.weights[first:]
    totals = np.add.reduceat(weights, starts)

    def binned(values: Floats) -> Floats:
        return (
            values[first:]
            if size == starts.size
            else np.add.reduceat(values[first:] * weights, starts) / totals
        )

    return binned(curves.positions), totals, [binned(arm.mean(axis=0)) for arm in arms]


def _falls(curve: Floats) -> bool:
    """Tell whether the first half is above the second by more than the curve's own jitter explains."""
    half = curve.size // 2
    fall = curve[:half].mean() - curve[-half:].mean()
    # A second difference has 6 times the variance of a point, and next to none of the trend.
    jitter = 1.4826 * np.median(np.abs(np.diff(curve, n=2))) / math.sqrt(6) if curve.size > 2 else 0.0
    return bool(fall > max(_FALL_SDS * jitter * math.sqrt(2 / half), 1e-12 * np.abs(curve).max()))
