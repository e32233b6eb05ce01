"""Turns the states of progress bars into points.

A bar is one state that is drawn again and again. Its counter is the step, and a value that it only keeps
showing is no new point.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.readers.printouts.line_layout import BAR, EPOCH, PLANNED, STEP
from twinrun.analysis.readers.printouts.lines import PLACE, Lines, is_loss, latest, merged
from twinrun.errors import InputError

HEADING = "#heading"
"""The place of the line that names the epoch, for lines that do not name their own."""

_STRAY = "A progress bar that belongs to no epoch, as from an evaluation, was left out."

Mask = NDArray[np.bool_]


def as_points(kinds: Sequence[Lines], warnings: list[str]) -> list[Lines]:
    """Replace the bars among the lines by one kind for each loss, with one line for each point."""
    bars = [lines for lines in kinds if lines.layout.bar and lines.has_step and lines.losses()]
    points = [lines for lines in kinds if lines not in bars]
    families = dict.fromkeys(
        (lines.layout.bar, lines.step_word, name) for lines in bars for name in lines.columns if is_loss(name)
    )
    for style, word, name in families:
        family = [
            lines
            for lines in bars
            if (lines.layout.bar, lines.step_word) == (style, word) and name in lines.columns
        ]
        if style == "keras":
            places, steps = _keras_points(family, warnings)
        else:
            places, steps = _tqdm_points(family, name, has_own_counter=word == BAR)
        for lines in family:
            # The other numbers on the bar go with its first loss.
            is_first = name == (lines.losses("training_loss") or lines.losses())[0]
            others = [key for key in lines.columns if key != name and key[0] != "#"]
            at_places = lines.at(places).without(*(key for key in others if is_loss(key) or not is_first))
            at_places.columns[STEP] = steps[places.searchsorted(at_places[PLACE])]
            points += [at_places] if len(at_places) else []
    return points


def _keras_points(family: Sequence[Lines], warnings: list[str]) -> tuple[Floats, Floats]:
    """Keep the last state at each count. An epoch's heading covers one bar, and not a later `evaluate`."""
    places, counts, totals, headings = merged(family, STEP, PLANNED, HEADING)
    is_full, new_epoch = counts == totals, _changes(headings)
    if not headings.any() and is_full.all():
        return places, counts
    is_stray = np.zeros(places.size, bool)
    if headings.any():
        epoch = np.cumsum(new_epoch) - 1
        is_stray = _count_since(~new_epoch & (_changes(totals) | _goes_back(counts)), new_epoch) > 0
        # Some versions draw a full bar twice, so a further draw is one that most epochs lack.
        full_draws = _count_since(is_full & ~is_stray, new_epoch)
        is_stray |= full_draws > max(np.median(full_draws[_is_last(new_epoch)]), 1)
        strays = np.count_nonzero(is_stray & is_full & _is_last(_changes(counts) | new_epoch | is_stray))
        if strays > max(2, (epoch[-1] + 1) / 2):
            raise InputError(f"{strays} bars like {family[0].shown!r} belong to no epoch")
        if is_stray.any() and _STRAY not in warnings:
            warnings.append(_STRAY)
    places, counts, new_epoch = places[~is_stray], counts[~is_stray], new_epoch[~is_stray]
    kept = _is_last(_changes(counts) | new_epoch)
    return places[kept], counts[kept]


def _tqdm_points(family: Sequence[Lines], name: str, *, has_own_counter: bool) -> tuple[Floats, Floats]:
    """Return the places of the states that are points, and their steps."""
    places, counts, totals, epochs, values = columns = merged(family, STEP, PLANNED, EPOCH, name)
    # Before the first step, some bars show a placeholder.
    is_blank = (counts == 0) & ((values == 0) | np.isnan(values)) & has_own_counter
    is_blank &= _count_since(~is_blank, _changes(counts)) == 0
    if is_blank.any():
        places, counts, totals, epochs, values = (column[~is_blank] for column in columns)
    if not places.size:
        return places, counts
    is_fresh = _changes(values) & ~(np.isnan(values) & np.isnan(np.append(0, values[:-1])))
    new_bar = (
        _goes_back(counts) | _changes(totals) | _changes(np.floor(epochs) * (family[0].step_word != "epoch"))
    )
    if 2 * is_fresh[new_bar].sum() > new_bar.sum():  # A new bar does not take over its forerunner's value.
        is_fresh |= new_bar
    if (counts == totals).all() and not epochs.any():  # Only each bar's last state was kept.
        new_bar |= is_fresh
    starts = np.flatnonzero(new_bar | _changes(counts))
    has_new_value = np.logical_or.reduceat(is_fresh, starts)
    is_spread = np.zeros(places.size, bool)
    if has_own_counter and _counts_late(counts[starts], totals[starts], has_new_value, is_fresh[starts]):
        counts, is_spread = _spread(counts, totals, is_fresh, new_bar, starts)
        counts = np.where(totals > 0, np.minimum(counts + 1, totals), counts + 1)
        starts = np.flatnonzero(new_bar | _changes(counts))
        has_new_value = np.logical_or.reduceat(is_fresh, starts)
    lasts = np.append(starts[1:], places.size) - 1
    kept = has_new_value | _are_true_repeats(
        has_new_value, lasts - starts + 1, is_spread[lasts], counts[lasts], totals[lasts]
    )
    return places[lasts[kept]], counts[lasts[kept]]


