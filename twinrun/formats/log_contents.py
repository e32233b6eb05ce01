"""The result of `read`: what twinrun understands of a log."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class RunContents:
    name: str
    format: str
    matched: str | None
    """One of the lines that were read, where the format is not a framework's own."""
    metric: str
    metrics: list[str]
    """All that the log holds."""
    axis: str
    """What `steps` counts: `step`, `samples`, `tokens` or `epoch`."""
    steps: Sequence[float]
    values: Sequence[float]
    tokens: Sequence[float] | None
    samples: Sequence[float] | None
    warnings: list[str]
    kind: str
    sampling: str | None
    planned_steps: float | None
    was_restarted: bool
    guards: list[str]
    settings: int
    """How many the log holds."""

    def to_json(self) -> dict[str, Any]:
        keys = ("name", "format", "matched", "metric", "metrics", "axis")
        return {key: getattr(self, key) for key in keys} | {
            "steps": _counts(self.steps),
            "values": [value if math.isfinite(value) else None for value in self.values],
            "tokens": None if self.tokens is None else _counts(self.tokens),
            "samples": None if self.samples is None else _counts(self.samples),
            "warnings": self.warnings,
        }


@dataclass(frozen=True)
class LogContents:
    runs: list[RunContents]

    def to_json(self) -> dict[str, Any]:
        return {"runs": [run.to_json() for run in self.runs]}


def _counts(counts: Sequence[float]) -> list[float]:
    return [int(count) if count.is_integer() else count for count in counts]
