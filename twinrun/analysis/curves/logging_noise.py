"""Bound the gap between two runs that take the same updates, and log the loss of other tokens.

Lightning logs the last micro-batch's loss, and many loops that of rank 0. Other dropout masks act alike. Such
a gap is noise, but replicates that read the same batches all share it, so their spread does not show it.
"""

import math

import numpy as np
from scipy import stats

_FEWEST_POINTS, _LEVEL = 8, 0.05
# Rounding, even in bf16, keeps twins closer than this in their first steps.
_LEAST_EARLY_GAP = 1e-3


def bound_within_logging_noise(baseline: np.ndarray, candidate: np.ndarray) -> float | None:
    """Return the largest regression, in percent, that such noise could hide in the losses' second half.

    None if the runs do not scatter apart from their start, or if their gap is more than its own scatter.
    """
    if not (
        baseline.size == candidate.size >= _FEWEST_POINTS and (baseline > 0).all() and (candidate > 0).all()
    ):
        return None
    gap = np.log(candidate / baseline)
    early, late = gap[: max(3, gap.size // 10)], gap[gap.size // 2 :]
    if early.std() < _LEAST_EARLY_GAP:
        return None
    # Differences between neighbours leave out a drift, which is an effect and not noise.
    error = math.sqrt(np.mean(np.diff(late) ** 2) / 2 / late.size)
    half_width = stats.t.ppf(1 - _LEVEL / 2, 2 * (late.size - 1) / 3) * error
    return 100 * (max(late.mean(), 0) + half_width) if abs(late.mean()) <= half_width else None
