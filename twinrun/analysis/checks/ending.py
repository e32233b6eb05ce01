"""A gap that opens at the very end of training, which a mean over a longer stretch would hide."""

import math

import numpy as np
from scipy import special

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.curves.scaled import Curves
from twinrun.analysis.stats.estimate import estimate, spread

# Strict, since three stretches are tried in both directions, on top of the verdict's own tests.
_LEVEL = 0.002
_EVERY_RUN_LEVEL = 0.01


def final_gap(curves: Curves, baseline: Floats, candidate: Floats, margin: Margin, *, paired: bool) -> float:
    """The last delta by which arms of shape (runs, points) are shown to end beyond the margin, or 0."""
    limit = margin.limits[1] + curves.resolution
    if curves.alignment_error is not None:
        limit += float(np.ptp(curves.alignment_error[:, -1]))
    for span in curves.endings():
        ours, theirs = span.mean(baseline), span.mean(candidate)
        change = estimate(ours, theirs, paired=paired)
        if abs(change.delta) <= limit:
            continue
        shown = min(change.p_above(limit), change.p_below(-limit)) < _LEVEL
        if shown or _every_run_is_beyond(ours, theirs, limit):
            return change.delta
    return 0.0


def _every_run_is_beyond(baseline: Floats, candidate: Floats, limit: float) -> bool:
    """By the baseline's noise alone: runs that climb apart would inflate the noise that judges them."""
    if min(baseline.size, candidate.size) < 2:
        return False
    noise = spread(baseline)
    reach = special.stdtrit(noise.df, 1 - _EVERY_RUN_LEVEL) * noise.sd * math.sqrt(1 + 1 / baseline.size)
    gaps = candidate - baseline.mean()
    return bool(max(gaps.min(), -gaps.max()) > limit + reach)
