"""Differences between arms, from one number a run.

statsmodels compares two arms. A stored floor has no runs to give it, so that pooling is done here. It is
imported on first use, since one pair of runs needs none of it and the import takes a second.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import special

from twinrun.analysis.curves.run import Floats

ALPHA = 0.05
FLOOR_CHECK_ALPHA = 0.01
SCATTER_SDS = 2
ONE_PAIR_LEVEL = 0.01
"""The false alarms that an interval of SCATTER_SDS is charged with, beside other looks and comparisons."""
MAD_TO_SD = 1.4826
# A spread this small, relative to the numbers, is the rounding of our own sums.
_ROUNDING = 1e-13

Method = Literal["pooled", "welch", "paired", "scatter", "public", "none"]


@dataclass(frozen=True)
class Noise:
    """A standard deviation between runs, and the degrees of freedom behind it."""

    sd: float
    df: float


@dataclass(frozen=True)
class Estimate:
    """Candidate less baseline. With the method `none` the noise is unknown, and all but `delta` is NaN."""

    delta: float
    method: Method = "none"
    se: float = math.nan
    df: float = math.nan
    sd: float = math.nan
    """Of one run, of one pair's difference or, with the method `scatter`, of the delta at one point."""
    floor_df: float = 0.0
    floor_dropped: bool = False

    @property
    def tested(self) -> bool:
        return self.method != "none"

    def half_width(self, alpha: float = ALPHA) -> float:
        return float(special.stdtrit(self.df, 1 - min(alpha, self._loosest_level) / 2)) * self.se

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        half_width = self.half_width(alpha)
        return self.delta - half_width, self.delta + half_width

    @property
    def p_value(self) -> float:
        """Two-sided, against no difference."""
        return min(1.0, 2 * min(self.p_below(0), self.p_above(0)))

    def p_below(self, limit: float) -> float:
        """Return the one-sided p-value against a delta of `limit` or more.

        Small when the true delta is shown to be below `limit`.
        """
        return self._one_sided_p_value(self.delta - limit)

    def p_above(self, limit: float) -> float:
        return self._one_sided_p_value(limit - self.delta)

    def _one_sided_p_value(self, distance: float) -> float:
        p_value = float(special.stdtr(self.df, distance / self.se)) if self.tested else 1.0
        return p_value if 2 * p_value <= self._loosest_level else 1.0

    @property
    def _loosest_level(self) -> float:
        """Twins were measured at SCATTER_SDS only, so nothing is claimed from a narrower interval."""
        return ONE_PAIR_LEVEL if self.method == "scatter" else math.inf


def from_scatter(delta: float, sd: float) -> Estimate:
    """Give the delta of twins an interval of SCATTER_SDS. It does not shrink with the number of points."""
    return Estimate(delta, "scatter", SCATTER_SDS * sd / special.ndtri(1 - ONE_PAIR_LEVEL / 2), math.inf, sd)


def from_public_noise(delta: float, gap: float, jitter_error: float) -> Estimate:
    """Give a delta the noise of a recipe in which two reruns are within `gap` 95 times in 100."""
    se = math.hypot(gap / special.ndtri(1 - ALPHA / 2), jitter_error)
    return Estimate(delta, "public", se, math.inf, se / math.sqrt(2))


def estimate(
    baseline: Floats,
    candidate: Floats,
    *,
    paired: bool = False,
    floor: Noise | None = None,
    rounding_error: float = 0.0,
) -> Estimate:
    """Compare two arms of shape (runs,). The floor is dropped where the arms are noisier than it.

    `rounding_error` is a standard error of the delta that the arms' spread does not show.
    """
    delta = float(candidate.mean() - baseline.mean())
    sizes = baseline.size, candidate.size
    arm_noise = spread(candidate, less=baseline) if paired else pool([spread(baseline), spread(candidate)])
    dropped = floor is not None and noisier(arm_noise, floor)
    if dropped:
        floor = None
    noise = pool([arm_noise, floor]) if floor else arm_noise
    if noise.sd == 0:
        return Estimate(delta)
    method: Method = "paired" if paired else "pooled"
    if floor:
        error = Noise(noise.sd * math.sqrt(1 / sizes[0] + (0 if paired else 1 / sizes[1])), noise.df)
    elif not paired and min(sizes) == 2 < max(sizes):
        method, error = "welch", _error_of_two_against_more(*sorted((baseline, candidate), key=len))
    else:
        method = "welch" if not paired and min(sizes) >= (5 if sizes[0] == sizes[1] else 3) else method
        error = _t_test_error(baseline, candidate, method)
    se = math.hypot(error.sd, rounding_error)
    return Estimate(delta, method, se, error.df, noise.sd, floor.df if floor else 0.0, dropped)


def _t_test_error(baseline: Floats, candidate: Floats, method: Method) -> Noise:
    """Return the standard error of the delta, and its degrees of freedom."""
    from statsmodels.stats.weightstats import CompareMeans, DescrStatsW

    if method == "paired":
        return Noise(float(DescrStatsW(candidate - baseline).std_mean), baseline.size - 1)
    arms = CompareMeans(DescrStatsW(candidate), DescrStatsW(baseline))
    if method == "welch":
        return Noise(float(arms.std_meandiff_separatevar), float(arms.dof_satt()))
    return Noise(float(arms.std_meandiff_pooledvar), baseline.size + candidate.size - 2)


def _error_of_two_against_more(two: Floats, more: Floats) -> Noise:
    """Return the delta's standard error where one arm has only two runs.

    Two noisy runs often land close together, and Welch's test then takes them for a quiet arm.
    """
    errors = [standard_error(two), standard_error(more)]
    sd = max(spread(two).sd, spread(more).sd)
    return Noise(math.hypot(sd / math.sqrt(2), errors[1].sd), min(2.0, satterthwaite(errors).df))


def spread(values: Floats, less: Floats | None = None) -> Noise:
    """Return the sample sd of `values`, or of `values - less`."""
    if values.size < 2:
        return Noise(0.0, 0)
    sd = float(np.std(values if less is None else values - less, ddof=1))
    return Noise(sd if sd > _ROUNDING * np.abs(values).max() else 0.0, values.size - 1)


def standard_error(values: Floats) -> Noise:
    noise = spread(values)
    return Noise(noise.sd / math.sqrt(values.size), noise.df)


def pool(noises: Sequence[Noise]) -> Noise:
    """Combine several estimates of one variance."""
    df = sum(noise.df for noise in noises)
    return Noise(math.sqrt(sum(noise.df * noise.sd**2 for noise in noises) / df) if df else 0.0, df)


def satterthwaite(errors: Sequence[Noise]) -> Noise:
    """Return the standard error of a sum of independent terms whose variances may differ."""
    total = math.hypot(*(error.sd for error in errors))
    return Noise(total, 1 / sum((error.sd / total) ** 4 / error.df for error in errors if error.sd))


def noisier(measured: Noise, floor: Noise) -> bool:
    """Tell whether the measured noise exceeds the floor, by a one-sided F-test."""
    return measured.df > 0 and bool(
        special.fdtrc(measured.df, floor.df, (measured.sd / floor.sd) ** 2) < FLOOR_CHECK_ALPHA
    )
