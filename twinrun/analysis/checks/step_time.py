"""Whether the candidate's steps take longer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from twinrun.analysis.curves.run import Run
from twinrun.analysis.stats.estimate import ALPHA, Estimate, estimate

WARM_UP_SHARE = 0.1


@dataclass(frozen=True)
class StepTime:
    baseline_seconds: float
    candidate_seconds: float
    estimate: Estimate
    verdict: Literal["slower", "faster", "inconclusive"] | None
    reason: str | None = None
    """Why there is no verdict."""


def compare_step_time(
    baseline: Sequence[Run], candidate: Sequence[Run], *, interleaved: bool, emulated: bool
) -> StepTime | None:
    """Compare the arms' median step times.

    Every run counts here: reruns with equal losses still differ in time.
    """
    ours, theirs = (np.log([_median_seconds(run) for run in arm]) for arm in (baseline, candidate))
    if np.isnan(ours).any() or np.isnan(theirs).any():
        return None
    seconds = math.exp(ours.mean()), math.exp(theirs.mean())
    change = estimate(ours, theirs)
    if emulated:
        reason = "ranks were emulated"
    elif not interleaved:
        reason = "the arms' jobs are not known to have been interleaved"
    elif not change.tested:
        reason = "its noise is unknown"
    elif change.p_value >= ALPHA:
        return StepTime(*seconds, change, "inconclusive")
    else:
        return StepTime(*seconds, change, "slower" if change.delta > 0 else "faster")
    return StepTime(*seconds, Estimate(change.delta), None, reason)


def _median_seconds(run: Run) -> float:
    if run.step_seconds is None:
        return math.nan
    seconds = run.step_seconds[math.ceil(WARM_UP_SHARE * run.step_seconds.size) :]
    seconds = seconds[np.isfinite(seconds) & (seconds > 0)]
    return float(np.median(seconds)) if seconds.size else math.nan
