"""Rows of named values, as tables, JSON lines, Hugging Face and W&B all hold them."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrun.analysis.curves.run import Floats, LoggedAxis, kind_of
from twinrun.analysis.readers import epochs, names
from twinrun.analysis.readers.log import RUN_LIMIT, Log, Series, Statement, choose_metric, name_steps
from twinrun.analysis.readers.tables import cells
from twinrun.errors import InputError

Row = tuple[int, Sequence[str], Sequence[Any]]
"""A line number, for messages, with that line's names and cells. An empty cell is None or ''."""

_CELLS_A_BATCH = 10_000

_AXES: dict[LoggedAxis, tuple[str, ...]] = {
    "step": names.STEP_NAMES,
    "tokens": names.COMPANIONS["tokens"],
    "samples": names.COMPANIONS["samples"],
    "epoch": ("epoch",),
}
RUN_NAMES = ("arm", "run", "run id", "run name", "name", "replicate", "seed")
_SUMMARY = re.compile(r"(.* )?((grand|sub) ?)?totals?|sum|mean|average|avg|median|std|stdev")
_HELD_OUT = re.compile(rf"({names.HELD_OUT}|dev)( \w+)?")
_COUNTS = (*_AXES["tokens"], *_AXES["samples"])


def find_axis(columns: Iterable[str]) -> tuple[LoggedAxis, str] | None:
    """The kind and the name of the column that is the x axis."""
    # W&B adds its own counter, `_step`, to whatever the user logs.
    ordered = sorted(columns, key=lambda name: name == "_step")
    for axis, spellings in _AXES.items():
        if column := names.find(ordered, spellings):
            return axis, column
    return None


def as_row(line: int, record: Mapping[str, Any]) -> Row:
    return line, tuple(record), tuple(record.values())


def _with_phases_in_names(rows: Iterable[Row]) -> Iterator[Row]:
    """The `loss` of a row with `phase: val` becomes `val loss`, and so is no point of the training curve."""
    for columns, alike in itertools.groupby(rows, key=lambda row: row[1]):
        marks = [
            at for at, name in enumerate(columns) if names.plain(name).rpartition(" ")[2] in names.PHASES
        ]
        if not marks:
            yield from alike
            continue
        for line, _, values in alike:
            said = (names.plain(str(values[at])) for at in marks)
            phase = next((each for each in said if _HELD_OUT.fullmatch(each)), None)
            yield line, columns if phase is None else _under_phase(tuple(columns), phase), values


@functools.lru_cache(maxsize=256)
def _under_phase(columns: tuple[str, ...], phase: str) -> tuple[str, ...]:
    def keeps_its_name(name: str) -> bool:
        return bool(find_axis([name])) or names.plain(name) in RUN_NAMES or kind_of(name) == "validation_loss"

    return tuple(name if keeps_its_name(name) else f"{phase} {name}" for name in columns)


class _Rows:
    """One run's rows, by column. Only the wanted columns are stored."""

    def __init__(self, metric: str | None) -> None:
        self._metric = metric
        self.columns: dict[str, tuple[list[int], list[Any]]] = {}
        self.numeric: dict[str, None] = {}
        self.unexplained: dict[str, list[int]] = {}
        """By column, the lines on which it is empty although no other loss is there."""

    def add(self, rows: Sequence[Row]) -> None:
        """Add rows that all have the same names."""
        lines = [row[0] for row in rows]
        table = dict(zip(rows[0][1], zip(*(row[2] for row in rows), strict=True), strict=False))
        losses = [values for name, values in table.items() if "loss" in name.lower()]
        for name, values in table.items():
            if not _is_kept(name, self._metric):
                if name not in self.numeric and any(map(cells.is_number, values)):
                    self.numeric[name] = None
                continue
            filled = cells.filled(values)
            if any(filled):
                kept_lines, kept = self.columns.setdefault(name, ([], []))
                kept_lines += itertools.compress(lines, filled)
                kept += itertools.compress(values, filled)
            if not all(filled) and "loss" in name.lower():
                self.unexplained.setdefault(name, []).extend(
                    line
                    for index, line in enumerate(lines)
                    if not filled[index] and all(cells.is_empty(loss[index]) for loss in losses)
                )


@functools.lru_cache(maxsize=4096)
def _is_kept(name: str, metric: str | None) -> bool:
    return (
        names.is_wanted(name, metric)
        or find_axis([name]) is not None
        or names.plain(name) in names.PLANNED_STEPS
    )


