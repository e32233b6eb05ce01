"""Rows of named values, as tables, JSON lines, Hugging Face and W&B all hold them."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from twinrun.analysis.curves.run import kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.log import (
    RUN_LIMIT,
    Log,
    NoCurveError,
)
from twinrun.analysis.readers.tables.table import Batch, RunTable, as_log, find_axis, is_kept
from twinrun.errors import InputError

Row = tuple[int, Sequence[str], Sequence[Any]]
"""A line number, for messages, with that line's names and cells. An empty cell is None or ''."""

_CELLS_A_BATCH = 10_000
RUN_NAMES = ("arm", "run", "run id", "run name", "name", "replicate", "seed")
_SUMMARY = re.compile(r"(.* )?((grand|sub) ?)?totals?|sum|mean|average|avg|median|std|stdev")
_HELD_OUT = re.compile(rf"({names.HELD_OUT}|dev)( \w+)?")


def as_row(line: int, record: Mapping[str, Any]) -> Row:
    return line, tuple(record), tuple(record.values())


def batch_size(width: int) -> int:
    return _CELLS_A_BATCH // (width + 1) + 1


def batched(rows: Iterable[Row]) -> Iterator[Batch]:
    for columns, alike in itertools.groupby(rows, key=lambda row: row[1]):
        while batch := list(itertools.islice(alike, batch_size(len(columns)))):
            yield [row[0] for row in batch], columns, [row[2] for row in batch]


@functools.lru_cache(maxsize=256)
def _indexes(columns: tuple[str, ...]) -> tuple[list[int], list[int]]:
    """Find the columns that tell a row's phase, and those that name its run."""
    plain = list(map(names.plain, columns))
    return (
        [at for at, name in enumerate(plain) if name.rpartition(" ")[2] in names.PHASES],
        [at for at, name in enumerate(plain) if name in RUN_NAMES],
    )


def _with_phases_in_names(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Rename the `loss` of a row with `phase: val` to `val loss`, so that it is no training loss."""
    for lines, columns, rows in batches:
        marks, _ = _indexes(tuple(columns))
        phases = {
            said: phase
            for said in {str(row[at]) for at in marks for row in rows}
            if _HELD_OUT.fullmatch(phase := names.plain(said))
        }
        if not phases:
            yield lines, columns, rows
            continue
        found = (next(filter(None, (phases.get(str(row[at])) for at in marks)), None) for row in rows)
        named = (_under_phase(tuple(columns), phase) if phase else columns for phase in found)
        yield from batched(zip(lines, named, rows, strict=True))


@functools.lru_cache(maxsize=256)
def _under_phase(columns: tuple[str, ...], phase: str) -> tuple[str, ...]:
    def keeps_its_name(name: str) -> bool:
        return bool(find_axis([name])) or names.plain(name) in RUN_NAMES or kind_of(name) == "validation_loss"

    return tuple(name if keeps_its_name(name) else f"{phase} {name}" for name in columns)


def read(
    batches: Iterable[Batch], metric: str | None, *, label: str, format: str, split_runs: bool = True
) -> list[Log]:
    """Return one log for each run that the rows name."""
    run_columns: dict[str, None] = {}
    runs: dict[str, RunTable] = {}
    for lines, columns, rows in _with_phases_in_names(batches):
        naming = _indexes(tuple(columns))[1] if split_runs else []
        run_columns |= dict.fromkeys(columns[at] for at in naming)
        by_run: dict[str, list[int]] = {} if naming else {"": []}
        for index, row in enumerate(rows) if naming else ():
            by_run.setdefault("-".join([str(row[at]).strip() for at in naming]), []).append(index)
        for key, indexes in by_run.items():
            if key not in runs:
                runs[key] = RunTable(functools.partial(is_kept, metric=metric))
            if len(by_run) == 1:
                runs[key].add(lines, columns, rows)
            else:
                runs[key].add(
                    [lines[index] for index in indexes], columns, [rows[index] for index in indexes]
                )
        if len(runs) > RUN_LIMIT:
            raise InputError(
                f"{label} has more than the limit of {RUN_LIMIT} runs, going by "
                f"{', '.join(run_columns)}. If that does not name the run, rename the column."
            )
    if not runs:
        raise NoCurveError(f"{label} has no rows of data.")
    summaries = _without_summaries(runs, label)
    logs = [as_log(run, key, metric, label, format) for key, run in runs.items() if key or len(runs) == 1]
    if "" in runs and len(runs) > 1 and (unnamed := _first_metric_line(runs[""])):
        raise InputError(
            f"{label}, line {unnamed}: the row does not name its run. Fill in {next(iter(run_columns))!r}."
        )
    for log in logs:
        log.metrics = [name for name in log.metrics if name not in run_columns]
    logs[0].warnings += summaries
    return logs


def _without_summaries(runs: dict[str, RunTable], label: str) -> list[str]:
    """Remove the rows that a spreadsheet adds below the runs, and give a warning for each."""
    warnings = []
    for key in [key for key in runs if _SUMMARY.fullmatch(names.plain(key))]:
        lines = sorted({line for column in runs[key].columns.values() for line in column.lines[:2].tolist()})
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


def _first_metric_line(run: RunTable) -> int | None:
    return min(
        (int(column.lines[0]) for name, column in run.columns.items() if not find_axis([name])), default=None
    )
