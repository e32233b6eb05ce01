"""Puts printed lines on one axis, from whatever counts on them or near them."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

import numpy as np

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.readers import epochs
from twinrun.analysis.readers.log import Log, Statement
from twinrun.analysis.readers.printouts import line_numbers
from twinrun.analysis.readers.printouts.bars import HEADING
from twinrun.analysis.readers.printouts.line_layout import (
    BAR,
    EPOCH,
    EPOCHS,
    ITERATION,
    ITERATIONS,
    PLANNED,
    SHARE,
    STEP,
)
from twinrun.analysis.readers.printouts.lines import PLACE, Lines, latest, merged
from twinrun.analysis.readers.runs.curve import usual_gap
from twinrun.errors import InputError

_PASSES = "The count starts again and the loss goes on from where it was, so each pass is taken for an epoch."
_LIGHTNING = re.compile(r"v_num|loss_step=")
_MOST_LENDERS = 10
_MOST_STATEMENTS = 10_000
_COUNT_BATCHES = (BAR, SHARE, "batch", "batches")


def with_finite_counters(lines: Lines) -> Lines:
    """Drop counters that are not numbers, as in `epoch: nan`. A loss cannot do without its step."""
    broken = [
        name for name, column in lines.columns.items() if name[0] == "#" and not np.isfinite(column).all()
    ]
    if STEP in broken and lines.losses():
        raise InputError(f"a step is not a finite number, on a line like {lines.shown!r}")
    return lines.without(*broken) if broken else lines


def with_moving_step(lines: Lines) -> Lines:
    """Take the line's second counter where the first is a constant, such as `batch 16` for the batch size."""
    # A step, unlike a batch, can well stand still for some micro-batches.
    if lines.step_word != "batch" or not {STEP, ITERATION} <= lines.columns.keys():
        return lines
    if np.ptp(lines[STEP]) or not np.ptp(lines[ITERATION]):
        return lines
    renamed = {ITERATION: STEP, ITERATIONS: PLANNED}
    columns = {
        renamed.get(name, name): column for name, column in lines.without(STEP, PLANNED).columns.items()
    }
    return dataclasses.replace(lines, columns=columns, step_word=lines.layout.counters[ITERATION].name)


def add_epochs(kinds: Sequence[Lines]) -> None:
    """Give the lines that count steps the epoch that other lines name, above them or below them."""
    takers = [lines for lines in kinds if lines.has_step and lines.losses() and EPOCH not in lines.columns]
    if not (main := max(takers, key=len, default=None)):
        return
    # Lines with a step and a loss that come only before or after these are another job's.
    givers = [
        lines
        for lines in kinds
        if EPOCH in lines.columns and (not (lines.has_step and lines.losses()) or lines.is_in_turn_with(main))
    ]
    if not givers:
        return
    giver = max(givers, key=lambda lines: (np.count_nonzero(np.diff(lines[EPOCH])), -lines[PLACE][0]))
    # An evaluation before the first epoch does not make the headings summaries.
    trained = min(lines[PLACE][0] for lines in takers if lines.losses("training_loss") or lines is main)
    for lines in takers:
        if giver[PLACE][0] < trained:
            rows = latest(giver[PLACE], lines[PLACE])
            lines.columns |= {EPOCH: giver[EPOCH][rows], HEADING: giver[PLACE][rows]}
        else:
            rows = giver[PLACE].searchsorted(lines[PLACE])
            lines.columns[EPOCH] = np.append(giver[EPOCH], giver[EPOCH][-1] + 1)[rows]
        if EPOCHS in giver.columns:
            lines.columns[EPOCHS] = giver[EPOCHS][rows.clip(max=len(giver) - 1)]


def on_one_axis(
    log: Log, curve: list[Lines], others: list[Lines], loss: str
) -> tuple[list[Lines], list[Lines]]:
    """Return the curve's lines and the others, with their steps on the log's axis.

    Lines that have no step of their own get that of the curve's last line, and lose their `step_word`.
    """
    if not curve[0].has_step:
        curve = _with_borrowed_counter(log, curve, others, loss)
    curve = _one_line_a_step(_without_other_loops(log, curve), loss)
    main = max(curve, key=len)
    places, steps = merged(curve, STEP)
    if main.step_word == "epoch" or (main.step_word == BAR and _bar_counts_epochs(main)):
        log.axis = "epoch"
    nesting = _nesting(log, curve, loss) if log.axis == "step" else None
    _state_planned_steps(log, curve, nesting)
    before = None if nesting is None else nesting.steps_before

    def counted_on(lines: Lines) -> Floats:
        return lines[STEP] if before is None else lines[STEP] + before[latest(places, lines[PLACE])]

    axis = steps if before is None else steps + before
    placed = []
    for lines in others:
        same_word = lines.has_step and lines.step_word == main.step_word
        counts = counted_on(lines) if same_word else lines.columns.get(STEP)
        # A line with the curve's own word can come late, as from an evaluation that runs beside the training.
        is_trusted = (
            counts is not None
            and same_word
            and main.step_word not in _COUNT_BATCHES
            and (np.diff(counts) > 0).all()
        )
        if counts is not None and (is_trusted or _follows(lines[PLACE], counts, places, axis)):
            placed.append(_with_steps(lines, counts))
        elif counts is None or not _counts_its_own_batches(lines, places):
            borrowed = _with_steps(lines, _steps_before(log, lines, places, axis))
            placed.append(dataclasses.replace(borrowed, step_word=None))
    return [_with_steps(lines, counted_on(lines)) for lines in curve], placed


