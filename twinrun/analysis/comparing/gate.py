"""The one gate. Every command that passes or fails a change reads the stored result through it."""

from dataclasses import dataclass
from typing import Literal

from twinrun.errors import InputError
from twinrun.formats.results import ComparisonResult, Requirement, Result
from twinrun.wording import amount

Outcome = Literal["differs", "inconclusive", "passed"]
_WORST_FIRST: tuple[Outcome, ...] = ("differs", "inconclusive", "passed")
_OPEN_VERDICTS = ("identical", "equivalent", "inconclusive")
# These show that the arms differ. Other caveats only leave that unknown.
_SIGNS_OF_A_DIFFERENCE = {
    "guard_moved",
    "too_good",
    "blow_up",
    "validation_worse",
    "validation_better",
    "tensors_differ",
}


@dataclass(frozen=True)
class Gate:
    outcome: Outcome
    deciding: ComparisonResult
    """The first comparison with that outcome."""
    lines: list[str]
    """For each comparison, what failed, or what a pass does not rule out."""

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"


def gate_of(result: Result, requirement: Requirement) -> Gate:
    """Hold every comparison to the requirement, but for those whose metric has no good direction."""
    gated = [comparison for comparison in result.comparisons if requirement in comparison.meets]
    if not gated:
        raise no_direction(result.comparisons[0].metric)
    deciding = min(gated, key=lambda comparison: _WORST_FIRST.index(outcome_of(comparison, requirement)))
    is_one = len(result.comparisons) == 1
    lines = [
        f"--require {requirement}{'' if is_one else f' for {c.name}'} {_line(c, requirement)}"
        for c in result.comparisons
    ]
    return Gate(outcome_of(deciding, requirement), deciding, lines)


def outcome_of(comparison: ComparisonResult, requirement: Requirement) -> Outcome:
    """Tell a pass from a difference that was shown, and both from a question that is still open."""
    if comparison.meets[requirement]:
        return "passed"
    has_sign = any(caveat.kind in _SIGNS_OF_A_DIFFERENCE for caveat in comparison.caveats)
    return "inconclusive" if comparison.verdict in _OPEN_VERDICTS and not has_sign else "differs"


def no_direction(metric: str) -> InputError:
    return InputError(f"{metric!r} has no known good direction. Require `equivalent` instead.")


def _line(comparison: ComparisonResult, requirement: Requirement) -> str:
    if requirement not in comparison.meets:
        return "does not apply: the metric has no known good direction."
    if not comparison.meets[requirement]:
        objections = comparison.objections.get(requirement) or [f"the verdict is {comparison.verdict}"]
        return f"failed: {', and '.join(objections)}."
    if requirement != "no-regression":
        return "passed."
    size = comparison.largest_regression
    shown = "any size" if size is None else f"up to {amount(size, comparison.unit)}"
    return f"passed. A regression of {shown} could have passed."
