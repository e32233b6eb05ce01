"""The result of `check`: the audit, the diff and the loss of two arms, as far as they were needed."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from twinrun.formats.audit import Audit
from twinrun.formats.diff import Diff
from twinrun.formats.results import Result
from twinrun.formats.stored_files import as_json

CheckName = Literal["audit", "diff", "loss"]
CHECKS: tuple[CheckName, ...] = get_args(CheckName)
"""The cheapest comes first."""
Outcome = Literal["differs", "no findings", "passed", "inconclusive", "cannot run", "failed", "not needed"]
"""`cannot run` is a refusal. `failed` began, and broke off."""
PassedAs = Literal["equivalent", "within noise"]
"""The loss was shown to be within the margin. Or it was too noisy for that, and the diff found nothing."""
WITHOUT_AN_ANSWER: tuple[Outcome, ...] = ("cannot run", "failed")


@dataclass(frozen=True)
class CheckOutcome:
    name: CheckName
    outcome: Outcome
    reason: str = ""
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Training:
    """What the loss cost, in steps of all runs together. GPU-hours are None on CPUs, or where unknown."""

    runs: int
    steps_planned: int
    steps_trained: int = 0
    steps_reused: int = 0
    gpu_hours: float | None = None
    gpu_hours_saved: float | None = None

    @property
    def steps_saved(self) -> int:
        return self.steps_planned - self.steps_trained


@dataclass(frozen=True, kw_only=True)
class Check:
    passed: bool
    decided_by: CheckName | None
    """None if there is no answer."""
    passed_as: PassedAs | None = None
    largest_regression: float | None = None
    """What a pass leaves open, in the unit of the loss's delta."""
    baseline: str
    candidate: str
    commits: dict[str, str] = field(default_factory=dict)
    """The full hash of each arm that is a commit, under `baseline` or `candidate`."""
    tensors: list[str] = field(default_factory=list)
    """Those that the audit or the diff named."""
    checks: list[CheckOutcome]
    warnings: list[str] = field(default_factory=list)
    training: Training | None = None
    """None if the runs could not be planned."""
    command: list[str]
    audit: Audit | None = None
    diff: Diff | None = None
    loss: Result | None = None

    @property
    def differs(self) -> bool:
        return any(check.outcome == "differs" for check in self.checks)

    def outcome_of(self, name: CheckName) -> Outcome | None:
        return next((check.outcome for check in self.checks if check.name == name), None)

    @property
    def unanswered(self) -> list[CheckOutcome]:
        return [check for check in self.checks if check.outcome in WITHOUT_AN_ANSWER]

    def to_json(self) -> dict[str, Any]:
        without_curves = dataclasses.replace(self, loss=self.loss and self.loss.without_curves())
        return {**as_json(without_curves), "diff": self.diff and self.diff.to_json()}
