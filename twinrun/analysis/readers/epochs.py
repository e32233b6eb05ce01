"""Steps that are counted from the start of each epoch."""

import numpy as np

from twinrun.analysis.curves.run import Floats

COUNTED_ON = "The step starts again with each epoch, so the steps are counted on through the epochs."


def length(steps: Floats, epochs: Floats, stated: float = 0) -> float | None:
    """The steps in an epoch, if the step starts again whenever the epoch rises."""
    rises = np.flatnonzero(np.diff(np.floor(epochs)) > 0)
    went_back = steps[rises + 1] < steps[rises]
    stood_still = (steps[rises + 1] == steps[rises]) & (steps.min() == steps.max())
    if rises.size == 0 or not (went_back | stood_still).all():
        return None
    counted = np.unique(steps)
    # Counted from 0, the last step printed falls short of the next epoch's first.
    shortfall = counted[1] - counted[0] if counted[0] == 0 and counted.size > 1 else counted[0] == 0
    return float(stated if stated > counted[-1] else counted[-1] + shortfall)


def count_on(steps: Floats, epochs: Floats, length: float) -> Floats:
    whole = np.floor(epochs)
    return steps + (whole - min(whole.min(), 1)) * length
