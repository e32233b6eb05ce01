"""Numbers the lines of a log that prints no step, such as that of Hugging Face's Trainer."""

import itertools
from collections.abc import Sequence

import numpy as np

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.readers.log import RUN_LIMIT, Log
from twinrun.analysis.readers.printouts.line_layout import EPOCH
from twinrun.analysis.readers.printouts.lines import Lines, merged
from twinrun.errors import InputError

_NUMBERED = "No step is printed, so the lines are numbered from 1. Compare only with runs that log as often."
_FIRST_STEP = "The first line comes before one is due, as with `logging_first_step`, and has the number 0."
_MOST_TRIED = 200
"""How many lines to either side of the best estimate a resumed job's first line may lie."""


def without_copies(curve: Sequence[Lines], loss: str) -> Floats:
    """Return the places of the lines, with one for each that several nodes print alike."""
    places, epochs, losses = merged(curve, EPOCH, loss)
    is_same = (losses[1:] == losses[:-1]) | (np.isnan(losses[1:]) & np.isnan(losses[:-1]))
    firsts = np.flatnonzero(np.append(True, ~is_same | (epochs[1:] != epochs[:-1])))
    sizes = np.diff(firsts, append=places.size)
    copies = int(np.median(sizes))
    if copies == 1 or firsts.size < 3:
        return places
    return places[(np.arange(places.size) - np.repeat(firsts, sizes)) % copies == 0]


def number_lines(log: Log, curve: Sequence[Lines]) -> Floats:
    """Give each line the number that it has among all lines of its run, which a resumed job's log lacks.

    Lines come at even intervals, so a Trainer's fractional epoch tells how many came before the first.
    """
    places, epochs = merged(curve, EPOCH)
    cuts = np.flatnonzero(np.diff(epochs) < 0) + 1
    if cuts.size >= RUN_LIMIT or not np.isfinite(epochs).all():
        raise InputError("the lines have no step, and their epoch does not count")
    numbers, notes = np.empty(places.size), []
    is_trainers = max(curve, key=len).is_dict
    interval = (0.0, np.inf)
    for start, end in itertools.pairwise([0, *cuts.tolist(), places.size]):
        # `logging_first_step` adds a line before the first that is due. A resumed job's log lacks it.
        if is_trainers and _has_extra_first_line(epochs[start:end]):
            numbers[start], start = 0, start + 1
            notes += [_FIRST_STEP] * (_FIRST_STEP not in notes)
        stretch = epochs[start:end]
        if start and any(places[start - 1] < stated.place < places[start] for stated in log.statements):
            interval = (0.0, np.inf)  # Another job may log at another interval.
        fits = _lines_before(stretch, interval) if is_trainers else {}
        if not fits and is_trainers:
            fits = _lines_before(stretch, (0.0, np.inf))
        starts_anew = 0 in fits or (not fits and stretch[0] <= epochs[0])
        if start and not starts_anew and len(fits) != 1:
            raise InputError(
                f"the lines have no step, and the epoch goes back from {epochs[start - 1]:g} to "
                f"{stretch[0]:g}, so the replayed lines cannot be placed. "
                "Give trainer_state.json, if there is one"
            )
        if not starts_anew and len(fits) > 1 and not cuts.size and (np.diff(stretch) > 0).all():
            log.axis = "epoch"
            log.warnings.append(
                "No step is printed, and the log begins after the run did, so its axis is the epoch."
            )
            return epochs
        before = 0 if starts_anew else sorted(fits)[len(fits) // 2]
        numbers[start:end], interval = before + np.arange(1, stretch.size + 1), fits.get(before, interval)
        if before:
            doubt = f", give or take {len(fits) // 2}" if len(fits) > 1 else ""
            notes.append(
                f"The line at epoch {stretch[0]:g} follows a resume. "
                f"By its epoch it is line {before + 1}{doubt}."
            )
    log.is_numbered = True
    log.warnings += [_NUMBERED, *notes]
    return numbers


def _has_extra_first_line(epochs: Floats) -> bool:
    def is_whole_run(stretch: Floats) -> bool:
        return bool(np.isfinite(_lines_before(stretch, (0.0, np.inf)).get(0, (0.0, np.inf))[1]))

    return epochs.size > 3 and not is_whole_run(epochs) and is_whole_run(epochs[1:])


def _lines_before(epochs: Floats, interval: tuple[float, float]) -> dict[int, tuple[float, float]]:
    """Map each possible count of earlier lines to the range of epochs between two lines that it implies."""
    index = np.arange(1.0, epochs.size + 1)
    if np.ptp(epochs) > 0:
        slope, intercept = np.polyfit(index, epochs, 1)
        # An epoch's last step can be shorter than the others, which bends the line a little.
        rounding = _rounding(epochs)
        bend = (np.abs(slope * index + intercept - epochs) - 2 * rounding).max()
        slack = rounding + max(2 * bend, 0) + 1e-12 * epochs
    elif np.isfinite(interval[1]):
        slope, slack = sum(interval) / 2, _rounding(epochs)
    else:
        return {}

    def implied(before: int) -> tuple[float, float]:
        lowest, highest = (
            ((epochs - slack) / (before + index)).max(),
            ((epochs + slack) / (before + index)).min(),
        )
        return max(lowest, interval[0]), min(highest, interval[1])

    if epochs[0] <= 1.5 * slope:
        return {0: implied(0) if implied(0)[0] <= implied(0)[1] else (0.0, np.inf)}
    slope = sum(interval) / 2 if np.isfinite(interval[1]) else slope
    best = round(epochs.mean() / slope - index.mean()) if slope > 0 else 0
    tried = {0, *range(max(best - _MOST_TRIED, 0), best + _MOST_TRIED)}
    return {before: span for before in tried if (span := implied(before))[0] <= span[1]}


def _rounding(epochs: Floats) -> Floats:
    """Bound each epoch's rounding error. Trainer prints two decimals, or four digits from version 5 on."""
    if np.allclose(epochs, epochs.round(2), rtol=0, atol=1e-12):
        # Epochs that rise by the same amount on every line were not rounded.
        is_exact = epochs.size > 2 and np.ptp(np.diff(epochs)) < 1e-9 and epochs[1] - epochs[0] > 0.045
        return np.full(epochs.size, 1e-9 if is_exact else 0.005)
    return 0.5 * 10 ** (np.floor(np.log10(np.maximum(epochs, 1e-12))) - 3)
