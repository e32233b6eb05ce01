"""The result of an audit: the weights whose update rule differs between two arms."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RuleFinding:
    parameter: str
    rule: str
    baseline: str
    candidate: str
    parameters: list[str]


@dataclass(frozen=True)
class LogRecord:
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
    notes: list[str]
    records: list[LogRecord]
    not_checked: list[str]
