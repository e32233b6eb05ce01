"""A delta from runs that are still training. It has no interval, since it must not pass for a look."""

import math
import statistics

from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import PlannedComparison
from twinrun.wording import amount


def provisional(planned: PlannedComparison, folder: ExperimentFolder) -> str:
    """Over the second half of the steps that every started pair of runs has taken."""
    pairs = []
    for pair in zip(planned.baseline, planned.candidate, strict=True):
        curves = [
            {row["step"]: row["loss"] for row in folder.run(run.id).metrics() if "loss" in row}
            for run in pair
        ]
        if not all(0 < loss < math.inf for curve in curves for loss in curve.values()):
            return "no provisional delta, since a run has diverged."
        # Whole pairs only: where seeds vary, a run without its partner would bring its seed's luck along.
        if all(curves):
            pairs.append(curves)
    shared = sorted(set.intersection(*(set(curve) for pair in pairs for curve in pair))) if pairs else []
    if not shared:
        return "no provisional delta before both runs of a pair have taken a step."
    steps = shared[len(shared) // 2 :]
    delta = statistics.fmean(math.log(theirs[step] / ours[step]) for ours, theirs in pairs for step in steps)
    return (
        f"provisional delta {amount(100 * math.expm1(delta))} over steps {steps[0]:.0f} to {steps[-1]:.0f}, "
        f"from {len(pairs)} of {max(planned.analysis.replicates, len(pairs))} runs an arm. It may be noise."
    )
