"""Say from noisy losses whether a trial belongs to the good end of a search or to the bad one."""

import math

import numpy as np

from twinrun.analysis.stats.estimate import ALPHA, Estimate, Noise, estimate, from_scatter
from twinrun.formats.bisection import Side
from twinrun.formats.results import ComparisonResult, RunResult


def side_of(tried: ComparisonResult, ends: ComparisonResult, trials: float) -> Side:
    """Place a trial at the nearer end of the search, if it is shown to differ from the other end.

    Both results compare a candidate with the good end. So many `trials` share the 5 % of wrong answers.
    A small change, or one in the other direction, is not what the search is for, and counts as `same`.
    """
    level = ALPHA / trials
    if tried.verdict == "identical":
        return "same"
    if tried.verdict == "diverged":
        lost = {diverged.run for diverged in tried.diverged}
        # Unless the bad end diverges too, this is a broken commit that was mended later.
        is_like_the_bad_end = ends.verdict == "diverged" and not any(
            run.name in lost for run in tried.baseline
        )
        return "differs" if is_like_the_bad_end else "unclear"
    if ends.delta is None or tried.delta is None:
        return (
            "same"
            if tried.tests and tried.tests.equivalent is not None and tried.tests.equivalent < level
            else "unclear"
        )
    if (
        any(caveat.condition in ("ended", "alive", "distinct") for caveat in tried.caveats)
        and tried.verdict != "worse"
    ):
        return "unclear"
    if not all(run.counted for run in (*tried.baseline, *tried.candidate, *ends.candidate)):
        return "unclear"
    sign = math.copysign(1, ends.delta)
    if sign * tried.delta >= abs(ends.delta) / 2:
        is_shown = (
            tried.verdict != "equivalent" and _distance_from_end(tried.baseline, tried, sign).p_value < level
        )
        return "differs" if is_shown else "unclear"
    scatter = ends.sd or 0.0 if ends.method == "scatter" else 0.0
    return (
        "same" if _distance_from_end(ends.candidate, tried, sign, scatter).p_below(0) < level else "unclear"
    )


def _distance_from_end(
    end: list[RunResult], tried: ComparisonResult, sign: float, scatter: float = 0.0
) -> Estimate:
    """Return the trial's distance from one end, counted towards the bad one.

    `scatter` is that end's, in percent.
    """
    ours, theirs = (
        sign * np.log(np.array([run.window_mean for run in runs], dtype=float))
        for runs in (end, tried.candidate)
    )
    if tried.method == "scatter" and tried.sd:
        return from_scatter(float(theirs.mean() - ours.mean()), max(tried.sd, scatter) / 100)
    if tried.method == "public" and tried.sd:
        return Estimate(float(theirs.mean() - ours.mean()), "public", math.sqrt(2) * tried.sd / 100, math.inf)
    floor = tried.floor
    noise = Noise(math.log1p(floor.sd_pct / 100), floor.df) if floor and floor.used and floor.sd_pct else None
    return estimate(ours, theirs, paired=tried.paired, floor=noise)
