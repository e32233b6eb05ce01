"""Rows of named values, as tables, JSON lines, Hugging Face and W&B all hold them."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from twinrun.analysis.readers import cells, names
from twinrun.analysis.readers.log import Axis, Log, Series, name_steps
from twinrun.analysis.run import Floats, kind_of
from twinrun.errors import InputError

Row = tuple[int, Mapping[str, Any]]
"""A line number, for messages, and that line's values. A key that is there but empty is None or ''."""

_AXES: dict[Axis, tuple[str, ...]] = {
    "step": names.STEP_NAMES,
    "tokens": names.COMPANIONS["tokens"],
    "samples": names.COMPANIONS["samples"],
    "epoch": ("epoch",),
}
_RUN_NAMES = ("arm", "run", "run id", "run name", "name", "replicate", "seed")
_COUNTS = (*_AXES["tokens"], *_AXES["samples"])


def find_axis(columns: Iterable[str]) -> tuple[Axis, str] | None:
    """The kind and the name of the column that is the x axis."""
    # W&B adds its own counter, `_step`, to whatever the user logs.
    ordered = sorted(columns, key=lambda name: name == "_step")
    for axis, spellings in _AXES.items():
        if column := names.find(ordered, spellings):
            return axis, column
    return None


class _Rows:
    """One run's rows, by column. Only the wanted columns are stored."""

    def __init__(self) -> None:
        self.columns: dict[str, tuple[list[int], list[Any]]] = {}
        self.numeric: dict[str, None] = {}
        self.unexplained: dict[str, list[int]] = {}
        """By column, the lines on which it is empty although no other loss is there."""


def read(
    rows: Iterable[Row], metric: str | None, *, label: str, format: str, split_runs: bool = True
) -> list[Log]:
    """One log for each run that the rows name."""
    kept: dict[str, bool] = {}
    run_columns: list[str] = []
    runs: dict[str, _Rows] = {}
    axis_names = {spelling for spellings in _AXES.values() for spelling in spellings}
    for line, row in rows:
        if not row.keys() <= kept.keys():
            for column in [column for column in row if column not in kept]:
                kept[column] = names.is_wanted(column, metric) or names.plain(column) in axis_names
                if split_runs and names.plain(column) in _RUN_NAMES:
                    run_columns.append(column)
        key = "-".join([str(row[column]).strip() for column in run_columns if column in row])
        run = runs.get(key) or runs.setdefault(key, _Rows())
        empty = []
        for column, cell in row.items():
            if not kept[column]:
                if column not in run.numeric and cell != "" and cells.is_number(cell):
                    run.numeric[column] = None
            elif cells.is_empty(cell):
                empty.append(column)
            else:
                lines, values = run.columns.get(column) or run.columns.setdefault(column, ([], []))
                lines.append(line)
                values.append(cell)
        if empty and not any("loss" in name.lower() and not cells.is_empty(row[name]) for name in row):
            for column in empty:
                run.unexplained.setdefault(column, []).append(line)
    if not runs:
        raise InputError(f"{label} has no rows of data.")
    logs = [_log(run, key, metric, label, format) for key, run in runs.items() if key or len(runs) == 1]
    if "" in runs and len(runs) > 1 and (unnamed := _first_metric_line(runs[""])):
        raise InputError(
            f"{label}, line {unnamed}: the row does not name its run. Fill in {run_columns[0]!r}."
        )
    for log in logs:
        log.metrics = [name for name in log.metrics if name not in run_columns]
    return logs


def _first_metric_line(run: _Rows) -> int | None:
    return min((lines[0] for name, (lines, _) in run.columns.items() if not find_axis([name])), default=None)


def _log(run: _Rows, name: str, metric: str | None, label: str, format: str) -> Log:
    wanted = [
        column
        for column, (_, values) in run.columns.items()
        if names.is_wanted(column, metric) and any(map(cells.is_number, values))
    ]
    chosen = names.choose_metric([*wanted, *run.numeric], metric, f"{label} ({name!r})" if name else label)
    # A step that the user logs on some rows only must not displace a counter that is on all.
    needed = set(run.columns[chosen][0]) if chosen in run.columns else set()
    complete = [
        column
        for column, (lines, _) in run.columns.items()
        if "_step" in run.columns and needed <= set(lines)
    ]
    found = find_axis(complete or [column for column in run.columns if column != chosen])
    if found is None:
        raise InputError(f"{label} has no values under `step`, `iteration`, `tokens` or `samples`.")
    axis, axis_column = found
    step_lines, step_cells = run.columns[axis_column]
    decimal_comma = any(cells.has_decimal_comma(values) for _, values in run.columns.values())
    numbers = functools.partial(cells.numbers, label=label, decimal_comma=decimal_comma)
    steps = numbers(step_cells, step_lines, axis_column, counts=axis != "epoch")
    stepped = np.array(step_lines)
    log = Log(format=format, name=name, axis=axis, series={}, metrics=list(run.numeric))
    for column in wanted:
        if column == axis_column:
            continue
        if column != chosen and kind_of(column) != "other":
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
        log.series[column] = Series(steps[place[has_step]], parsed[has_step])
    if chosen in log.series:
        _judge_empty(log, chosen, steps[np.isin(stepped, run.unexplained.get(chosen, []))])
    return log


def _judge_empty(log: Log, metric: str, empty_steps: Floats) -> None:
    """pandas and JSON write NaN as nothing. That matters where the loss is otherwise on every row."""
    known = log.series[metric]
    empty_steps = np.setdiff1d(empty_steps[empty_steps > known.steps.min()], known.steps)
    trailing = empty_steps > known.steps.max()
    is_sparse = 2 * np.count_nonzero(~trailing) >= known.steps.size - 1 and not trailing.all()
    if kind_of(metric) != "training_loss" or is_sparse:
        return
    if not trailing.all():
        log.warnings.append(f"{metric} is empty at {name_steps(empty_steps[~trailing])}, left out.")
    if trailing.any():
        ending = empty_steps[trailing]
        log.series[metric] = Series(
            np.append(known.steps, ending), np.append(known.values, np.full(ending.size, np.nan))
        )
        log.warnings.append(
            f"{metric} is empty from step {ending[0]:.15g} to the end, which is how many tools write NaN. "
            "If those steps never ran, delete their rows."
        )
