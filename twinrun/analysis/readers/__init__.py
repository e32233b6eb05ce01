"""Reads runs from the logs that people already have. The format is chosen by content."""

import os
from pathlib import Path

from twinrun.analysis.readers import run_folder, table
from twinrun.analysis.readers.curve import build_run
from twinrun.analysis.readers.files import LogFile
from twinrun.analysis.run import Run
from twinrun.errors import InputError
from twinrun.store import RunFolder


def read(path: str | os.PathLike[str], metric: str | None = None) -> list[Run]:
    """Read every run in a file or folder. The default metric is the training loss."""
    place = Path(path)
    if RunFolder(place).exists():
        logs = [run_folder.read(RunFolder(place))]
    elif place.is_file() and (layout := table.find_layout(LogFile(place).start())):
        logs = table.read(LogFile(place), layout, metric)
    else:
        raise InputError(f"{place} is neither a run folder nor a table with `step` and `loss` columns.")
    return [
        build_run(
            log,
            metric,
            name=log.name or place.name,
            source=log.source or str(place.resolve()) + (f"#{log.name}" if log.name else ""),
        )
        for log in logs
    ]
