"""How the gap between two arms moves with size, and the compute that it is worth. Nothing is extrapolated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.stats.estimate import ALPHA
from twinrun.formats.ablations import Direction

HOLDS_WITHIN = 0.2
"""A gap holds if it changes by less than this share of itself, from the smallest size to the largest."""

# A variance from two or three pairs is a poor weight by itself, so each is drawn towards their mean.
_PRIOR_DF = 4
_READING_POINTS = 2001
# On power laws, a cubic misses the curve by about this share of its own distance from a straight line.
_CUBIC_ERROR = 0.2
# Two sizes show no bend. Halfway between none and that of the steepest usual law, loss ~ compute ** -0.5.
_USUAL_EXPONENT = 0.25


@dataclass(frozen=True)
class Bounded:
    value: float
    low: float
    high: float

    def excludes(self, number: float) -> bool:
        return not self.low <= number <= self.high


@dataclass(frozen=True, kw_only=True)
class TrendFit:
    """A line through the deltas. All numbers are in the deltas' unit, with 95 % intervals."""

    direction: Direction
    smallest: Bounded
    largest: Bounded
    """The line's delta at the largest size."""
    change: Bounded
    """Of the delta's magnitude, from the smallest size to the largest."""

    @property
    def changes_sign(self) -> bool:
        return _changes_sign(self.smallest, self.largest)


def fit_trend(
    positions: Sequence[float], deltas: Sequence[Floats], margin: float, luck: Floats | None = None
) -> TrendFit | None:
    """Fit the deltas over the sizes by weighted least squares. Return None if their noise is unknown.

    Args:
        positions: where each size lies, such as the logarithm of its compute.
        deltas: for each size, the delta in each pair of runs.
        margin: a change that is too small to matter, whatever the gap.
        luck: (sizes, 2), how much higher and how much lower each delta may be with better tuning.
    """
    counts = np.array([len(pairs) for pairs in deltas])
    if counts.min() < 2 or not (variances := np.array([np.var(pairs, ddof=1) for pairs in deltas])).any():
        return None
    # Imported here, since that takes a second.
    from statsmodels.regression.linear_model import WLS

    share = (np.array(positions) - min(positions)) / np.ptp(positions)
    pooled = np.average(variances, weights=counts - 1)
    weights = (_PRIOR_DF + counts - 1) / (_PRIOR_DF * pooled + (counts - 1) * variances)
    # Its two coefficients are the deltas at the smallest size and at the largest.
    design = np.repeat(np.column_stack([1 - share, share]), counts, axis=0)
    model = WLS(np.concatenate(deltas), design, weights=np.repeat(weights, counts))
    fit, firsts = model.fit(), counts.cumsum() - counts

    def combined(factors: Sequence[float]) -> Bounded:
        """Take the fit's own interval, or Welch's if that is wider, as where one size is far noisier."""
        test = fit.t_test(np.array([factors]))
        value, half_width = float(test.effect[0]), float(np.ptp(test.conf_int(ALPHA))) / 2
        shares = (np.array(factors) @ model.pinv_wexog)[firsts] * np.sqrt(weights) * counts
        parts = shares**2 * variances / counts
        df = parts.sum() ** 2 / (parts**2 / (counts - 1)).sum() if parts.any() else 1
        reach = max(half_width, float(special.stdtrit(df, 1 - ALPHA / 2) * math.sqrt(parts.sum())))
        moves = shares[:, None] * (np.zeros((len(counts), 2)) if luck is None else luck) * [1, -1]
        return Bounded(
            value,
            value - reach + float(moves.min(axis=1).sum()),
            value + reach + float(moves.max(axis=1).sum()),
        )

    smallest, largest = combined([1, 0]), combined([0, 1])
    change = combined([-math.copysign(1, smallest.value), math.copysign(1, largest.value)])
    tolerance = max(margin, HOLDS_WITHIN * abs(smallest.value + largest.value) / 2)
    signed = combined([-1, 1])
    direction: Direction = "unclear"
    if -tolerance < signed.low and signed.high < tolerance:
        direction = "holds"
    elif change.excludes(0) and signed.excludes(0) and not _changes_sign(smallest, largest):
        direction = "grows" if change.value > 0 else "shrinks"
    return TrendFit(direction=direction, smallest=smallest, largest=largest, change=change)


def _changes_sign(smallest: Bounded, largest: Bounded) -> bool:
    return smallest.excludes(0) and largest.excludes(0) and smallest.value * largest.value < 0


def matching_compute(
    computes: Sequence[float],
    baseline: Floats,
    candidate: Floats,
    luck: tuple[Sequence[float], float] | None = None,
) -> Bounded:
    """Return the compute at which the baseline reaches the candidate's loss, with a 95 % interval.

    The interval holds every compute at which a paired t-test cannot tell the two losses apart. A number is
    0 or infinite where it would lie outside the measured sizes. The interval of one seed is all of them.

    Args:
        computes: (sizes,), rising. The baseline's mean loss must fall with them.
        baseline: (sizes, seeds), its ln(loss).
        candidate: (seeds,), its ln(loss) at one size.
        luck: how much lower better tuning may make the baseline's at each size, and the candidate's.
    """
    positions = np.log(computes)
    grid = np.linspace(positions[0], positions[-1], _READING_POINTS)
    straight = np.column_stack([np.interp(grid, positions, losses) for losses in baseline.T]) - candidate
    curve, doubt = _curve_between(positions, baseline.mean(axis=1), grid)
    curved = curve - candidate.mean()
    seeds = len(candidate)
    error = straight.std(axis=1, ddof=1) / math.sqrt(seeds) if seeds > 1 else np.full(grid.size, math.inf)
    reach = np.hypot(
        special.stdtrit(max(seeds - 1, 1), 1 - ALPHA / 2) * error,
        (straight.mean(axis=1) - curved) * doubt,
    )

    ours, theirs = (np.interp(grid, positions, luck[0]), luck[1]) if luck else (0.0, 0.0)

    def crossing(excess: Floats, *, last: bool) -> float:
        """Return where the baseline's excess loss ends, for the first or the last time."""
        above = np.flatnonzero(excess > 0)
        if last:
            index = above[-1] + 1 if above.size else 0
        else:
            index = int(np.argmax(excess <= 0)) if above.size < grid.size else grid.size
        return (
            0.0
            if index == 0
            else math.inf
            if index == grid.size
            else math.exp(grid[index - 1 : index + 1].mean())
        )

    return Bounded(
        crossing(curved, last=False),
        crossing(curved - reach - ours, last=False),
        crossing(curved + reach + theirs, last=True),
    )


def _curve_between(positions: Floats, log_losses: Floats, grid: Floats) -> tuple[Floats, float]:
    """Return the curve on the grid, and its error as a share of its distance from straight lines."""
    if len(positions) > 2:
        from scipy.interpolate import PchipInterpolator

        return PchipInterpolator(positions, log_losses)(grid), _CUBIC_ERROR
    fallen = np.expm1(-_USUAL_EXPONENT * (grid - grid[0]))
    return log_losses[0] + (log_losses[1] - log_losses[0]) * fallen / fallen[-1], 1.0
