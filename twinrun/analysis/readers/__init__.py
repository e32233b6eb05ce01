"""Reads runs from the logs that people already have."""

import os

from twinrun.analysis.curves.run import Run
from twinrun.analysis.readers.locations import read_logs
from twinrun.analysis.readers.runs.curve import build_run


def read(path: str | os.PathLike[str], metric: str | None = None, *, pattern: str | None = None) -> list[Run]:
    """Read every run in a file, a folder or at a `wandb://` address.

    The format is told by content. The default metric is the training loss. `pattern` describes the
    lines of a text file: a regular expression with the named groups `step` and `loss`.
    """
    return [build_run(log, metric) for log in read_logs([os.fspath(path)], metric, pattern)]