def _with_steps(lines: Lines, steps: Floats) -> Lines:
    return dataclasses.replace(lines, columns=lines.columns | {STEP: steps})


def _steps_before(log: Log, lines: Lines, places: Floats, axis: Floats) -> Floats:
    if log.axis == "epoch" and EPOCH in lines.columns:
        return lines[EPOCH]
    return np.where(lines[PLACE] < places[0], 0, axis[latest(places, lines[PLACE])])


def _bar_counts_epochs(lines: Lines) -> bool:
    if not {EPOCHS, PLANNED} <= lines.columns.keys():
        return False
    return bool((lines[EPOCHS] == lines[PLANNED]).all() and (np.abs(lines[EPOCH] - lines[STEP]) <= 1).all())


def _follows(at: Floats, steps: Floats, places: Floats, axis: Floats) -> bool:
    """Tell whether these steps are on the curve's axis, and not an evaluation's count of its own batches."""
    gap, following = usual_gap(axis), places.searchsorted(at, "right")
    earlier = np.where(following > 0, axis[(following - 1).clip(min=0)], -np.inf)
    later = np.where(following < axis.size, axis[following.clip(max=axis.size - 1)], np.inf)
    between = (steps >= earlier - gap) & (steps <= np.maximum(later, earlier) + gap)
    return bool(between.mean() > 0.75)


def _counts_its_own_batches(lines: Lines, places: Floats) -> bool:
    """Tell whether several of the lines often stand between the same two points of the curve."""
    return bool(1.4 * np.unique(places.searchsorted(lines[PLACE])).size <= len(lines))


def _with_borrowed_counter(log: Log, curve: list[Lines], others: Sequence[Lines], loss: str) -> list[Lines]:
    """Give lines without a step their epoch, or a counter printed before them, or else their number."""
    main = max(curve, key=len)
    (places,) = merged(curve)
    # An evaluation's line comes after the training loss, and would lend it the count of the one before.
    lenders = sorted(others, key=lambda lines: (bool(lines.losses("validation_loss")), -len(lines)))
    with_step = [lines for lines in lenders if lines.has_step and not lines.losses("validation_loss")]
    with_epoch = [lines for lines in lenders if EPOCH in lines.columns]
    sources = [
        (EPOCH, curve),
        *((STEP, [lines]) for lines in with_step[:_MOST_LENDERS]),
        *((EPOCH, [lines]) for lines in with_epoch[:_MOST_LENDERS]),
    ]
    for role, source in [] if main.is_dict else sources:
        if role not in source[0].columns:
            continue
        total = EPOCHS if role == EPOCH else PLANNED
        told_at, counts, totals, in_epoch, epoch_totals = merged(source, role, total, EPOCH, EPOCHS)
        if np.count_nonzero(np.diff(counts[latest(told_at, places)])) <= 0.9 * (places.size - 1) > 0:
            continue
        log.axis = "epoch" if role == EPOCH else "step"
        if source is not curve:
            log.warnings.append(
                f"The loss's lines have no step, so each takes the {log.axis} printed before it."
            )
        borrowed = {STEP: counts, PLANNED: totals, EPOCH: in_epoch, EPOCHS: epoch_totals}
        return [
            dataclasses.replace(
                lines,
                columns={name: column[latest(told_at, lines[PLACE])] for name, column in borrowed.items()}
                | lines.columns,
                step_word=source[0].step_word,
            )
            for lines in curve
        ]
    curve = _kept(curve, line_numbers.without_copies(curve, loss))
    (places,), numbers = merged(curve), line_numbers.number_lines(log, curve)
    return [_with_steps(lines.without(EPOCH), numbers[places.searchsorted(lines[PLACE])]) for lines in curve]


def _without_other_loops(log: Log, curve: list[Lines]) -> list[Lines]:
    """Leave out a shorter loop that prints alike and runs in several epochs, as a validation does."""
    if not all({EPOCH, PLANNED} <= lines.columns.keys() for lines in curve):
        return curve
    places, in_epoch, totals = merged(curve, EPOCH, PLANNED)
    switches = np.flatnonzero((np.diff(totals) < 0) & (np.diff(in_epoch) == 0)) + 1
    shorter = [
        total
        for total in np.unique(totals[switches])
        if np.unique(in_epoch[switches][totals[switches] == total]).size > 1
    ]
    if not shorter:
        return curve
    log.warnings.append(
        f"A second loop, of {shorter[0]:.15g} steps, runs in each epoch. It is left out as an evaluation."
    )
    return _kept(curve, places[~np.isin(totals, shorter)])


