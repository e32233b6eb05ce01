"""What the digits that a log printed leave unknown."""

import math

import numpy as np

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.curves.scaled import Curves, Span

_FAR_INSIDE = 0.1
_MISSED = 0.01


def rounding_error(curves: Curves, span: Span, *arms: Floats) -> float:
    """The standard error that rounding adds to a delta, for arms of shape (runs, points).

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
    """The largest shift that could plausibly leave every printed value of the window as it is."""
    if not curves.resolution:
        return 0.0
    levels = _level_weights(curves.values[0, curves.window.points], curves.window).size
    return float(curves.resolution * (1 - _MISSED ** (1 / levels)))


def agree_closely(
    curves: Curves, split: int, margin: Margin, *, paired: bool, one_arm_is_copies: bool
) -> bool:
    """Whether all runs, or all pairs, agree point by point so far inside the margin that no test is needed.

    The first `split` rows are the baseline's. With `one_arm_is_copies`, only one arm's runs are all equal.
    That counts as agreement only if the other arm's spread is within the last printed digit.
    """
    limit, values = margin.limits[1], curves.values
    close = min(_FAR_INSIDE * limit, curves.resolution if one_arm_is_copies else math.inf)
    for span in (curves.last_tenth, curves.window):
        part = values[:, span.points]
        apart = np.abs(part[split:] - part[:split]).max(axis=0) if paired else np.ptp(part, axis=0)
        if apart @ span.weights > close or apart.max() > limit + curves.resolution:
            return False
    return hidden_by_rounding(curves) < limit / 2


def _level_weights(values: Floats, span: Span) -> Floats:
    """The weight of each stretch of equal values. Such a stretch shares one rounding error."""
    return np.add.reduceat(span.weights, np.flatnonzero(np.append(True, values[1:] != values[:-1])))
