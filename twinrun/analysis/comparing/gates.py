"""What `--require` asks of a comparison."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, get_args

from twinrun.analysis.arguments import require_one_of
from twinrun.errors import InputError
from twinrun.formats.results import Requirement
from twinrun.wording import amount

if TYPE_CHECKING:
    from twinrun.analysis.comparing.comparison import Comparison

REQUIREMENTS: tuple[Requirement, ...] = get_args(Requirement)


@dataclass(frozen=True)
class Gate:
    passed: bool
    lines: list[str]
    """What failed, or what a pass does not rule out."""


def apply_gate(comparisons: Sequence["Comparison"], requirement: Requirement) -> Gate:
    """Every comparison must meet it. A metric with no good direction is exempt, if a loss is compared too."""
    gated = [each for each in comparisons if requirement == "equivalent" or each.lower_is_better]
    lines, passed = [], True
    for each in comparisons:
        start = f"--require {requirement}{f' for {each.name}' * (len(comparisons) > 1)}"
        if gated and not any(each is other for other in gated):
            lines.append(f"{start} does not apply: the metric has no known good direction.")
        elif against := objections(each, requirement):
            lines.append(f"{start} failed: {', and '.join(against)}.")
            passed = False
        elif requirement == "no-regression":
            size = largest_regression(each)
            if size is None:
                lines.append(
                    f"{start} passed, but the noise is unknown, so a regression of any size could have."
                )
            else:
                shown = amount(each.margin.shown(size), each.margin.unit)
                lines.append(f"{start} passed. A regression of up to {shown} could have passed.")
    return Gate(passed, lines)


def objections(comparison: "Comparison", requirement: Requirement) -> list[str]:
    """Why the requirement is not met; empty if it is."""
    require_one_of("The requirement", requirement, REQUIREMENTS)
    if requirement != "equivalent" and not comparison.lower_is_better:
        raise InputError(f"{comparison.metric!r} has no known good direction. Require `equivalent` instead.")
    found = list(_objections_to_any_pass(comparison))
    if requirement == "no-regression":
        return [*_regressions(comparison), *found]
    same = comparison.verdict in ("identical", "equivalent")
    if same or (requirement == "not-worse" and comparison.decision.not_worse):
        return found
    if comparison.verdict == "better" and requirement == "not-worse":
        return ["the last 10 % is not shown to be within the margin or better", *found]
    return [f"the verdict is {comparison.verdict}", *found]


def largest_regression(comparison: "Comparison") -> float | None:
    """The largest true regression that could have passed `no-regression`. None if it is unknown."""
    if (measured := comparison.measurement) is None:
        return None
    window = measured.evidence.window
    if comparison.verdict == "identical":
        return 0.0
    bound = max(window.delta, 0.0) + window.half_width() + measured.evidence.alignment_error
    if comparison.verdict == "equivalent":
        return max(comparison.margin.limits[1], bound if window.tested else 0.0)
    if window.tested:
        return bound
    return max(window.delta, 0.0) + measured.public_scale.noisiest if measured.public_scale else None


def _regressions(comparison: "Comparison") -> Iterator[str]:
    measured, margin = comparison.measurement, comparison.margin
    if measured is None or comparison.verdict == "worse":
        yield f"the verdict is {comparison.verdict}"
        return
    evidence, scale = measured.evidence, measured.public_scale
    ending = evidence.final_gap or (evidence.last_tenth.delta if evidence.crossing == 2 else 0.0)
    if ending > margin.limits[1]:
        yield f"the candidate ends {amount(margin.shown(ending), margin.unit)} above the baseline"
    # Without replicates nothing is ever `worse`, so the gate would never fail without this rule.
    elif not evidence.window.tested and evidence.window.delta > max(
        scale.noisiest if scale else 0.0, margin.limits[1]
    ):
        beyond = "the noise of all public reruns" if scale else "the margin, and the noise is unknown"
        yield f"the delta of {amount(margin.shown(evidence.window.delta), margin.unit)} is beyond {beyond}"


def _objections_to_any_pass(comparison: "Comparison") -> Iterator[str]:
    """What fails every requirement, whatever the verdict."""
    if comparison.early_stop:
        yield "the runs were stopped early"
    if (measured := comparison.measurement) is None:
        return
    if measured.evidence.why_no_pass:
        yield measured.evidence.why_no_pass
    if measured.evidence.collapsed:
        yield "the candidate's loss is too far below the baseline's to be the same measure"
    for name in comparison.failed_guards:
        yield f"the guard {name} moved"
    for name in measured.guards_in_some_runs:
        yield f"the guard {name} is missing from some runs (--skip-guard {name} goes without it)"
