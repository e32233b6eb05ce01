"""One run's rows, stored by column, and the log that they make."""

import functools
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrun.analysis.curves.run import Floats, LoggedAxis, kind_of
from twinrun.analysis.readers import epochs, names
from twinrun.analysis.readers.log import (
    RUN_LIMIT,
    Log,
    NoCurveError,
    Series,
    Statement,
    choose_metric,
    name_steps,
)
from twinrun.analysis.readers.tables import cells
from twinrun.errors import InputError

Batch = tuple[Sequence[int], Sequence[str], Sequence[Sequence[Any]]]
"""The line numbers, the names and the cells of rows that all have the same names."""

_WITHIN_AN_EPOCH = ("batch", "batch idx", "batch index", "batch num", "batch id")

_AXES: dict[LoggedAxis, tuple[str, ...]] = {
    "step": names.STEP_NAMES,
    "tokens": names.COMPANIONS["tokens"],
    "samples": names.COMPANIONS["samples"],
    "epoch": ("epoch", "epochs"),
}


def find_axis(columns: Iterable[str]) -> tuple[LoggedAxis, str] | None:
    """Find the kind and the name of the column that is the x axis."""
    # W&B adds its own counter, `_step`, to whatever the user logs.
    ordered = sorted(columns, key=lambda name: name == "_step")
    for axis, spellings in _AXES.items():
        if column := names.find(ordered, spellings):
            return axis, column
    return None