def _one_line_a_step(curve: list[Lines], loss: str) -> list[Lines]:
    """Keep the line of the iteration that completes each optimizer step, where a step has several."""
    if not all(ITERATION in lines.columns for lines in curve):
        return curve
    places, steps, iterations, losses = merged(curve, STEP, ITERATION, loss)
    same_step = steps[1:] == steps[:-1]
    if not (same_step & (iterations[1:] > iterations[:-1])).any():
        return curve
    firsts = np.flatnonzero(np.append(True, ~same_step | (iterations[1:] < iterations[:-1])))
    sizes = np.diff(firsts, append=steps.size)
    # A count of completed steps rises on a step's last iteration, so its first value has one line fewer.
    kept = firsts[1:] if sizes.size > 1 and sizes[0] == sizes[1:].max() - 1 else firsts + sizes - 1
    if not np.isfinite(losses[-1]):
        kept = np.union1d(kept[steps[kept] != steps[-1]], [steps.size - 1])
    return _kept(curve, places[kept])


def _kept(curve: Sequence[Lines], places: Floats) -> list[Lines]:
    return [kept for lines in curve if len(kept := lines.at(places))]


def _nesting(log: Log, curve: list[Lines], loss: str) -> epochs.Nesting | None:
    told = [lines for lines in curve if EPOCH in lines.columns]
    if any(lines[EPOCH].any() for lines in told):
        places, steps, in_epoch, totals = merged(told, STEP, EPOCH, PLANNED)
        is_lightning = any(_LIGHTNING.search(lines.example) for lines in told)
        nesting = epochs.nesting(steps, in_epoch, totals, first_epoch=0 if is_lightning else 1)
        warning = epochs.COUNTED_ON
        if in_epoch.min() > 1 and not is_lightning:
            warning += f" The log begins in epoch {in_epoch[0]:g}, and the epochs are taken to count from 1."
        if nesting and len(told) < len(curve):  # Another job in the file prints no epoch.
            has_epoch = np.isin(merged(curve)[0], places)
            whole = epochs.Nesting(np.zeros(has_epoch.size), np.zeros(has_epoch.size))
            whole.steps_before[has_epoch], whole.epoch_length[has_epoch] = (
                nesting.steps_before,
                nesting.epoch_length,
            )
            nesting = whole
    elif max(curve, key=len).step_word in _COUNT_BATCHES:
        _, steps, totals, losses = merged(curve, STEP, PLANNED, loss)
        nesting = epochs.nesting(steps, _passes(steps, totals, losses), totals)
        warning = _PASSES
    else:
        return None
    log.warnings += [warning] if nesting else []
    return nesting


def _passes(steps: Floats, totals: Floats, losses: Floats) -> Floats:
    """Number the epochs of a log that names none. They are all 0 if any pass could be another job."""
    restarts = (
        np.flatnonzero((steps[1:] < steps[:-1]) | ((steps[1:] == totals[1:]) & (steps[:-1] == totals[1:])))
        + 1
    )
    passes = np.zeros(steps.size)
    if np.ptp(totals) or not totals[0] or (steps[restarts - 1] + usual_gap(steps) < totals[0]).any():
        return passes
    cuts = [0, *restarts.tolist(), steps.size]
    parts = [losses[start:end] for start, end in itertools.pairwise(cuts)]
    for earlier, later in itertools.pairwise(parts):
        head = np.median(later[:3])
        if abs(head - np.median(earlier[-3:])) > abs(head - np.median(parts[0][:3])):
            return passes
    passes[restarts] = 1
    return np.cumsum(passes)


def _state_planned_steps(log: Log, curve: Sequence[Lines], nesting: epochs.Nesting | None) -> None:
    # A kind of line without a total is another job's, unless it is printed in turn with one that has it.
    stating = [lines for lines in curve if PLANNED in lines.columns]
    silent = [lines for lines in curve if len(lines) > 1 and not any(map(lines.is_in_turn_with, stating))]
    places, planned = merged(dict.fromkeys(stating + silent) if stating else [], PLANNED)
    if nesting:
        # A line's own total is one epoch's. Only `epoch 1/3` tells the run's.
        places, totals, epoch_totals = merged(curve, PLANNED, EPOCHS)
        planned = np.where(nesting.epoch_length > 0, nesting.epoch_length * epoch_totals, totals)
    changes = np.flatnonzero(np.diff(planned, prepend=0))[:_MOST_STATEMENTS]
    log.statements += [Statement(places[at], planned_steps=planned[at]) for at in changes.tolist()]
