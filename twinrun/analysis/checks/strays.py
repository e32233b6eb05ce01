"""Runs of one arm that disagree. A stray run widens the interval until any regression fits inside it."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special

from twinrun.analysis.checks.caveats import Caveat
from twinrun.analysis.curves.run import Floats
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.stats.estimate import Noise, pool, spread
from twinrun.wording import amount

# Few runs can only show a stray at a loose level, so that is kept for gaps that sound reruns hardly have.
_LEVEL, _GROSS_LEVEL = 0.001, 0.02
_LARGE_MARGINS, _LARGE, _LARGE_SDS = 10, math.log(1.01), 50


def stray_run(
    levels: Sequence[Floats],
    names: Sequence[Sequence[str]],
    margin: Margin,
    *,
    paired: bool,
    floor: Noise | None,
    gross: float,
    has_repeats: bool,
) -> Caveat | None:
    """Name a run that lies beyond the margin from its replicates, and beyond the other runs' noise.

    `levels` and `names` have the baseline's runs and then the candidate's. A `gross` gap is too large for any
    recipe's noise. With `has_repeats`, some runs were left out because they gave one curve.
    """
    ours, theirs = levels
    limit = margin.limits[1]
    # Noise is no objection where even the worst pairing is within the margin.
    if ((theirs - ours).max() if paired else theirs.max() - ours.min()) <= limit:
        return None
    large = max(_LARGE_MARGINS * limit, 0.0 if margin.absolute else _LARGE)
    arms = [(theirs - ours, np.empty(0), 1)] if paired else [(theirs, ours, 1), (ours, theirs, 0)]
    for arm_values, other, role in arms:
        if arm_values.size < 2:
            continue
        known = pool([spread(other), *filter(None, [floor])])
        for index, gap, sd, p_value in _gaps(arm_values, known, arm_values.size + other.size):
            is_gross = abs(gap) > max(large, gross)
            is_far = abs(gap) > max(large, _LARGE_SDS * sd) and bool(sd or has_repeats or is_gross)
            is_shown = is_far or (abs(gap) > limit and p_value < (_GROSS_LEVEL if is_gross else _LEVEL))
            if is_shown:
                subject = f"{'the pair of ' * paired}run {names[role][index]!r}"
                return Caveat(
                    "stray_run",
                    f"{subject} lies {amount(margin.shown(gap), margin.unit)} from its replicates, "
                    "far beyond the noise of the other runs",
                    "Find out what befell it. Do not just leave it out.",
                )
    return None


def _gaps(arm_values: Floats, known: Noise, runs: int) -> Iterator[tuple[int, float, float, float]]:
    """Test the highest and the lowest run against the rest, and then the arm's whole spread.

    Yields a run's index, its gap, the noise that it is held to, and the p-value.
    """
    for index in (int(arm_values.argmax()), int(arm_values.argmin())):
        rest = np.delete(arm_values, index)
        gap, noise = float(arm_values[index] - rest.mean()), pool([spread(rest), known])
        t = abs(gap) / noise.sd / math.sqrt(1 + 1 / rest.size) if noise.sd else 0.0
        yield index, gap, noise.sd, 2 * runs * float(special.stdtr(noise.df, -t)) if t else 1.0
    # Two strays hide each other from the first test.
    if known.sd:
        ratio = (spread(arm_values).sd / known.sd) ** 2
        yield (
            int(arm_values.argmax()),
            float(np.ptp(arm_values)),
            math.inf,
            2 * float(special.fdtrc(arm_values.size - 1, known.df, ratio)),
        )
