"""The step of each printed line, also where it starts again with each epoch or is not printed."""

from collections.abc import Sequence

import numpy as np

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.readers import epochs
from twinrun.analysis.readers.log import Log, Series, Statement
from twinrun.analysis.readers.printouts.printed_lines import (
    EPOCH,
    EPOCHS,
    PLACE,
    PLANNED,
    STEP,
    Lines,
    merged,
)
from twinrun.errors import InputError

_MOST_STATEMENTS = 10_000


def clock(log: Log, leading: list[Lines], kinds: Sequence[Lines]) -> Series:
    """The step of every line that tells one, by its place in the log."""
    main = max(leading, key=len)
    places, _ = merged(leading, PLACE)
    if not main.has_step:
        return _clock_without_steps(log, leading, kinds, places)
    counting = [
        lines for lines in kinds if lines.has_step and (lines.losses() or lines.step_word == main.step_word)
    ]
    _, steps = merged(leading, STEP)
    total_places, planned = merged([lines for lines in leading if PLANNED in lines.columns], PLANNED)
    epoch_places, in_epoch = merged([lines for lines in kinds if EPOCH in lines.columns], EPOCH)
    all_places, all_steps = merged(counting, STEP)
    if in_epoch.size:
        epoch_at = Series(in_epoch, in_epoch, epoch_places).latest_step
        if length := epochs.length(steps, epoch_at(places), planned.max(initial=0)):
            all_steps = epochs.count_on(all_steps, epoch_at(all_places), length)
            log.warnings.append(epochs.COUNTED_ON)
            # The line's own total is one epoch's. Only `epoch 1/3` tells the run's.
            totals = [lines[EPOCHS][-1] for lines in kinds if EPOCHS in lines.columns]
            total_places, planned = places[:1], np.array(totals[:1]) * length
    _state_planned_steps(log, total_places, planned)
    return Series(all_steps, all_steps, all_places)


def _state_planned_steps(log: Log, places: Floats, planned: Floats) -> None:
    changes = np.flatnonzero(np.diff(planned, prepend=0))[:_MOST_STATEMENTS]
    log.statements += [Statement(places[at], planned_steps=planned[at]) for at in changes.tolist()]


def _clock_without_steps(log: Log, leading: list[Lines], kinds: Sequence[Lines], places: Floats) -> Series:
    main = max(leading, key=len)
    if not main.is_dict:
        for role, among in ((EPOCH, leading), (STEP, kinds), (EPOCH, kinds)):
            told_at, counts = merged([lines for lines in among if role in lines.columns], role)
            told = Series(counts, counts, told_at)
            if counts.size and np.count_nonzero(np.diff(told.latest_step(places))) > 0.9 * (places.size - 1):
                log.axis = "epoch" if role == EPOCH else "step"
                if among is kinds:
                    log.warnings.append(
                        f"The loss's lines have no step, so each takes the {log.axis} printed before it."
                    )
                counting = max((lines for lines in among if role in lines.columns), key=len)
                if (total := EPOCHS if role == EPOCH else PLANNED) in counting.columns:
                    _state_planned_steps(log, *merged([counting], total))
                return told
    numbers = np.arange(1.0, places.size + 1)
    if EPOCH in main.columns:
        _, in_epoch = merged(leading, EPOCH)
        for at in np.flatnonzero(np.diff(in_epoch) < 0).tolist():
            finished = any(places[at] < each.place < places[at + 1] for each in log.statements)
            if in_epoch[at + 1] > in_epoch[0] and not finished:
                raise InputError(
                    f"the lines have no step, and the epoch goes back from {in_epoch[at]:g} to "
                    f"{in_epoch[at + 1]:g}, so the replayed lines cannot be placed. Give trainer_state.json, "
                    "if there is one"
                )
            numbers[at + 1 :] -= numbers[at]
    log.warnings.append(
        "No step is printed, so the lines are numbered from 1. Compare only with runs that log as often."
    )
    return Series(numbers, numbers, places)
