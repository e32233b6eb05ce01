"""What else moved between one run and another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinrun.analysis.checks.independence import shared_values
from twinrun.analysis.curves.run import Run

_MOVED = 0.01
_EQUAL = 1e-6


@dataclass(frozen=True)
class Movement:
    metric: str
    first_step: float
    """Where the runs first differ in it."""
    baseline: float
    candidate: float
    """Medians, which one slow step does not move, over the later half of the steps from `first_step` on."""

    @property
    def delta_pct(self) -> float:
        return 100 * (self.candidate - self.baseline) / abs(self.baseline) if self.baseline else math.nan


def movements(pairs: Sequence[tuple[Run, Run]]) -> list[Movement]:
    """Return the metrics that are more than 1 % apart, those that parted first before the others."""
    moved = []
    for baseline, candidate in pairs:
        steps, ours, theirs = shared_values(baseline, candidate)
        differs = np.flatnonzero(~np.isclose(ours, theirs, rtol=_EQUAL, atol=0, equal_nan=True))
        if differs.size:
            late = slice((differs[0] + steps.size) // 2, None)
            levels = float(np.median(ours[late])), float(np.median(theirs[late]))
            if not np.isclose(*levels, rtol=_MOVED, atol=0, equal_nan=True):
                moved.append(Movement(baseline.metric, float(steps[differs[0]]), *levels))
    return sorted(moved, key=lambda movement: movement.first_step)
