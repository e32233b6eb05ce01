"""The table that decides every verdict. The first rule that applies is the answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from twinrun.analysis.comparing import reasons
from twinrun.formats.results import Condition, NoiseSource, Verdict

if TYPE_CHECKING:
    from twinrun.analysis.comparing.comparison import Comparison

DIFFERENT: tuple[Verdict, ...] = ("better", "worse", "higher", "lower")
SAME: tuple[Verdict, ...] = ("identical", "equivalent")

Test = Callable[["Comparison"], bool]


@dataclass(frozen=True)
class Rule:
    name: str
    verdict: Verdict | None
    """None for a difference, which is named by its sign."""
    applies: Test
    reason: Callable[["Comparison"], str]
    more_runs_help: bool = False


@dataclass(frozen=True)
class Decision:
    rule: Rule
    verdict: Verdict
    reason: str


def _fails_condition(condition: Condition) -> Test:
    return lambda c: any(caveat.effect.condition == condition for caveat in c.evidence.bars)


def _is_beyond_the_margin_early(c: "Comparison") -> bool:
    """Tell whether an early look's whole interval lies beyond the margin.

    Reruns have almost no noise at first, so any difference at all would be significant.
    """
    if not (c.early_look and c.early_look.level) or any(bar.kind == "cut_short" for bar in c.evidence.bars):
        return False
    low, high = c.evidence.window.interval(c.early_look.level)
    return low > c.margin.limits[1] or high < c.margin.limits[0]


def _is_a_difference(c: "Comparison") -> bool:
    return c.tests.show_a_difference and not c.evidence.ends_opposite and c.evidence.lasts(c.tests.level)


def _is_worse_anyway(c: "Comparison") -> bool:
    is_higher = c.lower_is_better and c.evidence.window.delta > 0
    return bool(c.evidence.bars) and is_higher and _is_a_difference(c)


def _differs_by(*sources: NoiseSource) -> Test:
    return lambda c: c.evidence.noise_from in sources and _is_a_difference(c)


def _is_another_constant(c: "Comparison") -> bool:
    low, high = c.margin.limits
    return c.evidence.deterministic and not c.lower_is_better and not low <= c.evidence.window.delta <= high


RULES = (
    Rule("diverged", "diverged", lambda c: bool(c.divergences), reasons.diverged),
    Rule("early_difference", None, _is_beyond_the_margin_early, reasons.early_difference),
    Rule("too_early", "inconclusive", lambda c: bool(c.early_look), reasons.too_early, more_runs_help=True),
    Rule("stalled", "inconclusive", _fails_condition("alive"), reasons.barred),
    Rule("worse_anyway", "worse", _is_worse_anyway, reasons.worse_anyway),
    Rule("unfinished", "inconclusive", _fails_condition("ended"), reasons.barred),
    Rule("copy", "inconclusive", _fails_condition("distinct"), reasons.barred),
    Rule("stray_run", "inconclusive", _fails_condition("agree"), reasons.barred, more_runs_help=True),
    Rule(
        "few_digits",
        "inconclusive",
        lambda c: c.evidence.hidden_by_rounding > c.margin.limits[1],
        reasons.few_digits,
    ),
    Rule("identical", "identical", lambda c: bool(c.evidence.equal_points), reasons.identical),
    Rule(
        "twins_equivalent",
        "equivalent",
        lambda c: c.tests.show_equivalence and c.evidence.noise_from == "scatter",
        reasons.equivalent,
    ),
    Rule("equivalent", "equivalent", lambda c: c.tests.show_equivalence, reasons.equivalent),
    Rule("agree_closely", "equivalent", lambda c: c.evidence.agree_closely, reasons.agree_closely),
    Rule("different", None, _differs_by("replicates", "floor"), reasons.different),
    Rule("twins_differ", None, _differs_by("scatter"), reasons.different),
    Rule("beyond_public_noise", None, _differs_by("public"), reasons.different),
    Rule("constant_metric", None, _is_another_constant, reasons.constant_metric),
    Rule(
        "unknown_noise",
        "inconclusive",
        lambda c: c.evidence.noise_from is None,
        reasons.unknown_noise,
        more_runs_help=True,
    ),
    Rule(
        "crossing",
        "inconclusive",
        lambda c: c.tests.show_a_difference and c.evidence.ends_opposite,
        reasons.crossing,
    ),
    Rule("spike", "inconclusive", lambda c: c.tests.show_a_difference, reasons.spike, more_runs_help=True),
    Rule("unsettled", "inconclusive", lambda c: True, reasons.unsettled, more_runs_help=True),
)


def decide(comparison: "Comparison") -> Decision:
    rule = next(rule for rule in RULES if rule.applies(comparison))
    return Decision(rule, rule.verdict or _verdict_by_sign(comparison), rule.reason(comparison))


def _verdict_by_sign(c: "Comparison") -> Verdict:
    is_higher = c.evidence.window.delta > 0
    # An arm that is ahead early on may well end behind.
    if c.lower_is_better and not c.early_look:
        return "worse" if is_higher else "better"
    return "higher" if is_higher else "lower"
