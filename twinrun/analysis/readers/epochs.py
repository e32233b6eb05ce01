"""Makes one axis of an epoch and a step that starts again with each epoch."""

import itertools
from dataclasses import dataclass

import numpy as np

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.readers.log import RUN_LIMIT

COUNTED_ON = "The step starts again with each epoch, so the steps are counted on through the epochs."


@dataclass(frozen=True)
class Nesting:
    """Both arrays have one entry a record, and are 0 in a job whose step runs through its epochs."""

    steps_before: Floats
    """The steps of all earlier epochs."""
    epoch_length: Floats


def nesting(
    steps: Floats, epochs: Floats, totals: Floats | None = None, first_epoch: float = 1
) -> Nesting | None:
    """Work out how the step nests in the epoch, or return None if it never starts again with one.

    `totals` are the steps in each record's epoch, or 0 where the log does not state them. Epochs count
    from `first_epoch`, unless the log has an earlier one.
    """
    epochs = np.floor(epochs)
    totals = np.zeros(steps.size) if totals is None else totals
    change = np.diff(epochs)
    cuts = np.flatnonzero((change < 0) | ((change == 0) & (np.diff(totals) != 0))) + 1
    if cuts.size > RUN_LIMIT:
        return None
    jobs = [slice(start, end) for start, end in itertools.pairwise([0, *cuts.tolist(), steps.size])]
    seen = [_length_seen(steps[job], epochs[job]) for job in jobs]
    if seen == [None] and _begins_a_later_epoch(steps, epochs[0] - first_epoch, totals[0]):
        seen = [totals[0]]
    if not any(seen):
        return None
    first_epoch, length = (
        min(epochs.min(), first_epoch),
        next(length for length in seen if length is not None),
    )
    before, lengths = np.zeros(steps.size), np.zeros(steps.size)
    for job, seen_length in zip(jobs, seen, strict=True):
        # A job that ends within one epoch shows nothing, and is taken to count as its neighbour does.
        if not (length := length if seen_length is None else seen_length):
            continue
        counted, stated = steps[job], totals[job]
        is_last_index = (
            np.count_nonzero(counted == 0) > 1 and (counted == stated).any()
        )  # From `0/99` to `99/99`.
        lengths[job] = np.where((stated >= counted) & (stated > 0), stated + is_last_index, length)
        passed = np.diff(epochs[job], prepend=first_epoch)
        before[job] = np.cumsum(passed * np.append(lengths[job][0], lengths[job][:-1]))
    return Nesting(before, lengths)


def _begins_a_later_epoch(steps: Floats, earlier_epochs: float, total: float) -> bool:
    """Tell whether a log of a single epoch starts at its first step, though other epochs came before."""
    is_first_due = steps.size > 1 and steps[0] <= max(steps[1] - steps[0], 1)
    return bool(earlier_epochs > 0 and total > 0 and is_first_due)


def _length_seen(steps: Floats, epochs: Floats) -> float | None:
    """Return the steps in an epoch, 0 if the step runs on through the epochs, or None if no epoch ends."""
    rises = np.flatnonzero(np.diff(epochs) > 0)
    if rises.size == 0:
        return None
    last, following = steps[rises], steps[rises + 1]
    # Some logs keep only each epoch's last line.
    restarts = (following < last) | ((following == last) & (last == steps.max()))
    if 2 * restarts.sum() <= rises.size:
        return 0.0
    counted = np.unique(steps)
    # Counted from 0, the last step printed falls short of the next epoch's first.
    shortfall = counted[1] - counted[0] if counted[0] == 0 and counted.size > 1 else counted[0] == 0
    return float(counted[-1] + shortfall)
