"""Rows of named values, as tables, JSON lines, Hugging Face and W&B all hold them."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from twinrun.analysis.readers import cells, names
from twinrun.analysis.readers.log import RUN_LIMIT, Axis, Log, Series, name_steps
from twinrun.analysis.run import Floats, kind_of
from twinrun.errors import InputError

Row = tuple[int, Sequence[str], Sequence[Any]]
"""A line number, for messages, with that line's names and cells. An empty cell is None or ''."""

_CELLS_A_BATCH = 10_000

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


def as_row(line: int, record: Mapping[str, Any]) -> Row:
    return line, tuple(record), tuple(record.values())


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
    return names.is_wanted(name, metric) or find_axis([name]) is not None


def read(
    rows: Iterable[Row], metric: str | None, *, label: str, format: str, split_runs: bool = True
) -> list[Log]:
    """One log for each run that the rows name."""
    run_columns: dict[str, None] = {}
    runs: dict[str, _Rows] = {}
    for columns, alike in itertools.groupby(rows, key=lambda row: row[1]):
        naming = [at for at, name in enumerate(columns) if split_runs and names.plain(name) in _RUN_NAMES]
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
    logs = [_log(run, key, metric, label, format) for key, run in runs.items() if key or len(runs) == 1]
    if "" in runs and len(runs) > 1 and (unnamed := _first_metric_line(runs[""])):
        raise InputError(
            f"{label}, line {unnamed}: the row does not name its run. Fill in {next(iter(run_columns))!r}."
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
        log.series[column] = Series(
            steps[place[has_step]], parsed[has_step], stepped[place[has_step]].astype(np.float64)
        )
    if chosen in log.series:
        if _ends_in_a_total(log.series[chosen]):
            raise InputError(f"{label}, line {step_lines[-1]} is the total of the rows above. Delete it.")
        _judge_empty(log, chosen, steps[np.isin(stepped, run.unexplained.get(chosen, []))])
    return log


def _ends_in_a_total(series: Series) -> bool:
    with np.errstate(all="ignore"):
        sums = [np.isclose(each[:-1].sum(), each[-1], rtol=1e-4) for each in (series.steps, series.values)]
    return series.steps.size > 2 and all(sums)


def _judge_empty(log: Log, metric: str, empty_steps: Floats) -> None:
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
