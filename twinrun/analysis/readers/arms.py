"""Read the runs of arms, and refuse logs that cannot be one arm's replicates."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from twinrun.analysis.curves.run import Run
from twinrun.analysis.readers.locations import reading
from twinrun.analysis.readers.log import Log
from twinrun.analysis.readers.runs import attempts, segments
from twinrun.analysis.readers.runs.curve import build_run
from twinrun.errors import InputError
from twinrun.wording import printable


def read_arms(
    arms: Sequence[Sequence[str]], metrics: Sequence[str | None], *, pattern: str | None, stitch: bool
) -> list[list[list[Run]]]:
    """Read the runs of each arm for each metric, under distinct names. None is the training loss."""
    with reading([(arm, metric) for arm in arms for metric in metrics], pattern) as groups:
        return [[_replicates(next(groups), metric, stitch) for metric in metrics] for _ in arms]


def read_arm(logs: Sequence[str], metric: str | None, *, pattern: str | None, stitch: bool) -> list[Run]:
    return read_arms([logs], [metric], pattern=pattern, stitch=stitch)[0][0]


def _replicates(logs: list[Log], metric: str | None, stitch: bool) -> list[Run]:
    attempts.refuse_shared_files(logs)
    runs = _with_distinct_names([build_run(log, metric) for log in logs])
    if not runs:
        raise InputError("Give at least one run.")
    segments.refuse_copies(runs)
    if stitch:
        return segments.stitch(runs)
    segments.refuse_segments(runs)
    return runs


def _with_distinct_names(runs: list[Run]) -> list[Run]:
    for location, count in Counter(run.location for run in runs).items():
        if count > 1:
            raise InputError(f"The same run is given twice: {printable(str(location))}. Give each run once.")
    names = Counter(run.name for run in runs)
    return [
        dataclasses.replace(run, name=printable(str(run.location))) if names[run.name] > 1 else run
        for run in runs
    ]
