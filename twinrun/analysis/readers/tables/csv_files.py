"""Tables as text: plain CSV, the exports of Lightning, TensorBoard and W&B, and bare `step loss` pairs."""

import functools
import itertools
import re
from collections.abc import Iterator

import numpy as np

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.readers import names, parts
from twinrun.analysis.readers.files import LogFile
from twinrun.analysis.readers.log import UNNAMED, Log
from twinrun.analysis.readers.log_format import LogFormat
from twinrun.analysis.readers.tables import records, run_columns, text_tables
from twinrun.analysis.readers.tables.table import RunTable, as_log, is_kept
from twinrun.analysis.readers.tables.text_tables import TextTable
from twinrun.errors import InputError

_TENSORBOARD_HEADER = {"wall time", "step", "value"}
_TENSORBOARD_FILE = re.compile(r"(?:^|[-_])tag-(.+?)(?: \(\d+\))?\.csv", re.IGNORECASE)
_TENSORBOARD_KEEPS = 1000
_WANDB_KEEPS = 500
_MOST_TABLES = 50


def _read(file: LogFile, start: str, metric: str | None, column: str | None) -> list[Log] | None:
    """Read the tables in a text. `column` is one that the user has named as a run."""
    if not (first := text_tables.find(file, start)):
        return None

    def readers() -> Iterator[parts.Reader]:
        table: TextTable | None = first
        for _ in range(_MOST_TABLES):
            if table is None:
                return
            yield functools.partial(_read_table, table, column)
            table = table.following()
        raise InputError(f"{file.path} has more than the limit of {_MOST_TABLES} tables. Split the file.")

    return parts.curves(readers(), metric, str(file.path))


def _read_table(table: TextTable, column: str | None, metric: str | None) -> list[Log]:
    label, header, warnings = str(table.file.path), table.header, []
    spelled = {names.plain(name) for name in header or []}
    # With a column of metric names, the values are of several metrics.
    from_tensorboard = spelled >= _TENSORBOARD_HEADER and not spelled & {"tag", "metric", "key"}
    if header is None or from_tensorboard:
        tag = _TENSORBOARD_FILE.search(table.file.path.name) if from_tensorboard else None
        unnamed = tag[1] if tag else metric or "loss"
        if tag is None and metric is None:
            warnings.append(UNNAMED)
        header = [unnamed if names.plain(name) == "value" else name for name in header or ["step", "value"]]
    lowered = [name.lower() for name in header]
    for name, following in itertools.pairwise(sorted(lowered)):
        if name == following and names.is_wanted(name, metric):
            raise InputError(f"{label} has two columns named {name!r}. Rename or delete one.")

    if (
        any(name.endswith("__MIN") for name in header)
        or sum(" - " in name for name in header) == len(header) - 1
    ):
        logs = _read_wandb_export(table, header, metric)
    else:
        logs, could_be_runs = [], run_columns.could_be_runs(header, metric)
        if column in header or could_be_runs:
            logs = run_columns.read(header, table.batches(header), metric, label, column)
        try:
            logs = logs or records.read(table.batches(lowered), metric, label=label, format="table")
        except InputError as error:
            if not could_be_runs:
                raise
            raise type(error)(f"{error} If a column is a run, give it as '{label}#COLUMN'.") from None
    for log in logs:
        log.warnings += warnings + table.warnings
        if from_tensorboard and any(
            series.steps.size == _TENSORBOARD_KEEPS for series in log.series.values()
        ):
            log.warnings.append(
                "TensorBoard exports a sample of 1,000 points. The event files have them all."
            )
    return logs


def _read_wandb_export(text: TextTable, header: list[str], metric: str | None) -> list[Log]:
    """Read columns named `<run> - <metric>`. A run's cells are empty where only others have a point."""
    label = str(text.file.path)
    runs: dict[str, dict[str, str]] = {}
    for name in header:
        run, separator, column = name.rpartition(" - ")
        if separator and not column.upper().endswith(("__MIN", "__MAX")) and column != "_step":
            runs.setdefault(run, {})[column.lower()] = name
    if not runs:
        raise InputError(f"{label} has only __MIN and __MAX columns. Export the metric itself.")
    axis = {name: name for name in header if " - " not in name}
    kept = {
        name
        for run_columns in runs.values()
        for key, name in (run_columns | axis).items()
        if is_kept(key, metric)
    }
    table = RunTable({*kept, *(f"{name}__MIN" for name in kept)}.__contains__, text.batches(header))
    decimal_comma = any(column.has_decimal_comma for column in table.columns.values())

    def is_averaged(name: str) -> bool:
        pair = [
            table.columns[key].numbers(key, label, decimal_comma=decimal_comma)
            for key in (name, f"{name}__MIN")
            if key in table.columns
        ]
        return len(pair) == 2 and not np.array_equal(pair[0], pair[1], equal_nan=True)

    logs = []
    for run, columns in runs.items():
        log = as_log(table.renamed(columns | axis), run, metric, label, "W&B")
        advice = "Read wandb://ENTITY/PROJECT/RUN for every point of every run."
        if any(is_averaged(name) for key, name in columns.items() if key in log.series):
            log.warnings.append(f"W&B smoothed or averaged these points, over steps or runs. {advice}")
        elif any(_looks_sampled(series.steps) for series in log.series.values()):
            log.warnings.append(f"The steps are uneven, so W&B may have exported only a sample. {advice}")
        logs.append(log)
    return logs


def _looks_sampled(steps: Floats) -> bool:
    return steps.size >= _WANDB_KEEPS and np.unique(np.diff(steps)).size > 3


FORMAT = LogFormat(
    "CSV with `step` and `loss` columns (also W&B, TensorBoard and Lightning exports)", document=_read
)
