"""The flags and the reading that every command shares which takes runs."""

import argparse
import dataclasses
from collections import Counter
from collections.abc import Sequence

from twinrun.analysis.curves.run import Run
from twinrun.analysis.readers import attempts, segments
from twinrun.analysis.readers.curve import build_run
from twinrun.analysis.readers.formats import read_logs
from twinrun.errors import InputError
from twinrun.wording import printable


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--metric", metavar="NAME", help="the metric to read (default: the training loss)")
    parser.add_argument(
        "--pattern", metavar="REGEX", help="the lines to read, with the named groups `step` and `loss`"
    )
    parser.add_argument("--stitch", action="store_true", help="join the files of one requeued run")


def read_arm(sources: Sequence[str], arguments: argparse.Namespace) -> list[Run]:
    """Read one arm's or one set's runs, with distinct names."""
    logs = read_logs(sources, arguments.metric, arguments.pattern)
    attempts.refuse_shared_files(logs)
    runs = _named_apart([build_run(log, arguments.metric) for log in logs])
    if not runs:
        raise InputError("Give at least one run.")
    segments.refuse_copies(runs)
    if arguments.stitch:
        return segments.stitch(runs)
    segments.refuse_segments(runs)
    return runs


def _named_apart(runs: list[Run]) -> list[Run]:
    for source, count in Counter(run.source for run in runs).items():
        if count > 1:
            raise InputError(f"The same run is given twice: {printable(str(source))}. Give each run once.")
    names = Counter(run.name for run in runs)
    return [
        dataclasses.replace(run, name=printable(str(run.source))) if names[run.name] > 1 else run
        for run in runs
    ]
