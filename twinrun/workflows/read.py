"""Say what twinrun understands of some logs."""

from array import array
from collections.abc import Sequence

import numpy as np

from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.readers.locations import read_logs
from twinrun.analysis.readers.log import Log
from twinrun.analysis.readers.runs import segments
from twinrun.analysis.readers.runs.curve import build_run
from twinrun.formats.log_contents import LogContents, RunContents


def describe_logs(
    logs: Sequence[str], *, metric: str | None = None, pattern: str | None = None, stitch: bool = False
) -> LogContents:
    read = read_logs(logs, metric, pattern)
    runs = [build_run(log, metric) for log in read]
    if stitch:
        runs = segments.stitch(runs)
    by_location = {log.location: log for log in read}
    return LogContents([_contents(run, by_location[str(run.location)]) for run in runs])


def _contents(run: Run, log: Log) -> RunContents:
    return RunContents(
        name=run.name,
        format=f"{log.format}, in {log.source}" if log.source else log.format,
        matched=log.matched or None,
        metric=run.metric,
        metrics=log.choices(),
        axis=log.axis,
        steps=_packed(run.steps),
        values=_packed(run.values),
        tokens=None if run.tokens is None else _packed(run.tokens),
        samples=None if run.samples is None else _packed(run.samples),
        warnings=list(run.warnings),
        kind=run.kind,
        sampling=run.sampling,
        planned_steps=run.planned_steps,
        was_restarted=bool(run.resumed_at),
        guards=list(run.guards),
        settings=len(run.settings),
    )


def _packed(numbers: Floats) -> Sequence[float]:
    """A list would take four times the memory, and a log can have millions of points."""
    packed = array("d")
    packed.frombytes(np.ascontiguousarray(numbers, float).data.cast("B"))
    return packed
