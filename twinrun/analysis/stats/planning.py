"""The runs needed to find an effect or to show a margin. Effects are on the scale of the sd."""

import bisect
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.stats.estimate import ALPHA

POWER = 0.8
MOST_RUNS = 10_000
_QUANTILES = (np.arange(256) + 0.5) / 256


@dataclass(frozen=True)
class Design:
    """The noise and the test for which runs are counted."""

    sd: float
    """Of one run, or of one pair's difference."""
    floor_df: float = 0.0
    paired: bool = False
    alpha: float = ALPHA

    @property
    def fewest_runs(self) -> int:
        return 1 if self.floor_df else 2

    def power_to_find(self, effect: float, runs: int) -> float:
        """Return the chance that the two-sided test rejects, by the noncentral t."""
        # Imported here, since it takes longer than a whole comparison.
        from statsmodels.stats.power import ttest_power

        se, df = self._error(runs)
        power = float(ttest_power(min(abs(effect) / se, 1e3), nobs=1, alpha=self.alpha, df=df))
        # SciPy gives NaN where the far tail is too small to compute, and that tail does not matter then.
        if math.isnan(power):
            power = float(ttest_power(min(abs(effect) / se, 1e3), 1, self.alpha / 2, df, "larger"))
        return 1.0 if math.isnan(power) else power

    def power_to_show(self, limits: tuple[float, float], runs: int, effect: float = 0.0) -> float:
        """Return the chance that both one-sided tests reject.

        Their shared estimate of sd is integrated out.
        """
        se, df = self._error(runs)
        reach = special.stdtrit(df, 1 - self.alpha) * _estimated_sds(df)
        low, high = ((limit - effect) / se for limit in limits)
        return float(np.maximum(special.ndtr(high - reach) - special.ndtr(low + reach), 0).mean())

    def runs_to_find(self, effect: float, power: float = POWER) -> int | None:
        """Count the runs an arm that find this effect with this power. None if more than MOST_RUNS."""
        return _fewest(lambda runs: self.power_to_find(effect, runs) >= power, self.fewest_runs)

    def runs_to_show(
        self, limits: tuple[float, float], effect: float = 0.0, power: float = POWER
    ) -> int | None:
        return _fewest(lambda runs: self.power_to_show(limits, runs, effect) >= power, 2)

    def smallest_effect(self, runs: int, power: float = POWER) -> float:
        from scipy.optimize import brentq

        return self.sd * brentq(lambda sds: self.power_to_find(sds * self.sd, runs) - power, 0, 1e3)

    def _error(self, runs: int) -> tuple[float, float]:
        arms = 1 if self.paired else 2
        return self.sd * math.sqrt(arms / runs), self.floor_df + arms * (runs - 1)


@functools.lru_cache(maxsize=1024)
def _estimated_sds(df: float) -> Floats:
    """Return evenly likely estimates of an sd of 1.

    Cached, since every search for a number of runs needs them.
    """
    return np.sqrt(special.chdtri(df, _QUANTILES) / df)


def _fewest(enough: Callable[[int], bool], least: int) -> int | None:
    if not enough(MOST_RUNS):
        return None
    return least + bisect.bisect_left(range(least, MOST_RUNS), True, key=enough)