def read(
    rows: Iterable[Row], metric: str | None, *, label: str, format: str, split_runs: bool = True
) -> list[Log]:
    """One log for each run that the rows name."""
    run_columns: dict[str, None] = {}
    runs: dict[str, _Rows] = {}
    for columns, alike in itertools.groupby(_with_phases_in_names(rows), key=lambda row: row[1]):
        naming = [at for at, name in enumerate(columns) if split_runs and names.plain(name) in RUN_NAMES]
        run_columns |= dict.fromkeys(columns[at] for at in naming)
        while batch := list(itertools.islice(alike, _CELLS_A_BATCH // (len(columns) + 1) + 1)):
            by_run = {} if naming else {"": batch}
            for row in batch if naming else ():
                by_run.setdefault("-".join([str(row[2][at]).strip() for at in naming]), []).append(row)
            for key, own in by_run.items():
                runs.setdefault(key, _Rows(metric)).add(own)
            if len(runs) > RUN_LIMIT:
                raise InputError(
                    f"{label} has more than the limit of {RUN_LIMIT} runs, going by "
                    f"{', '.join(run_columns)}. If that does not name the run, rename the column."
                )
    if not runs:
        raise InputError(f"{label} has no rows of data.")
    summaries = _without_summaries(runs, label)
    logs = [_log(run, key, metric, label, format) for key, run in runs.items() if key or len(runs) == 1]
    if "" in runs and len(runs) > 1 and (unnamed := _first_metric_line(runs[""])):
        raise InputError(
            f"{label}, line {unnamed}: the row does not name its run. Fill in {next(iter(run_columns))!r}."
        )
    for log in logs:
        log.metrics = [name for name in log.metrics if name not in run_columns]
    logs[0].warnings += summaries
    return logs


def _without_summaries(runs: dict[str, _Rows], label: str) -> list[str]:
    """Remove the rows that a spreadsheet adds below the runs, and give a warning for each."""
    warnings = []
    for key in [key for key in runs if _SUMMARY.fullmatch(names.plain(key))]:
        lines = sorted({line for lines, _ in runs[key].columns.values() for line in lines})
        if len(runs) == 1 or (len(lines) > 1 and not _SUMMARY.fullmatch(names.plain(key).partition(" ")[0])):
            continue
        if len(lines) > 1:
            raise InputError(
                f"{label}, line {lines[0]}: the rows of {key!r} look like a summary of the runs. "
                "Delete them or, if they are a run, rename it."
            )
        del runs[key]
        warnings += [f"Line {line} is left out: {key!r} is a summary, and no run." for line in lines]
    return warnings


def _first_metric_line(run: _Rows) -> int | None:
    return min((lines[0] for name, (lines, _) in run.columns.items() if not find_axis([name])), default=None)


def _log(run: _Rows, name: str, metric: str | None, label: str, format: str) -> Log:
    wanted = [
        column
        for column, (_, values) in run.columns.items()
        if names.is_wanted(column, metric) and any(map(cells.is_number, values))
    ]
    chosen = choose_metric(
        names.candidates([*wanted, *run.numeric], metric),
        [*wanted, *run.numeric],
        metric,
        f"{label} ({name!r})" if name else label,
    )
    # A step that the user logs on some rows only must not displace a counter that is on all.
    complete = []
    if "_step" in run.columns and chosen in run.columns:
        needed = set(run.columns[chosen][0])
        complete = [column for column, (lines, _) in run.columns.items() if needed.issubset(lines)]
    found = find_axis(complete or [column for column in run.columns if column != chosen])
    if found is None:
        raise InputError(f"{label} has no values under `step`, `iteration`, `tokens` or `samples`.")
    axis, axis_column = found
    step_lines, step_cells = run.columns[axis_column]
    decimal_comma = any(cells.has_decimal_comma(values) for _, values in run.columns.values())
    numbers = functools.partial(cells.numbers, label=label, decimal_comma=decimal_comma)
    steps = numbers(step_cells, step_lines, axis_column, counts=axis != "epoch")
    stepped = np.array(step_lines)
    log = Log(format=format, name=name, axis=axis, series={}, metrics=list(run.numeric), any_order=True)
    if axis == "step" and (length := _epoch_length(run, stepped, steps)):
        steps = steps + length.steps_before
        log.warnings.append(epochs.COUNTED_ON)
    log.metrics += [
        column for column in run.columns if names.plain(column) == "epoch" and column != axis_column
    ]
    if totals := run.columns.get(names.find(run.columns, names.PLANNED_STEPS) or ""):
        log.statements = _planned_steps(*totals)
    # The training loss shows where a run was restarted, whatever the metric.
    training = (
        [
            column
            for column in names.candidates(wanted, None)
            if all(map(cells.is_plain_number, run.columns[column][1]))
        ]
        if metric
        else []
    )
    for column in wanted:
        if column == axis_column:
            continue
        if column not in (chosen, *training) and kind_of(column) != "other":
            log.metrics.append(column)
            continue
        lines, values = run.columns[column]
        place = np.searchsorted(stepped, lines).clip(max=stepped.size - 1)
        has_step = stepped[place] == lines
        if column == chosen and not has_step.all():
            raise InputError(
                f"{label}, line {lines[int(has_step.argmin())]}: {column!r} has a value, but "
                f"{axis_column!r} has none. Fill it in, or delete the row."
            )
        parsed = numbers(values, lines, column, counts=names.plain(column) in _COUNTS)
        log.series[column] = Series(
            steps[place[has_step]], parsed[has_step], stepped[place[has_step]].astype(np.float64)
        )
    if chosen in log.series:
        if _ends_in_a_total(log.series[chosen]):
            raise InputError(f"{label}, line {step_lines[-1]} is the total of the rows above. Delete it.")
        for column in dict.fromkeys([chosen, *training]):
            if column in log.series and log.series[column].steps.size:
                _read_empty_cells_as_nan(
                    log, column, steps[np.isin(stepped, run.unexplained.get(column, []))]
                )
    return log


def _epoch_length(run: _Rows, stepped: NDArray[np.intp], steps: Floats) -> epochs.Nesting | None:
    """Each step's epoch and the steps in one, if the step starts again with each."""
    lines, values = run.columns.get(names.find(run.columns, ("epoch",)) or "", ([], []))
    if (steps[1:] >= steps[:-1]).all() or not values or not all(map(cells.is_plain_number, values)):
        return None
    numbers = np.array(list(map(float, values)))[(np.searchsorted(lines, stepped, "right") - 1).clip(min=0)]
    return epochs.nesting(steps, numbers) if np.isfinite(numbers).all() else None


def _planned_steps(lines: Sequence[int], totals: Sequence[Any]) -> list[Statement]:
    changes = (
        next(alike) for _, alike in itertools.groupby(zip(lines, totals, strict=True), lambda each: each[1])
    )
    return [
        Statement(line, float(total))
        for line, total in changes
        if str(total).isdecimal() and len(str(total)) < 16
    ]


def _ends_in_a_total(series: Series) -> bool:
    with np.errstate(all="ignore"):
        sums = [np.isclose(each[:-1].sum(), each[-1], rtol=1e-4) for each in (series.steps, series.values)]
    return series.steps.size > 2 and all(sums) and series.values[-1] != 0


def _read_empty_cells_as_nan(log: Log, metric: str, empty_steps: Floats) -> None:
    """pandas and JSON write NaN as nothing. That matters where the loss is otherwise on every row."""
    known = log.series[metric]
    empty_steps = np.setdiff1d(empty_steps, known.steps)
    leading, trailing = empty_steps < known.steps.min(), empty_steps > known.steps.max()
    holes = np.count_nonzero(~leading & ~trailing)
    if kind_of(metric) != "training_loss" or 2 * holes >= max(known.steps.size - 1, 1):
        return
    # A hole in a table may be anything, but JSON would leave out a key that was not logged.
    is_nan = trailing if log.format == "table" else ~leading
    if not is_nan.all():
        log.warnings.append(f"{metric} is empty at {name_steps(empty_steps[~is_nan])}, left out.")
    if is_nan.any():
        at = np.searchsorted(np.maximum.accumulate(known.steps), empty_steps[is_nan])
        assert known.places is not None
        log.series[metric] = Series(
            np.insert(known.steps, at, empty_steps[is_nan]),
            np.insert(known.values, at, np.nan),
            np.insert(known.places, at, known.places[at - 1]),
        )
        log.warnings.append(
            f"{metric} is empty at {name_steps(empty_steps[is_nan])}, which is how many tools write NaN. "
            "If no loss was measured there, delete those rows."
        )
