"""The result of an audit: the weights whose update rule differs between two arms."""

from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class RuleFinding:
    parameter: str
    """One name for all of `parameters`, such as `decoder.layers.[0-23].mlp.linear_fc1.weight`."""
    rule: str
    baseline: str
    """What the baseline has for this rule."""
    candidate: str
    parameters: list[str]


@dataclass(frozen=True)
class LogRecord:
    """What Megatron's optimizer logged while it was built or stepped."""

    arm: Literal["baseline", "candidate"]
    level: str
    message: str
    count: int


@dataclass(frozen=True)
class Audit:
    baseline: str
    candidate: str
    findings: list[RuleFinding]
    parameters_compared: int
    """0 if the audit could not be made."""
    notes: list[str]
    records: list[LogRecord]
    not_checked: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
