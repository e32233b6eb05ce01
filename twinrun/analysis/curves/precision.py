"""What the digits that a log printed leave unknown."""

import math
from collections.abc import Sequence

import numpy as np

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.curves.scaled import Curves, Span

_FAR_INSIDE = 0.1
_MISSED = 0.01


def rounding_error(curves: Curves, span: Span, *arms: Floats) -> float:
    """Return the standard error that rounding adds to a delta, for arms of shape (runs, points).

    Replicates that print the same digits share their rounding error, so their spread does not show it.
    """
    if not curves.resolution:
        return 0.0
    variance = 0.0
    for arm in arms:
        values = arm[:, span.points]
        shared = np.mean([span.weights @ (row == values[0]) for row in values[1:]]) if len(arm) > 1 else 1.0
        variance += shared**2 * float(np.square(_level_weights(values[0], span)).sum())
    return curves.resolution * math.sqrt(variance / 12)


def hidden_by_rounding(curves: Curves) -> float:
    """Return the largest shift that could plausibly leave every printed value of the window as it is."""
    if not curves.resolution:
        return 0.0
    levels = _level_weights(curves.values[0, curves.window.points], curves.window).size
    return float(curves.resolution * (1 - _MISSED ** (1 / levels)))


def agree_closely(curves: Curves, arms: Sequence[Floats], margin: Margin, *, paired: bool) -> bool:
    """Tell whether all runs, or all pairs, agree so closely at each point that no test is needed.

    Each arm has the shape (runs, points).
    """
    limit = margin.limits[1]
    for span in (curves.last_tenth, curves.window):
        ours, theirs = (arm[:, span.points] for arm in arms)
        apart = np.abs(theirs - ours).max(axis=0) if paired else np.ptp(np.vstack([ours, theirs]), axis=0)
        if apart @ span.weights > _FAR_INSIDE * limit or apart.max() > limit + curves.resolution:
            return False
    return hidden_by_rounding(curves) < limit / 2


def _level_weights(values: Floats, span: Span) -> Floats:
    """Return the weight of each stretch of equal values. Such a stretch shares one rounding error."""
    return np.add.reduceat(span.weights, np.flatnonzero(np.append(True, values[1:] != values[:-1])))
