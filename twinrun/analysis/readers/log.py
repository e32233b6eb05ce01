"""What a format's reader returns: one run's records as they were written, before any is judged."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from twinrun.analysis.run import Floats, Kind, Sampling

Axis = Literal["step", "samples", "tokens", "epoch"]


@dataclass(frozen=True)
class Series:
    """One metric's records in the order of writing, so a step may come twice."""

    steps: Floats
    values: Floats


class Recorder:
    """Collects series one record at a time, at 16 bytes a record."""

    def __init__(self) -> None:
        self._columns: dict[str, tuple[array[float], array[float]]] = {}

    def add(self, name: str, step: float, value: float) -> None:
        if name not in self._columns:
            self._columns[name] = array("d"), array("d")
        steps, values = self._columns[name]
        steps.append(step)
        values.append(value)

    def series(self) -> dict[str, Series]:
        return {
            name: Series(np.frombuffer(steps), np.frombuffer(values))
            for name, (steps, values) in self._columns.items()
        }


@dataclass(kw_only=True)
class Log:
    format: str
    series: dict[str, Series]
    """At least the metrics that `names.is_wanted` accepts."""
    metrics: list[str] = field(default_factory=list)
    """The names of those that were seen and not kept."""
    beside: dict[str, Series] = field(default_factory=dict)
    """Axes, guards and step time under the keys of `names.COMPANIONS`, where the reader has judged them."""
    kinds: dict[str, Kind] = field(default_factory=dict)
    """For the metrics whose names mislead."""
    name: str = ""
    """A file's reader sets it only to tell several runs apart; `read_logs` fills in the rest."""
    source: str = ""
    axis: Axis = "step"
    sampling: Sampling | None = None
    """Of the training loss, where the format decides it."""
    digits: int | None = None
    """The significant digits of a loss, where the format fixes them."""
    planned_steps: float | None = None
    ended_on_purpose: bool = False
    settings: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def choices(self) -> list[str]:
        return list(dict.fromkeys([*self.series, *self.metrics]))


def flatten(nested: Mapping[str, Any], depth: int = 6) -> dict[str, Any]:
    """Turn nested mappings into one, with dotted names."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, dict) and depth:
            flat |= {f"{name}.{inner}": each for inner, each in flatten(value, depth - 1).items()}
        else:
            flat[name] = value
    return flat


def as_settings(config: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in flatten(config).items()}


def name_steps(steps: Iterable[float]) -> str:
    """`step 7`, or `3 steps from 6 to 8`, for a warning."""
    distinct = np.unique(np.fromiter(steps, dtype=np.float64))
    if distinct.size == 1:
        return f"step {distinct[0]:.15g}"
    return f"{distinct.size} steps from {distinct[0]:.15g} to {distinct[-1]:.15g}"
