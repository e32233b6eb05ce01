"""What each requirement needs to be shown. The objections are stored in the result, for `gate.py` to read."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from twinrun.analysis.comparing.rules import SAME
from twinrun.formats.results import Requirement

if TYPE_CHECKING:
    from twinrun.analysis.comparing.comparison import Comparison

# Looser than for a verdict: the end of training is what a user keeps.
_ENDING_LEVEL = 0.005


def objections(comparison: "Comparison", requirement: Requirement) -> list[str]:
    """List why the requirement is not met. A pass needs its own claim shown, and every condition."""
    if comparison.divergences or comparison.early_look:
        return [
            f"the verdict is {comparison.verdict}",
            *["the runs were stopped early"] * bool(comparison.early_look),
        ]
    claim = {
        "equivalent": _equivalence_objections,
        "not-worse": _regression_objections,
        "no-regression": _regressions,
    }
    unmet = [caveat.text for caveat in comparison.evidence.caveats if requirement in caveat.effect.fails]
    return [*claim[requirement](comparison), *unmet]


def largest_regression(comparison: "Comparison") -> float | None:
    """Find the largest true regression that could have passed `no-regression`. None if it is unknown."""
    if (measured := comparison.measurement) is None:
        return None
    if comparison.verdict == "identical":
        return 0.0
    window = measured.evidence.window
    bound = max(window.delta, 0.0) + window.half_width() + measured.evidence.allowance[0]
    if comparison.verdict == "equivalent":
        return max(comparison.margin.limits[1], bound if window.tested else 0.0)
    if window.tested:
        return bound
    return max(window.delta, 0.0) + measured.public_scale.noisiest if measured.public_scale else None


def _equivalence_objections(c: "Comparison") -> Iterator[str]:
    if c.verdict not in SAME:
        yield f"the verdict is {c.verdict}"


def _regression_objections(c: "Comparison") -> Iterator[str]:
    tail, limit, level = c.evidence.last_tenth, c.margin.limits[1], c.tests.level
    if c.verdict == "better":
        if not (tail.p_below(limit) < level if tail.tested else tail.delta < limit):
            yield "the last 10 % is not shown to be within the margin or better"
    elif not (c.verdict == "inconclusive" and c.tests.not_worse < level):
        yield from _equivalence_objections(c)


def _regressions(c: "Comparison") -> Iterator[str]:
    evidence, limit = c.evidence, c.margin.limits[1]
    window, tail = evidence.window, evidence.last_tenth
    if c.verdict in SAME:
        return
    # Holm's correction guards the claims of a family. It must not let more candidates excuse this one.
    alone = c.tests_alone
    is_higher = window.delta > 0 and alone.show_a_difference and not alone.show_equivalence
    ends_higher = tail.p_above(limit) < _ENDING_LEVEL or (evidence.crossing == 2 and tail.delta > limit)
    if c.verdict == "worse":
        yield "the verdict is worse"
    elif is_higher and evidence.lasts(alone.level) and not evidence.ends_opposite:
        yield "the candidate is worse when it is compared alone"
    elif evidence.final_gap > 0 or ends_higher:
        ending = evidence.final_gap if evidence.final_gap > 0 else tail.delta
        yield f"the candidate ends {evidence.shown(ending)} above the baseline"
    elif window.delta > evidence.tolerated:
        yield (
            f"the delta of {evidence.shown(window.delta)} is beyond the "
            f"{evidence.shown(evidence.tolerated)} that may be put down to luck"
        )
