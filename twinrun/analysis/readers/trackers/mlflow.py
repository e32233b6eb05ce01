"""MLflow's file store: one file a metric, with lines of `time value step`."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from twinrun.analysis.curves.run import kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.files import CUT_OFF, LogFile
from twinrun.analysis.readers.log import UNNAMED, Log, Series
from twinrun.analysis.readers.log_format import LogFormat
from twinrun.errors import InputError

NAME = "MLflow metrics"
_FOLDER = "metrics"
# The time is in milliseconds. Newer versions add a data set's name and digest.
_LINE = re.compile(r"[ \t]*+(\d{12,14})[ \t]++(\S++)[ \t]++(-?\d{1,15})(?: \S++ \S++)?[ \t]*+")


def _recognises(start: str) -> bool:
    return bool(_LINE.fullmatch(start.lstrip().partition("\n")[0]))


def _find(folder: Path) -> list[Path]:
    """The metric files of the run whose folder, or whose `metrics` folder, this is."""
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
    """A file that was copied out of its run's folder may have any name."""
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
    times, values, steps = np.array(sorted(rows, key=lambda row: row[0])).reshape(-1, 3).T
    if steps.size > 1 and not steps.any():
        warnings.append(f"{name} was logged without a step, so its values are numbered from 1.")
        steps = np.arange(1.0, steps.size + 1)
    return Series(steps, values, times)


def _read_file(file: LogFile, start: str, metric: str | None, _: str | None) -> list[Log] | None:
    return [_read([file], metric)] if _recognises(start) else None


def _read_folder(folder: Path, name: str, metric: str | None) -> list[Log] | None:
    if not (paths := _find(folder)):
        return None
    log = _read([LogFile(path) for path in paths], metric)
    log.name, log.location = name, str(folder.resolve()).removesuffix("/metrics")
    return [log]


FORMAT = LogFormat("MLflow logs", document=_read_file, folder=_read_folder)
