"""What `--require` asks of a comparison."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, get_args

from twinrun.errors import InputError

if TYPE_CHECKING:
    from twinrun.analysis.comparison import Comparison

Requirement = Literal["equivalent", "not-worse"]
REQUIREMENTS: tuple[Requirement, ...] = get_args(Requirement)


def objections(comparison: "Comparison", requirement: Requirement) -> list[str]:
    """Why the requirement is not met; empty if it is."""
    if requirement not in REQUIREMENTS:
        raise InputError(f"The requirement must be one of {', '.join(REQUIREMENTS)}, not {requirement!r}.")
    if requirement != "equivalent" and not comparison.lower_is_better:
        raise InputError(f"{comparison.metric!r} has no known good direction. Require `equivalent` instead.")
    found = list(_warning_signs(comparison))
    same = comparison.verdict in ("identical", "equivalent")
    if same or (requirement == "not-worse" and comparison.decision.not_worse):
        return found
    if comparison.verdict == "better" and requirement == "not-worse":
        return ["the last 10 % is not shown to be within the margin or better", *found]
    return [f"the verdict is {comparison.verdict}", *found]


def _warning_signs(comparison: "Comparison") -> Iterator[str]:
    """What fails every requirement, whatever the verdict."""
    if (measured := comparison.measurement) is None:
        return
    if measured.evidence.bars_passing:
        yield measured.evidence.bars_passing
    for name in comparison.failed_guards:
        yield f"the guard {name} moved"
    for name in measured.guards_in_some_runs:
        yield f"the guard {name} is missing from some runs (--skip-guard {name} goes without it)"
