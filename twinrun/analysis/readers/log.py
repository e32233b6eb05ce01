"""What a format's reader returns: one run's records as they were written, before any is judged."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from twinrun.analysis.curves.run import Floats, Kind, LoggedAxis, Sampling
from twinrun.analysis.readers import names
from twinrun.errors import InputError
from twinrun.secrets import scrub

RUN_LIMIT = 1000
PATTERN_ADVICE = r"Say which lines to read with --pattern, as in 'step (?P<step>\d+) loss (?P<loss>\S+)'."
MANY = 0.2
"""Unused lines are many if there are this many for each line of the curve."""
_MOST_LISTED = 40
NUMBERED = (
    "These values have no steps, so they are numbered from 1. Compare only with runs that log as often."
)
UNNAMED = "The file does not name its metric, so it is taken for the training loss."


class NoCurveError(InputError):
    """The text holds no curve of the metric. In a notebook or among several tables, another part may."""


class UnreadLinesError(InputError):
    """Lines that look like the curve's gave no loss. The message is a clause, for the reader to complete."""


class NoLossError(NoCurveError):
    """Nothing in the text looks like a log at all."""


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


@dataclass(frozen=True)
class Statement:
    """What a log says at one place. A file can hold several runs, and it applies only to the run there."""

    place: float
    planned_steps: float | None = None
    """0 says that the plan is unknown from here on."""
    ended: bool = False
    """That the run ended where it was told to."""
    settings: Mapping[str, str] = field(default_factory=dict)


class SeriesBuilder:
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
    is_numbered: bool = False
    """Whether the log names no steps, so that its points are numbered from 1."""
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
    training_losses: list[str] = field(default_factory=list)
    """The candidates for the training loss, where the reader knows more than their names tell."""
    finite_losses: dict[float, float] = field(default_factory=dict)
    """By step, the printed losses that `series` holds as NaN because their grad norm broke the run."""
    source: str = ""
    """Which part of its file it was read from, such as `cell 12`."""
    matched: str = ""
    """One of the lines that were read, where the format is not a framework's own."""
    settings: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def candidates(self, metric: str | None = None) -> list[str]:
        """Return the names that could be meant by `metric` or, without one, by the log's default."""
        metric = metric or self.default_metric
        return self.training_loss_names() if metric is None else names.candidates(self.choices(), metric)

    def training_loss_names(self) -> list[str]:
        """Return the names that could be the training loss. A step's loss wins over an epoch's mean."""
        points = dict.fromkeys(self.metrics, np.empty(0)) | {
            name: series.steps for name, series in self.series.items()
        }
        return self.training_losses or names.training_losses(points)

    def choices(self) -> list[str]:
        return list(dict.fromkeys([*self.series, *self.metrics]))


def refuse_unread_lines(unread: int, used: int, example: str, *, at_the_end: bool) -> None:
    """Refuse a log with lines that look like the curve's and gave no loss, if they are many or come last."""
    if at_the_end or unread > max(2, MANY * used):
        raise UnreadLinesError(
            f"{unread:,} of its lines look like those of the curve, and no loss could be read from them, "
            f"as from {scrub(example)[:200]!r}"
        )


def choose_metric(found: Sequence[str], choices: Sequence[str], metric: str | None, label: str) -> str:
    """Return the one candidate that was found, or raise an error that lists the choices."""
    if len(found) == 1:
        return found[0]
    if not choices:
        raise NoCurveError(f"{label} holds no metrics.")
    if metric is None:
        problem = "has several losses" if found else "has no training loss that twinrun recognises"
    else:
        problem = f"has {'several metrics like' if found else 'no metric'} {metric!r}"
    offered = found or sorted(choices, key=lambda name: "loss" not in name.lower())
    more = f" and {len(offered) - _MOST_LISTED} more" if len(offered) > _MOST_LISTED else ""
    listed = ", ".join(repr(name[:200]) for name in offered[:_MOST_LISTED])
    error = InputError if found else NoCurveError
    raise error(f"{label} {problem}. Choose with --metric: {listed}{more}.")


def flatten(nested: Mapping[str, Any], depth: int = 6) -> dict[str, Any]:
    """Turn nested mappings into one, with dotted names."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, dict) and depth:
            flat |= {f"{name}.{inner}": leaf for inner, leaf in flatten(value, depth - 1).items()}
        else:
            flat[name] = value
    return flat


def as_settings(config: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in flatten(config).items()}


def name_steps(steps: ArrayLike, axis: LoggedAxis = "step") -> str:
    """Write `step 7` or `3 steps from 6 to 8`, for a warning."""
    word = "epoch" if axis == "epoch" else "step"
    ordered = np.sort(np.asarray(steps, dtype=np.float64))
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    if distinct.size == 1:
        return f"{word} {distinct[0]:.15g}"
    return f"{distinct.size} {word}s from {distinct[0]:.15g} to {distinct[-1]:.15g}"
