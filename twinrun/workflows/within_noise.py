"""`check`'s second way to pass, for a recipe whose reruns differ by more than the margin."""

import numpy as np

from twinrun.analysis.comparing.gate import outcome_of
from twinrun.analysis.curves.logging_noise import bound_within_logging_noise
from twinrun.formats.megatron_output import LOSS
from twinrun.formats.results import ComparisonResult, Result
from twinrun.formats.store import ExperimentFolder

# The rule of `analysis/comparing/rules.py` for runs whose noise is known, and which show no difference.
_UNSETTLED = "unsettled"


def largest_regression_within_noise(
    result: Result, folder: ExperimentFolder
) -> tuple[float, ComparisonResult] | None:
    """Return the largest regression that the runs leave open, and its comparison.

    None unless each loss is equivalent or within noise, with nothing found against it. This is no pass by
    itself: the caller must have shown that the arms compute the same steps.
    """
    bounds = []
    for comparison in result.comparisons:
        if outcome_of(comparison, "equivalent") == "passed":
            continue
        if (bound := _bound(comparison, folder)) is None:
            return None
        bounds.append((bound, comparison))
    return max(bounds, key=lambda pair: pair[0], default=None)


def _bound(comparison: ComparisonResult, folder: ExperimentFolder) -> float | None:
    if comparison.rule == _UNSETTLED and comparison.meets.get("no-regression"):
        return comparison.largest_regression if outcome_of(comparison, "equivalent") != "differs" else None
    is_sound = not (comparison.caveats or comparison.diverged or comparison.stopped_early)
    if (
        not is_sound
        or comparison.paired
        or not (comparison.arms and comparison.arms.baseline.trainer == "command")
    ):
        return None
    baseline, candidate = (
        [[row["loss"] for row in folder.run(str(run.id)).metrics() if "loss" in row] for run in runs]
        for runs in (comparison.baseline, comparison.candidate)
    )
    if len({len(losses) for losses in (*baseline, *candidate)}) > 1 or comparison.metric != LOSS:
        return None
    return bound_within_logging_noise(np.mean(baseline, axis=0), np.mean(candidate, axis=0))