def _counts_late(counts: Floats, totals: Floats, has_new_value: Mask, begins_fresh: Mask) -> bool:
    """Tell whether the bar wraps a loop, and so counts a step only after the loop's body has shown its loss.

    Such a bar shows a new value at count 0. The arrays have one entry for each count that the bar drew.
    """
    shows_at_zero = has_new_value[counts == 0]
    # A pasted log can begin with an old value. A bar that counts first shows its last value once it is full.
    if counts[0] == 0 and (has_new_value & ~begins_fresh & (counts == totals)).any():
        shows_at_zero[0] = False
    return bool(2 * shows_at_zero.sum() > shows_at_zero.size)


def _spread(
    counts: Floats, totals: Floats, is_fresh: Mask, new_bar: Mask, starts: NDArray[np.intp]
) -> tuple[Floats, Mask]:
    """Count the steps that a wrapped loop drew at one count, since tqdm raises it only ten times a second.

    They are counted only where their number is exactly what the counter then jumps by.
    """
    draws = np.diff(starts, append=counts.size)
    ends_bar = np.append(new_bar[starts[1:]], True)
    jump = np.where(ends_bar, totals[starts], np.roll(counts[starts], -1)) - counts[starts]
    # The draw that raised the counter still shows the old value.
    bodies = draws - (~is_fresh[starts] | ((counts[starts] > 0) & (draws == jump + 1)))
    fits = (jump > 1) & (bodies == jump)
    fits |= ends_bar & (bodies < jump) & fits.any()
    group = latest(starts.astype(float), np.arange(float(counts.size)))
    later = (np.arange(counts.size) - (starts + draws - bodies)[group]).clip(min=0)
    return counts + later * fits[group], (fits & (bodies > 0))[group]


def _are_true_repeats(
    has_new_value: Mask, draws: NDArray[np.intp], is_spread: Mask, counts: Floats, totals: Floats
) -> Mask:
    """Find the counts at which a loss was measured again and, to its few digits, came out the same."""
    is_set_each_step = 10 * (has_new_value[1:] & has_new_value[:-1]).sum() > has_new_value.sum()
    if not is_set_each_step:
        return np.zeros(counts.size, bool)
    usual_draws = np.median(draws[has_new_value])
    was_set = is_spread | (draws > 1) | (usual_draws == 1 and has_new_value.mean() > 0.9)
    is_full = counts == totals
    was_set[-1] |= is_full[-1]
    # Lightning 1 goes on counting through the validation batches, at the end of every epoch.
    repeats = _count_since(~has_new_value, has_new_value)
    ends = np.flatnonzero(is_full)
    if ends.size > 1 and (validation := repeats[ends].min()) > 1:
        was_set[(ends[:, None] - np.arange(validation)).ravel()] = False
    return was_set & (counts > 0)


def _changes(column: Floats) -> Mask:
    return np.append(True, column[1:] != column[:-1])


def _goes_back(counts: Floats) -> Mask:
    return np.append(False, counts[1:] < counts[:-1])


def _is_last(is_first: Mask) -> Mask:
    return np.append(is_first[1:], True)


def _count_since(counted: Mask, restart: Mask) -> NDArray[np.intp]:
    """Count the marked entries, starting again at each restart."""
    total = np.cumsum(counted)
    return total - np.maximum.accumulate(np.where(restart, total - counted, 0))
