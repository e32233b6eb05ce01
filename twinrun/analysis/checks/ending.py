"""A gap that opens at the very end of training, which a mean over a longer stretch would hide."""

import math

import numpy as np
from scipy import special

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.curves.scaled import Curves
from twinrun.analysis.stats.estimate import estimate, spread
from twinrun.analysis.stats.scatter import jitter_of

# Strict, since three stretches are tried in both directions, on top of the verdict's own tests.
_LEVEL = 0.002
_EVERY_RUN_LEVEL, _GROSS_LEVEL = 0.01, 0.05
_FEWEST_POINTS, _STRETCHES = 10, 5
# Single batches have heavy tails.
_LAST_TENTH_SDS, _FEW_POINTS_SDS = 4, 8


def final_gap(
    curves: Curves, baseline: Floats, candidate: Floats, margin: Margin, *, paired: bool, gross: float
) -> float:
    """Find the delta by which arms of shape (runs, points) are shown to end beyond the margin, or 0.

    A last 10 % that is higher by more than `gross`, and that rose so far during the window, needs less proof.
    """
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
    ours, theirs = (curves.last_tenth.mean(arm) - curves.window.mean(arm) for arm in (baseline, candidate))
    rise, ending = (
        estimate(ours, theirs, paired=paired),
        estimate(*map(curves.last_tenth.mean, (baseline, candidate))),
    )
    is_gross = min(rise.delta, ending.delta) > gross and rise.p_above(0) < _GROSS_LEVEL
    return ending.delta if is_gross else 0.0


def final_gap_of_one_pair(curves: Curves, delta: Floats, limit: float, *, twins: bool) -> float:
    """Find the delta by which one pair ends beyond `limit` and beyond its own jitter, or 0."""
    recent = delta[max(0, min(curves.window.points.start, delta.size - _FEWEST_POINTS)) :]
    jitter = jitter_of(recent)
    if twins:
        # The usual scatter of a short stretch. That of the whole window would include the rise itself.
        jitter = max(
            jitter, float(np.median([part.std(ddof=1) for part in np.array_split(recent, _STRETCHES)]))
        )
    for span in curves.endings():
        # The offset of twins does not average out.
        error = jitter * (1.0 if twins else float(np.linalg.norm(span.weights)))
        sds = _LAST_TENTH_SDS if span is curves.last_tenth else _FEW_POINTS_SDS
        if abs(gap := float(span.mean(delta))) > limit + curves.resolution + sds * error:
            return gap
    return 0.0


def _every_run_is_beyond(baseline: Floats, candidate: Floats, limit: float) -> bool:
    """Tell whether every candidate run lies beyond `limit` from the baseline's mean, allowing for noise.

    By the baseline's noise alone: runs that climb apart would inflate the noise that judges them.
    """
    if min(baseline.size, candidate.size) < 2:
        return False
    noise = spread(baseline)
    reach = special.stdtrit(noise.df, 1 - _EVERY_RUN_LEVEL) * noise.sd * math.sqrt(1 + 1 / baseline.size)
    gaps = candidate - baseline.mean()
    return bool(max(gaps.min(), -gaps.max()) > limit + reach)
