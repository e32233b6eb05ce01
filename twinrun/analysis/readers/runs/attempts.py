"""Tells the runs that share a file from the attempts of one restarted run."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.readers import names
from twinrun.analysis.readers.log import RUN_LIMIT, Log, Series
from twinrun.analysis.readers.runs.curve import last_records, usual_gap
from twinrun.errors import InputError
from twinrun.wording import printable

# An attempt that ends before this share of the next one, and did not finish, was a false start.
_FALSE_START_BELOW = 0.9
_FINISHED_FROM = 0.98


def separate(log: Log, metric: str | None, label: str) -> list[Log]:
    """One log for each run that starts from the beginning, each with what was stated of it."""
    progress = _progress(log, metric)
    if progress is None:
        return [_with_statements(log, math.inf, math.inf)]
    went_back = np.flatnonzero(progress.steps[1:] < progress.steps[:-1]) + 1
    if went_back.size == 0 or _is_only_unsorted(log, progress):
        return [_with_statements(log, progress.place(-1), math.inf)]
    starts = _starts(log, progress, went_back, label)
    logs = []
    for start, end in itertools.pairwise([*starts, progress.steps.size]):
        own = dataclasses.replace(
            log,
            series={name: _part(each, progress, start, end) for name, each in log.series.items()},
            companions={name: _part(each, progress, start, end) for name, each in log.companions.items()},
            warnings=list(log.warnings),
            runs_in_file=len(starts),
        )
        if _ends_in_a_shorter_replay(progress.steps[start:end]):
            own.last_step = float(progress.steps[end - 1])
        following = progress.place(end) if end < progress.steps.size else math.inf
        logs.append(_with_statements(own, progress.place(end - 1), following))
    return logs


def refuse_shared_files(logs: Sequence[Log]) -> None:
    """Runs that follow each other in a file may be two arms, or an old run and a new one."""
    for log in logs:
        if log.runs_in_file > 1:
            file = printable(log.location.rpartition("#")[0])
            raise InputError(
                f"{file} holds {log.runs_in_file} runs: the step starts again, with other values. "
                "They need not be replicates, so name each one that you mean, "
                f"as in '{file}#{log.runs_in_file}' for the last."
            )


def _progress(log: Log, metric: str | None) -> Series | None:
    """The series that shows how far each attempt came. An attempt can die before its first validation."""
    for asked in (None, metric or log.default_metric):
        for name in names.candidates(list(log.series), asked):
            if log.series[name].steps.size and np.isfinite(log.series[name].steps).all():
                return log.series[name]
    return None


def _is_only_unsorted(log: Log, progress: Series) -> bool:
    """A table's rows can be in any order."""
    newest_first = (progress.steps[1:] <= progress.steps[:-1]).all()
    return log.any_order and bool(newest_first or np.unique(progress.steps).size == progress.steps.size)


def _starts(log: Log, progress: Series, went_back: NDArray[np.intp], label: str) -> list[int]:
    """The index of each run's first record."""
    steps = progress.steps
    beginning = max(min(usual_gap(steps), steps[0]), 1)
    anew = went_back[steps[went_back] <= beginning].tolist()
    if len(anew) >= RUN_LIMIT:
        raise InputError(f"{label} starts from its first step more than the limit of {RUN_LIMIT} times.")
    starts = [0]
    for before, at, end in zip([0, *anew], anew, [*anew[1:], steps.size], strict=False):
        earlier, later = progress.part(before, at), progress.part(at, end)
        stated = _with_statements(log, progress.place(at - 1), progress.place(at))
        reached = earlier.steps.max()
        finished = stated.ended_on_purpose or reached >= _FINISHED_FROM * (stated.planned_steps or math.inf)
        false_start = not finished and (
            reached < _FALSE_START_BELOW * later.steps.max()
            or (not np.isfinite(earlier.values[-1]) and reached < later.steps.max())
        )
        # Segments that were joined in the wrong order: the second leads up to the first.
        leads_up = beginning < earlier.steps[0] <= later.steps.max() + usual_gap(steps) < reached
        if not false_start and not leads_up and not _agree(earlier, later):
            starts.append(at)
    return starts


def _ends_in_a_shorter_replay(steps: Floats) -> bool:
    """Whether the last attempt has yet to reach steps that an earlier one logged, and so voids them."""
    if steps[-1] == steps.max():
        return False
    at = np.flatnonzero(steps[1:] < steps[:-1])[-1] + 1
    earlier, near = steps[:at], 2 * usual_gap(steps)
    if steps[at] < earlier.min() - near:
        return bool(steps[-1] + near < earlier.min())
    # Excerpts that were pasted out of order fill a hole, and replay nothing.
    return bool(np.abs(earlier - steps[at]).min() <= near)


def _agree(earlier: Series, later: Series) -> bool:
    """Whether one is a replay or a copy of the other, as another rank prints it."""
    first, second = last_records(earlier.steps), last_records(later.steps)
    _, here, there = np.intersect1d(earlier.steps[first], later.steps[second], return_indices=True)
    return here.size > 0 and np.array_equal(
        earlier.values[first][here], later.values[second][there], equal_nan=True
    )


def _part(series: Series, progress: Series, start: int, end: int) -> Series:
    return series.part(_cut(series, progress, start), _cut(series, progress, end))


def _cut(series: Series, progress: Series, at: int) -> int:
    """Where, in another series, the run begins whose first record is `at` on the progress."""
    if at in (0, progress.steps.size):
        return series.steps.size if at else 0
    if series.places is None:
        return at
    # Between two runs stand the closing evaluation of one and the opening evaluation of the other.
    low = int(series.places.searchsorted(progress.place(at - 1), "right"))
    high = int(series.places.searchsorted(progress.place(at)))
    opening = np.flatnonzero(series.steps[low:high] <= progress.steps[at])
    return low + int(opening[0]) if opening.size else high


def _with_statements(log: Log, last_place: float, next_place: float) -> Log:
    """Apply the planned steps and settings in force at the last record, and the end stated after it."""
    if not log.statements:
        return log
    before = [each for each in log.statements if each.place <= last_place]
    totals = [each.planned_steps for each in before if each.planned_steps]
    settings = {name: text for each in before for name, text in each.settings.items()}
    return dataclasses.replace(
        log,
        planned_steps=float(totals[-1]) if totals else log.planned_steps,
        ended_on_purpose=any(
            each.ended and (last_place < each.place < next_place or last_place == math.inf)
            for each in log.statements
        ),
        settings=log.settings if next_place == math.inf else log.settings | settings,
    )
