"""Tells the runs that share a file from the attempts of one restarted run."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.readers.log import RUN_LIMIT, Log, Series
from twinrun.analysis.readers.runs.curve import last_records, usual_gap
from twinrun.errors import InputError
from twinrun.wording import printable

# An attempt that ends before this share of the next one, and did not finish, was a false start.
_FALSE_START_BELOW = 0.9
_SUBSTANTIAL_SHARE = 0.2
_FINISHED_FROM = 0.98
# Attempts of one job log the same steps, except for a few that the loss scaler skips.
_SAME_STEPS_FROM = 0.75


def separate(log: Log, metric: str | None, label: str) -> list[Log]:
    """Split a log into its runs, each with the plan, the end and the settings stated for it."""
    progress = _progress(log, metric)
    if progress is None:
        return [_with_statements(log, math.inf, math.inf)]
    went_back = np.flatnonzero(progress.steps[1:] < progress.steps[:-1]) + 1
    cuts = np.union1d(went_back, _where_the_plan_changes(log, progress)).astype(np.intp)
    if cuts.size == 0 or _is_only_unsorted(log, progress):
        return [_with_statements(log, progress.place(-1), math.inf)]
    starts = _starts(log, progress, cuts, label)
    logs = []
    for start, end in itertools.pairwise([*starts, progress.steps.size]):
        attempt = dataclasses.replace(
            log,
            series={name: _part(series, progress, start, end) for name, series in log.series.items()},
            companions={name: _part(series, progress, start, end) for name, series in log.companions.items()},
            warnings=list(log.warnings),
        )
        if _replay_stops_short(progress.steps[start:end]):
            attempt.last_step = float(progress.steps[end - 1])
        following = progress.place(end) if end < progress.steps.size else math.inf
        logs.append(_with_statements(attempt, progress.place(end - 1), following))
    return logs


def refuse_shared_files(logs: Sequence[Log]) -> None:
    """Refuse to take the runs of one file for replicates. They may be two arms, or old and new."""
    for log in logs:
        if log.runs_in_file > 1:
            sharing = [
                other
                for other in logs
                if other.location.rpartition("#")[0] == log.location.rpartition("#")[0]
            ]
            file, _, last = printable(sharing[-1].location).rpartition("#")
            raise InputError(
                f"{file} holds {log.runs_in_file} runs. They need not be replicates, so name each one that "
                f"you mean, as in '{file}#{last}' for the last. `twinrun read` lists them."
            )


def _progress(log: Log, metric: str | None) -> Series | None:
    """Find the series that shows how far each attempt came. One can die before its first validation."""
    for name in (*log.training_loss_names(), *log.candidates(metric)):
        if name in log.series and log.series[name].steps.size and np.isfinite(log.series[name].steps).all():
            return log.series[name]
    return None


def _where_the_plan_changes(log: Log, progress: Series) -> NDArray[np.intp]:
    """Index the first record under each new plan. A job's first step can lie beyond a shorter job's last."""
    plans = [stated for stated in log.statements if stated.planned_steps]
    places = [
        later.place
        for earlier, later in itertools.pairwise(plans)
        if later.planned_steps != earlier.planned_steps
    ]
    if not places:
        return np.empty(0, np.intp)
    found = (np.arange(progress.steps.size) if progress.places is None else progress.places).searchsorted(
        places
    )
    return found[(found > 0) & (found < progress.steps.size)]


def _is_only_unsorted(log: Log, progress: Series) -> bool:
    """Tell whether the steps go back only because a table's rows are in another order."""
    newest_first = (progress.steps[1:] <= progress.steps[:-1]).all()
    return log.any_order and bool(newest_first or np.unique(progress.steps).size == progress.steps.size)


