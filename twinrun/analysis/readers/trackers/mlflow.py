"""MLflow's SQLite store, and its file store: one file a metric, with lines of `time value step`."""

import contextlib
import itertools
import re
import sqlite3
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from twinrun.analysis.curves.run import Floats, kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.files import CUT_OFF, LogFile
from twinrun.analysis.readers.log import RUN_LIMIT, UNNAMED, Log, Series
from twinrun.analysis.readers.log_format import LogFormat
from twinrun.errors import InputError

NAME = "MLflow metrics"
_DATABASE, _SQLITE = "mlflow.db", b"SQLite format 3\0"
_FOLDER = "metrics"
# The time is in milliseconds. Newer versions add a data set's name and digest.
_LINE = re.compile(r"[ \t]*+(\d{12,14})[ \t]++(\S++)[ \t]++(-?\d{1,15})(?: \S++ \S++)?[ \t]*+")


def _recognises(start: str) -> bool:
    return bool(_LINE.fullmatch(start.lstrip().partition("\n")[0]))


def _find(folder: Path) -> list[Path]:
    """Find the metric files of the run whose folder, or whose `metrics` folder, this is."""
    metrics = folder if folder.resolve().name == _FOLDER else folder / _FOLDER
    paths = sorted(path for path in metrics.rglob("*") if path.is_file())
    return [path for path in paths if _recognises(LogFile(path).head(1000).decode(errors="replace"))]


def _read(files: Sequence[LogFile], metric: str | None) -> Log:
    log = Log(format=NAME, series={})
    for file in files:
        name = _name(file.path)
        if name is None:
            name = metric or "loss"
            log.warnings += [] if metric else [UNNAMED]
        log.metrics.append(name)
        if names.is_wanted(name, metric):
            log.series[name] = _series(file, name, log.warnings)
    return log


def _name(path: Path) -> str | None:
    """Return the metric that a file's path names. A copy outside its run's folder may name none."""
    parts = path.resolve().parts
    if _FOLDER in parts[-4:-1]:
        return "/".join(parts[len(parts) - parts[::-1].index(_FOLDER, 1) :])
    return path.stem if kind_of(path.stem) != "other" or names.is_other_metric(path.stem) else None


def _series(file: LogFile, name: str, warnings: list[str]) -> Series:
    *lines, last = file.document().split("\n")
    rows: list[tuple[float, float, float]] = []
    for number, line in enumerate([*lines, last], 1):
        found = _LINE.fullmatch(line)
        # The step is the last number, so one that was cut short goes back.
        if number > len(lines) and line.strip() and (not found or (rows and float(found[3]) < rows[-1][2])):
            warnings.append(CUT_OFF)
        elif line.strip():
            try:
                time, value, step = map(float, found.groups() if found else ())
            except ValueError:
                raise InputError(
                    f"{file.path}, line {number} is not MLflow's `time value step`. Repair or delete it."
                ) from None
            rows.append((time, value, step))
    return _in_order(np.array(rows).reshape(-1, 3), name, warnings)


def _in_order(rows: Floats, name: str, warnings: list[str]) -> Series:
    """Make a series of rows of time, value and step."""
    times, values, steps = rows[np.argsort(rows[:, 0], kind="stable")].T
    if steps.size > 1 and not steps.any():
        warnings.append(f"{name} was logged without a step, so its values are numbered from 1.")
        steps = np.arange(1.0, steps.size + 1)
    return Series(steps, values, times)


def _read_database(file: LogFile, metric: str | None, wanted: str | None) -> list[Log] | None:
    """Return a log for each run that has the metric, or for the run whose name or id is `wanted`."""
    if file.head(len(_SQLITE)) != _SQLITE:
        return None
    try:
        with contextlib.closing(
            sqlite3.connect(f"{file.path.resolve().as_uri()}?mode=ro", uri=True)
        ) as store:
            runs = dict(
                store.execute(
                    "SELECT run_uuid, name FROM runs WHERE lifecycle_stage = 'active' ORDER BY start_time"
                )
            )
            uses = Counter(runs.values())
            shown = {run: str(name) if name and uses[name] == 1 else run for run, name in runs.items()}
            if chosen := [run for run in runs if wanted in (run, shown[run])]:
                return [_read_run(store, chosen[0], str(wanted), metric)]
            if wanted and uses[wanted]:
                ids = ", ".join(run for run, name in runs.items() if name == wanted)
                raise InputError(
                    f"{file.path} has several runs named {wanted!r}. Give one's id after the #: {ids}."
                )
            if len(runs) > RUN_LIMIT:
                raise InputError(
                    f"{file.path} has more than the limit of {RUN_LIMIT} runs. Name one after a #."
                )
            logs = [_read_run(store, run, shown[run], metric) for run in runs]
    except (sqlite3.Error, TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"{file.path} is an SQLite file, and cannot be read as MLflow's store: {error}."
        ) from None
    logs = [log for log in logs if log.candidates(metric)] or [log for log in logs if log.metrics]
    if not logs:
        raise InputError(f"{file.path} holds no run with metrics.")
    for log in logs:
        log.runs_in_file = len(logs)
    return logs


def _read_run(store: sqlite3.Connection, run: str, name: str, metric: str | None) -> Log:
    log = Log(format=NAME, name=name, series={})
    log.settings = {
        str(key): str(text)
        for key, text in store.execute("SELECT key, value FROM params WHERE run_uuid = ?", (run,))
    }
    log.metrics = [
        str(key) for (key,) in store.execute("SELECT DISTINCT key FROM metrics WHERE run_uuid = ?", (run,))
    ]
    for key in (key for key in log.metrics if names.is_wanted(key, metric)):
        query = (
            "SELECT timestamp, value, step, is_nan FROM metrics WHERE run_uuid = ? AND key = ? ORDER BY step"
        )
        rows = np.fromiter(
            itertools.chain.from_iterable(store.execute(query, (run, key))), np.float64
        ).reshape(-1, 4)
        # SQL has neither NaN nor infinity, so MLflow stores a flag and the largest float.
        rows[np.abs(rows[:, 1]) >= sys.float_info.max, 1] *= np.inf
        rows[rows[:, 3] != 0, 1] = np.nan
        log.series[key] = _in_order(rows[:, :3], key, log.warnings)
    return log


def _read_file(file: LogFile, start: str, metric: str | None, _: str | None) -> list[Log] | None:
    return [_read([file], metric)] if _recognises(start) else None


def _read_folder(folder: Path, name: str, metric: str | None) -> list[Log] | None:
    if not (paths := _find(folder)):
        if (folder / _DATABASE).is_file():
            raise InputError(f"{folder} holds MLflow's store. Give it as '{folder / _DATABASE}#RUN'.")
        return None
    log = _read([LogFile(path) for path in paths], metric)
    log.name, log.location = name, str(folder.resolve()).removesuffix("/metrics")
    return [log]


FORMAT = LogFormat(
    "MLflow's mlflow.db and metric files", binary=_read_database, document=_read_file, folder=_read_folder
)