class RunTable:
    """One run's rows, by column. Only the columns that `is_kept` accepts are stored."""

    def __init__(self, is_kept: Callable[[str], bool], batches: Iterable[Batch] = ()) -> None:
        self._is_kept = is_kept
        self.columns: dict[str, cells.Column] = {}
        self.numeric: dict[str, None] = {}
        """The names of the other columns that hold numbers."""
        self.empty_lines: dict[str, array[int]] = {}
        """By column, the lines on which it is empty although no other loss is there."""
        for batch in batches:
            self.add(*batch)

    def add(self, lines: Sequence[int], columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        table = dict(zip(columns, zip(*rows, strict=True), strict=False))
        losses = [values for name, values in table.items() if "loss" in name.lower()]
        for name, values in table.items():
            if not self._is_kept(name):
                if name not in self.numeric and any(map(cells.is_number, values)):
                    self.numeric[name] = None
                continue
            column = self.columns.get(name) or cells.Column(counts=_counts(name))
            empty = column.add(lines, values)
            if column:
                self.columns[name] = column
            if empty and "loss" in name.lower():
                self.empty_lines.setdefault(name, array("i")).extend(
                    lines[index] for index in empty if all(cells.is_empty(loss[index]) for loss in losses)
                )

    def renamed(self, old_names: Mapping[str, str]) -> "RunTable":
        """Return a table of some of the columns under new names, in which an empty cell means nothing."""
        copy = RunTable(self._is_kept)
        copy.columns = {new: self.columns[old] for new, old in old_names.items() if old in self.columns}
        copy.numeric = {new: None for new, old in old_names.items() if old in self.numeric}
        return copy


def _counts(name: str) -> bool:
    """Tell whether a column holds whole numbers, in which a point can only group thousands."""
    axis = find_axis([name.rpartition(" - ")[2]])  # W&B's exports put the run before the name.
    return axis[0] != "epoch" if axis else names.plain(name) in (*names.PLANNED_STEPS, *_WITHIN_AN_EPOCH)


@functools.lru_cache(maxsize=4096)
def is_kept(name: str, metric: str | None) -> bool:
    return (
        names.is_wanted(name, metric)
        or find_axis([name]) is not None
        or names.plain(name) in (*names.PLANNED_STEPS, *_WITHIN_AN_EPOCH)
    )


def as_log(run: RunTable, name: str, metric: str | None, label: str, format: str) -> Log:
    points = {
        key: column.lines
        for key, column in run.columns.items()
        if names.is_wanted(key, metric) and column.has_number
    }
    choices = dict.fromkeys([*points, *run.numeric], np.empty(0, np.intc)) | points
    training = names.training_losses(choices)
    found = names.candidates(list(choices), metric) if metric else training
    chosen = choose_metric(found, list(choices), metric, f"{label} ({name!r})" if name else label)
    decimal_comma = any(column.has_decimal_comma for column in run.columns.values())

    def numbers(key: str) -> Floats:
        return run.columns[key].numbers(key, label, decimal_comma=decimal_comma)

    axis, axis_name = _axis_of(run, chosen, label, decimal_comma)
    step_lines, steps = run.columns[axis_name].lines, numbers(axis_name)
    log = Log(format=format, name=name, axis=axis, series={}, metrics=list(run.numeric), any_order=True)
    if (epoch := names.find(run.columns, _AXES["epoch"])) and epoch != axis_name:
        log.metrics.append(epoch)
        if axis == "step" and run.columns[epoch].is_plain and (steps[1:] < steps[:-1]).any():
            rows = (run.columns[epoch].lines.searchsorted(step_lines, "right") - 1).clip(min=0)
            steps = _counted_on(log, steps, numbers(epoch)[rows])
    if (planned := names.find(run.columns, names.PLANNED_STEPS)) and _is_readable(
        run.columns[planned], decimal_comma
    ):
        log.statements = _planned_steps(run.columns[planned].lines, numbers(planned))
    # The training loss shows where a run was restarted, whatever the metric.
    training = [key for key in training if key in points and run.columns[key].is_plain] if metric else []
    every_place = step_lines.astype(np.float64)
    axis_by_line = Series(steps, steps, every_place)
    for key in (key for key in points if key != axis_name):
        column = run.columns[key]
        is_beside = kind_of(key) == "validation_loss" and _is_readable(column, decimal_comma)
        if key not in (chosen, *training) and kind_of(key) != "other" and not is_beside:
            log.metrics.append(key)
        elif np.array_equal(column.lines, step_lines):
            log.series[key] = Series(steps, numbers(key), every_place)
        else:
            log.series[key], without_step = _on_some_rows(column.lines, numbers(key), axis_by_line)
            if key == chosen and without_step.size:
                raise InputError(
                    f"{label}, line {without_step[0]}: {key!r} has a value, but {axis_name!r} has none. "
                    "Fill it in, or delete the row."
                )
    for key, series in log.series.items():
        if names.plain(key) == "training loss" and "validation loss" in map(names.plain, log.series):
            log.series[key] = _without_shown_again(series, every_place[0])
    if chosen in log.series:
        _refuse_other_rows(log, chosen, label, step_lines[-1])
        for key in dict.fromkeys([chosen, *training]):
            if key in log.series and log.series[key].steps.size and run.empty_lines.get(key):
                _read_empty_cells_as_nan(log, key, steps[np.isin(step_lines, run.empty_lines[key])])
    return log


def _counted_on(log: Log, steps: Floats, in_epoch: Floats) -> Floats:
    """Count the steps on through the epochs, if they start again with each."""
    if not np.isfinite(in_epoch).all() or not (nesting := epochs.nesting(steps, in_epoch)):
        return steps
    log.warnings.append(epochs.COUNTED_ON)
    return steps + nesting.steps_before


def _on_some_rows(lines: NDArray[np.intc], values: Floats, axis: Series) -> tuple[Series, NDArray[np.intc]]:
    """Make a series of a column with gaps. Also return the lines on which it has a value and no step."""
    assert axis.places is not None
    rows = axis.places.searchsorted(lines).clip(max=axis.places.size - 1)
    has_step = axis.places[rows] == lines
    return Series(axis.steps[rows[has_step]], values[has_step], axis.places[rows[has_step]]), lines[~has_step]


def _refuse_other_rows(log: Log, metric: str, label: str, last_line: int) -> None:
    """Refuse rows that are no points of one curve: a total below the others, or several rows an epoch."""
    if _ends_in_a_total(log.series[metric]):
        raise InputError(f"{label}, line {last_line} is the total of the rows above. Delete it.")
    if log.axis == "epoch" and _repeats_most_steps(log.series[metric]):
        raise InputError(
            f"{label} has several values of {metric!r} in most epochs. Add a column `step` or, if they are "
            "of several runs, a column `run`."
        )


def _without_shown_again(series: Series, first_row: float) -> Series:
    """Drop the repeats in a Trainer's table. One that begins with `No log` has more rows than losses."""
    if not series.steps.size or series.places is None or series.places[0] == first_row:
        return series
    is_new = np.append(True, (series.values[1:] != series.values[:-1]) | (series.values[1:] == 0))
    return Series(series.steps[is_new], series.values[is_new], series.places[is_new])


def _is_readable(column: cells.Column, decimal_comma: bool) -> bool:
    """Tell whether a column that the user did not ask for can be read, so that it causes no refusal."""
    try:
        column.numbers("", "", decimal_comma=decimal_comma)
    except InputError:
        return False
    return True


def _axis_of(run: RunTable, chosen: str, label: str, decimal_comma: bool) -> tuple[LoggedAxis, str]:
    # A step that the user logs on some rows only must not displace a counter that is on all.
    complete = []
    if "_step" in run.columns and chosen in run.columns:
        needed = run.columns[chosen].lines
        complete = [key for key, column in run.columns.items() if np.isin(needed, column.lines).all()]
    found = find_axis(complete or [key for key in run.columns if key != chosen])
    if found is None:
        raise NoCurveError(f"{label} has no values under `step`, `iteration`, `tokens` or `samples`.")
    if found[0] == "epoch" and (batch := names.find(run.columns, _WITHIN_AN_EPOCH)):
        column = run.columns[batch]
        # A constant is the batch size.
        if _is_readable(column, decimal_comma) and np.ptp(
            column.numbers(batch, label, decimal_comma=decimal_comma)
        ):
            return "step", batch
    return found


def _planned_steps(lines: NDArray[np.intc], totals: Floats) -> list[Statement]:
    changes = np.flatnonzero(np.append(True, totals[1:] != totals[:-1]) & (totals > 0) & (totals < 1e15))
    return [Statement(float(lines[at]), float(totals[at])) for at in changes[:RUN_LIMIT].tolist()]


def _ends_in_a_total(series: Series) -> bool:
    with np.errstate(all="ignore"):
        sums = [
            np.isclose(column[:-1].sum(), column[-1], rtol=1e-4) for column in (series.steps, series.values)
        ]
    return series.steps.size > 2 and all(sums) and series.values[-1] != 0


def _repeats_most_steps(series: Series) -> bool:
    again = series.steps[1:] == series.steps[:-1]
    return bool(
        2 * (again & (series.values[1:] != series.values[:-1])).sum() > series.steps.size - again.sum()
    )


def _read_empty_cells_as_nan(log: Log, metric: str, empty_steps: Floats) -> None:
    """Count empty cells as NaN, as pandas and JSON write it, if the loss is otherwise on every row."""
    known = log.series[metric]
    empty_steps = np.setdiff1d(empty_steps, known.steps)
    leading, trailing = empty_steps < known.steps.min(), empty_steps > known.steps.max()
    holes = np.count_nonzero(~leading & ~trailing)
    if kind_of(metric) != "training_loss" or 2 * holes >= max(known.steps.size - 1, 1):
        return
    # A hole in a table may be anything, but JSON would leave out a key that was not logged.
    is_nan = trailing if log.format == "table" else ~leading
    if not is_nan.all():
        log.warnings.append(f"{metric} is empty at {name_steps(empty_steps[~is_nan], log.axis)}, left out.")
    if is_nan.any():
        at = np.searchsorted(np.maximum.accumulate(known.steps), empty_steps[is_nan])
        assert known.places is not None
        log.series[metric] = Series(
            np.insert(known.steps, at, empty_steps[is_nan]),
            np.insert(known.values, at, np.nan),
            np.insert(known.places, at, known.places[at - 1]),
        )
        log.warnings.append(
            f"{metric} is empty at {name_steps(empty_steps[is_nan], log.axis)}, which is how many tools "
            "write NaN. If no loss was measured there, delete those rows."
        )
