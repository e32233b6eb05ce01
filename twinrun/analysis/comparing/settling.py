"""What would settle an open verdict: more runs, or a wider margin."""

from twinrun.analysis.comparing.comparison import Comparison
from twinrun.analysis.stats.estimate import Estimate
from twinrun.analysis.stats.planning import Design

MOST_RUNS_ADVISED = 20


def runs_to_settle(comparison: Comparison) -> int | None:
    """Count the runs an arm for an 80 % chance of a verdict. None if that is more than anyone trains."""
    if not (comparison.is_tested and comparison.more_runs_help):
        return None
    evidence, level = comparison.evidence, _level(comparison)
    if evidence.bars or evidence.final_gap or evidence.window.method in ("scatter", "public"):
        return None
    window, tail, allowance = evidence.window, evidence.last_tenth, max(evidence.allowance)

    def design(part: Estimate) -> Design:
        return Design(part.sd, part.floor_df, part.method == "paired", level)

    ways = [design(window).runs_to_find(max(0.0, abs(window.delta) - allowance))]
    if not evidence.lasting and window.p_value < level:
        ways = [design(tail).runs_to_find(tail.delta)] if tail.tested else []
    if tail.tested:
        limits = evidence.margin.limits[0] + allowance, evidence.margin.limits[1] - allowance
        both = [design(part).runs_to_show(limits, part.delta) for part in (window, tail)]
        ways.append(None if None in both else max(filter(None, both)))
    fewest = min((max(runs, evidence.runs + 1) for runs in ways if runs), default=None)
    return fewest if fewest and fewest <= MOST_RUNS_ADVISED else None


def margin_settled(comparison: Comparison) -> float | None:
    """Find the narrowest margin within which the runs in hand show an open comparison to be equivalent."""
    if not (comparison.is_tested and comparison.verdict == "inconclusive"):
        return None
    evidence, alpha = comparison.evidence, 2 * _level(comparison)
    if evidence.final_gap or not (evidence.can_show_equivalence and evidence.last_tenth.tested):
        return None
    ends = [end for part in (evidence.window, evidence.last_tenth) for end in part.interval(alpha)]
    low, high = min(ends), max(ends)
    return max(
        abs(evidence.margin.shown(end)) for end in (low - evidence.allowance[1], high + evidence.allowance[0])
    )


def _level(comparison: Comparison) -> float:
    return comparison.tests.level / (comparison.family.size if comparison.family else 1)
