"""Decide the verdict from the estimates of the delta."""

import math
from dataclasses import dataclass, replace

import numpy as np

from twinrun.analysis.checks.divergence import BLOW_UP
from twinrun.analysis.checks.ending import final_gap
from twinrun.analysis.curves.coverage import Shortfall
from twinrun.analysis.curves.precision import rounding_error
from twinrun.analysis.curves.run import Floats
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.curves.scaled import Curves, Span
from twinrun.analysis.stats.estimate import ALPHA, Estimate, Noise, estimate
from twinrun.analysis.stats.planning import Design
from twinrun.formats.results import Verdict
from twinrun.wording import amount

DIFFERENT = ("better", "worse", "higher", "lower")


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that the verdict rests on. Deltas are log ratios or, with an absolute margin, differences."""

    window: Estimate
    last_tenth: Estimate
    margin: Margin
    lower_is_better: bool
    runs: int
    """The number of runs in the smaller arm."""
    lasting: bool = True
    """Whether most of the window shows the difference, and not a spike alone."""
    final_gap: float = 0.0
    """The delta at the very end, where it is shown to be beyond the margin."""
    agree_closely: bool = False
    """Whether all runs agree point by point, far inside the margin."""
    alignment_error: float = 0.0
    """How far another way of bringing the runs onto one grid would move the delta."""
    shortfall: Shortfall | None = None
    """Set if the runs do not cover the window."""
    restarted: str | None = None
    """Which candidate run went non-finite and was restarted."""
    why_no_equivalence: str | None = None
    """Set if `equivalent` is ruled out, whatever the numbers."""
    why_no_verdict: str | None = None
    """Set if the verdict must be `inconclusive`, as when the noise is unknown."""

    @property
    def why_no_pass(self) -> str | None:
        """Set if the only verdicts left are `worse` and `inconclusive`, whatever the numbers."""
        return self.shortfall.cause if self.shortfall else self.restarted

    @property
    def collapsed(self) -> bool:
        """Whether the loss is so much lower that it most likely measures something else."""
        lowest = min(self.window.delta, self.last_tenth.delta)
        return self.lower_is_better and not self.margin.absolute and lowest < -math.log(BLOW_UP)

    @property
    def p_different(self) -> float:
        return min(
            1.0,
            2 * min(self.window.p_below(-self.alignment_error), self.window.p_above(self.alignment_error)),
        )

    @property
    def p_not_worse(self) -> float:
        if self.why_no_pass or self.why_no_equivalence or self.final_gap > 0:
            return 1.0
        high = self.margin.limits[1] - self.alignment_error
        return max(self.window.p_below(high), self.last_tenth.p_below(high))

    @property
    def p_equivalent(self) -> float:
        """Two one-sided tests, in the window and in the last tenth."""
        if self.final_gap:
            return 1.0
        low = self.margin.limits[0] + self.alignment_error
        return max(self.p_not_worse, self.window.p_above(low), self.last_tenth.p_above(low))

    @property
    def crossing(self) -> int:
        """0 if the window and the last tenth agree in sign; else how many of the two are significant."""
        if self.window.delta * self.last_tenth.delta >= 0:
            return 0
        return (self.window.p_value < ALPHA) + (self.last_tenth.p_value < ALPHA)


@dataclass(frozen=True)
class Tests:
    """The p-values that decide, after any correction, and the level that they must be under."""

    different: float
    equivalent: float
    not_worse: float
    level: float


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    reason: str
    not_worse: bool = False
    """Whether the candidate is shown to be no worse than the margin."""
    more_runs_help: bool = False


def gather_evidence(
    curves: Curves,
    baseline: Floats,
    candidate: Floats,
    *,
    margin: Margin,
    lower_is_better: bool,
    paired: bool = False,
    floors: tuple[Noise | None, Noise | None] = (None, None),
) -> Evidence:
    """From two arms of shape (runs, points). `floors` are those of the window and of the last tenth."""
    span, tail = curves.window, curves.last_tenth

    def over(part: Span, floor: Noise | None) -> Estimate:
        error = rounding_error(curves, part, baseline, candidate)
        means = part.mean(baseline), part.mean(candidate)
        return estimate(*means, paired=paired, floor=floor, rounding_error=error)

    window = over(span, floors[0])
    delta = candidate[:, span.points].mean(axis=0) - baseline[:, span.points].mean(axis=0)
    # The difference lasts if it exceeds half the noise band over most of the window, by weight.
    past = np.sign(window.delta) * delta > window.half_width() / 2
    runs = min(len(baseline), len(candidate))
    return Evidence(
        window=window,
        last_tenth=over(tail, None if window.floor_dropped else floors[1]),
        margin=margin,
        lower_is_better=lower_is_better,
        runs=runs,
        lasting=bool(span.weights[past].sum() > 0.5 + 1e-9),
        final_gap=final_gap(curves, baseline, candidate, margin, paired=paired),
        shortfall=curves.shortfall,
        why_no_equivalence="an arm has only one run" if runs < 2 else None,
    )


def tests_of(evidence: Evidence, level: float = ALPHA) -> Tests:
    return Tests(evidence.p_different, evidence.p_equivalent, evidence.p_not_worse, level)


def decide(evidence: Evidence, tests: Tests) -> Decision:
    """The verdict on arms that neither diverged nor are identical."""
    decision = _by_the_numbers(evidence, tests)
    if not evidence.why_no_pass:
        return decision
    advice = f" {evidence.shortfall.advice}".rstrip() if evidence.shortfall else ""
    if decision.verdict == "worse":
        part = "That covers only part of training:" if evidence.shortfall else "Also,"
        return Decision("worse", f"{decision.reason} {part} {evidence.why_no_pass}.{advice}")
    start = "Part of training was not compared" if evidence.shortfall else "The candidate cannot pass"
    return Decision("inconclusive", f"{start}: {evidence.why_no_pass}.{advice}")


def _by_the_numbers(evidence: Evidence, tests: Tests) -> Decision:
    if evidence.agree_closely and tests.equivalent >= tests.level:
        reason = f"The runs agree point by point, to a tenth of the margin of {evidence.margin} or better."
        return Decision("equivalent", reason, True)
    if evidence.why_no_verdict:
        return Decision("inconclusive", evidence.why_no_verdict, more_runs_help=evidence.window.tested)
    different = tests.different < tests.level
    if tests.equivalent < tests.level:
        also = ", although it is large enough to detect" if different else ""
        return Decision(
            "equivalent", f"The difference is within the margin of {evidence.margin}{also}.", True
        )
    decision = _difference(evidence, tests.level) if different else _unsettled(evidence, tests.level)
    if decision.verdict == "inconclusive" and tests.not_worse < tests.level and evidence.lower_is_better:
        reason = f"{decision.reason} The candidate is shown to be no worse than the margin."
        return replace(decision, reason=reason, not_worse=True)
    return decision


def _difference(evidence: Evidence, level: float) -> Decision:
    window, tail = evidence.window, evidence.last_tenth
    if evidence.crossing == 2:
        return Decision("inconclusive", f"{crossing_note(evidence)} Train for longer, or judge by the end.")
    if evidence.final_gap * window.delta < 0:
        start = f"The curves cross: the delta is {_shown(evidence, window.delta)} in the window"
        return Decision("inconclusive", f"{start}, and {_ending(evidence)}. Judge by the end.")
    if not (evidence.lasting or (tail.p_value < level and tail.delta * window.delta > 0)):
        return Decision(
            "inconclusive",
            "The window's mean differs, but most of the window and the last 10 % do not, as after a spike.",
            more_runs_help=True,
        )
    higher = window.delta > 0
    reason = f"The candidate is {'higher' if higher else 'lower'} by more than run-to-run noise."
    if not evidence.lower_is_better:
        return Decision("higher" if higher else "lower", reason)
    high = evidence.margin.limits[1]
    ends_well = tail.p_below(high) < level if tail.tested else tail.delta < high
    return Decision("worse" if higher else "better", reason, not_worse=ends_well and not higher)


def _shown(evidence: Evidence, delta: float) -> str:
    return amount(evidence.margin.shown(delta), evidence.margin.unit)


def _ending(evidence: Evidence) -> str:
    return f"the candidate ends {_shown(evidence, evidence.final_gap)} from the baseline"


def _unsettled(evidence: Evidence, level: float) -> Decision:
    window, margin = evidence.window, evidence.margin
    if evidence.p_different < ALPHA:
        found = "The difference does not pass the stricter test that several comparisons or looks need"
    elif window.p_value < ALPHA:
        found = "The difference could come from interpolation between the logs' different grids"
    else:
        found = "The difference is within run-to-run noise"
    if evidence.why_no_equivalence:
        missing = f"equivalence cannot be shown because {evidence.why_no_equivalence}"
    elif evidence.final_gap:
        missing = _ending(evidence)
    elif evidence.p_equivalent < ALPHA:
        missing = "equivalence does not pass the stricter test that several comparisons or looks need"
    elif max(window.p_above(margin.limits[0]), window.p_below(margin.limits[1])) < level:
        missing = f"the last 10 % is not shown to be within the margin of {margin}"
    else:
        missing = f"a difference larger than the margin of {margin} is not ruled out"
    reason, tail = f"{found}, and {missing}.", evidence.last_tenth
    if tail.p_value < ALPHA <= window.p_value:
        reason += f" The last 10 % alone does differ, by {_shown(evidence, tail.delta)}."
    return Decision("inconclusive", reason, more_runs_help=True)


def crossing_note(evidence: Evidence) -> str:
    window, tail = (_shown(evidence, part.delta) for part in (evidence.window, evidence.last_tenth))
    return f"The curves cross: the delta is {window} in the window and {tail} in the last 10 %."


def runs_to_settle(evidence: Evidence, level: float) -> int | None:
    """Runs an arm for an 80 % chance of a verdict, if the delta and the noise are as measured."""
    window, tail = evidence.window, evidence.last_tenth

    def design(part: Estimate) -> Design:
        return Design(part.sd, part.floor_df, part.method == "paired", level)

    error = evidence.alignment_error
    spike = not evidence.lasting and window.p_value < level
    ways = [design(window).runs_to_find(max(0.0, abs(window.delta) - error))]
    if spike:
        ways = [design(tail).runs_to_find(tail.delta)] if tail.tested else []
    if tail.tested and not evidence.final_gap and (evidence.runs < 2 or not evidence.why_no_equivalence):
        limits = evidence.margin.limits[0] + error, evidence.margin.limits[1] - error
        both = [design(part).runs_to_show(limits, part.delta) for part in (window, tail)]
        ways.append(None if None in both else max(filter(None, both)))
    return min((max(runs, evidence.runs + 1) for runs in ways if runs), default=None)