def _starts(log: Log, progress: Series, cuts: NDArray[np.intp], label: str) -> list[int]:
    """Index each run's first record. `cuts` are the records at which an attempt may begin."""
    steps = progress.steps
    gap = usual_gap(steps)
    beginning = max(min(gap, steps[0]), 1)
    if cuts.size >= RUN_LIMIT:  # Ranks that print out of turn go back at most steps.
        cuts = cuts[steps[cuts] <= beginning]
    anew = []
    for before, at, end in zip(
        [0, *cuts.tolist()], cuts.tolist(), [*cuts[1:].tolist(), steps.size], strict=False
    ):
        # A job that logs less often has a later first step.
        own_gap = usual_gap(steps[at:end])
        is_first_due = steps[at] <= own_gap and (
            steps[at] <= steps[before] or own_gap != usual_gap(steps[before:at])
        )
        is_another_job = False
        if steps[at] < steps[at - 1] and log.statements:
            stated = _with_statements(log, progress.place(at - 1), progress.place(at))
            # Two jobs can also start from one checkpoint.
            from_the_top = steps[at] <= steps[0] and steps[at - 1] >= (stated.planned_steps or math.inf)
            is_another_job = stated.ended_on_purpose or from_the_top
        if steps[at] <= beginning or is_first_due or is_another_job:
            anew.append(at)
        if len(anew) >= RUN_LIMIT:
            raise InputError(f"{label} starts from its first step more than the limit of {RUN_LIMIT} times.")
    starts = [0]
    for before, at, end in zip([0, *anew], anew, [*anew[1:], steps.size], strict=False):
        earlier, later = progress.part(before, at), progress.part(at, end)
        # Segments that were joined in the wrong order: the second leads up to the first.
        leads_up = (
            max(beginning, usual_gap(earlier.steps))
            < earlier.steps[0]
            <= later.steps.max() + gap
            < earlier.steps.max()
        )
        if not (_is_false_start(log, earlier, later) or leads_up or _agree(earlier, later)):
            starts.append(at)
    return starts


def _is_false_start(log: Log, earlier: Series, later: Series) -> bool:
    """Tell whether an attempt died early and the same job was started again."""
    stated = _with_statements(log, earlier.place(-1), later.place(0))
    reached, planned = earlier.steps.max(), stated.planned_steps or math.inf
    is_broken = not np.isfinite(earlier.values[-1])
    # A run that has printed its last due line is finished.
    if stated.ended_on_purpose or reached >= min(
        _FINISHED_FROM * planned, planned - usual_gap(earlier.steps)
    ):
        return False
    same_plan = planned == (_with_statements(log, later.place(0), math.inf).planned_steps or math.inf)
    same_steps = (
        np.isin(earlier.steps[: earlier.steps.size - is_broken], later.steps).mean()
        if earlier.steps.size > is_broken
        else 1
    )
    if not same_plan or same_steps < _SAME_STEPS_FROM:
        return False
    # Where no plan says that it died, a long attempt with another first loss was another job.
    if planned == math.inf and not is_broken and reached > _SUBSTANTIAL_SHARE * later.steps.max():
        return bool(reached < _FALSE_START_BELOW * later.steps.max() and _agree(earlier.part(0, 1), later))
    return bool(reached < (1 if is_broken else _FALSE_START_BELOW) * later.steps.max())


def _replay_stops_short(steps: Floats) -> bool:
    """Tell whether the last attempt has yet to reach steps that an earlier one logged, and so voids them."""
    if steps[-1] == steps.max():
        return False
    at = np.flatnonzero(steps[1:] < steps[:-1])[-1] + 1
    earlier, near = steps[:at], 2 * usual_gap(steps)
    if steps[at] < earlier.min() - near:
        return bool(steps[-1] + near < earlier.min())
    # Excerpts that were pasted out of order fill a hole, and replay nothing.
    return bool(np.abs(earlier - steps[at]).min() <= near)


def _agree(earlier: Series, later: Series) -> bool:
    """Tell whether one is a replay or a copy of the other, as another rank prints it."""
    first, second = last_records(earlier.steps), last_records(later.steps)
    _, here, there = np.intersect1d(earlier.steps[first], later.steps[second], return_indices=True)
    return here.size > 0 and np.array_equal(
        earlier.values[first][here], later.values[second][there], equal_nan=True
    )


def _part(series: Series, progress: Series, start: int, end: int) -> Series:
    return series.part(_cut(series, progress, start), _cut(series, progress, end))


def _cut(series: Series, progress: Series, at: int) -> int:
    """Find where a run begins in another series, given its first record `at` on the progress."""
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
    before = [stated for stated in log.statements if stated.place <= last_place]
    totals = [stated.planned_steps for stated in before if stated.planned_steps is not None]
    settings = {name: text for stated in before for name, text in stated.settings.items()}
    return dataclasses.replace(
        log,
        planned_steps=(float(totals[-1]) or None) if totals else log.planned_steps,
        ended_on_purpose=any(
            stated.ended and (last_place < stated.place < next_place or last_place == math.inf)
            for stated in log.statements
        ),
        settings=log.settings if next_place == math.inf else log.settings | settings,
    )
