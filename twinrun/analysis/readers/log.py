"""What a format's reader returns: one run's records as they were written, before any is judged."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from twinrun.analysis.curves.run import Floats, Kind, LoggedAxis, Sampling

RUN_LIMIT = 1000
UNNAMED = "The file does not name its metric, so it is taken for the training loss."


@dataclass(frozen=True)
class Series:
    """One metric's records in the order of writing, so a step may come twice."""

    steps: Floats
    values: Floats
    places: Floats | None = None
    """Rising numbers that order the records of a log's several series. None stands for 0, 1, 2 and so on."""

    def place(self, index: int) -> float:
        return float(index % self.steps.size if self.places is None else self.places[index])

    def part(self, start: int, end: int) -> "Series":
        places = np.arange(start, end, dtype=np.float64) if self.places is None else self.places[start:end]
        return Series(self.steps[start:end], self.values[start:end], places)

    def latest_step(self, places: Floats) -> Floats:
        """The step of the last record at or before each place; before all records, of the first."""
        assert self.places is not None
        if np.array_equal(places, self.places):
            return self.steps
        return self.steps[(self.places.searchsorted(places, "right") - 1).clip(min=0)]


@dataclass(frozen=True)
class Statement:
    """What a log says at one place. A file can hold several runs, and it applies only to the run there."""

    place: float
    planned_steps: float | None = None
    ended: bool = False
    """That the run ended where it was told to."""
    settings: Mapping[str, str] = field(default_factory=dict)


class Recorder:
    """Collects series one record at a time, at 24 bytes a record."""

    def __init__(self) -> None:
        self._columns: dict[str, tuple[array[float], array[float], array[float]]] = {}
        self.count = 0

    def add(self, name: str, step: float, value: float, place: float | None = None) -> None:
        if name not in self._columns:
            self._columns[name] = array("d"), array("d"), array("d")
        steps, values, places = self._columns[name]
        places.append(self.count if place is None else place)
        self.count += 1
        steps.append(step)
        values.append(value)

    def series(self) -> dict[str, Series]:
        return {
            name: Series(np.frombuffer(steps), np.frombuffer(values), np.frombuffer(places))
            for name, (steps, values, places) in self._columns.items()
        }


@dataclass(kw_only=True)
class Log:
    format: str
    series: dict[str, Series]
    """At least the metrics that `names.is_wanted` accepts."""
    metrics: list[str] = field(default_factory=list)
    """The names of the other metrics in the log, whose values were not kept."""
    companions: dict[str, Series] = field(default_factory=dict)
    """Axes, guards and step time under the keys of `names.COMPANIONS`, where the format names them."""
    kinds: dict[str, Kind] = field(default_factory=dict)
    """For the metrics whose names mislead."""
    name: str = ""
    """A file's reader sets it only to tell several runs apart; `read_logs` fills in the rest."""
    location: str = ""
    axis: LoggedAxis = "step"
    sampling: Sampling | None = None
    """Of the training loss, where the format decides it."""
    digits: int | None = None
    """The significant digits of a loss, where the format fixes them."""
    planned_steps: float | None = None
    ended_on_purpose: bool = False
    crashed: bool = False
    """Whether an error or a kill follows its last loss."""
    replayed_non_finite: tuple[float, ...] = ()
    non_finite_gradient: float | None = None
    """These two are as in `Run`, for a log that is a copy and no longer has the records that showed them."""
    statements: list[Statement] = field(default_factory=list)
    """`attempts.separate` turns them into each run's planned steps, end and settings."""
    any_order: bool = False
    """Whether the records may have been sorted, as a table's rows can be."""
    last_step: float | None = None
    """Where the last attempt ends, if an earlier one came further."""
    runs_in_file: int = 1
    """How many runs were written to its file one after another."""
    default_metric: str | None = None
    """What to read in place of the training loss, in a log that prints none."""
    finite_losses: dict[float, float] = field(default_factory=dict)
    """By step, the printed losses that `series` holds as NaN because their grad norm broke the run."""
    matched: str = ""
    """One of the lines that were read, where the format is not a framework's own."""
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


def name_steps(steps: ArrayLike) -> str:
    """`step 7`, or `3 steps from 6 to 8`, for a warning."""
    ordered = np.sort(np.asarray(steps, dtype=np.float64))
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    if distinct.size == 1:
        return f"step {distinct[0]:.15g}"
    return f"{distinct.size} steps from {distinct[0]:.15g} to {distinct[-1]:.15g}"
