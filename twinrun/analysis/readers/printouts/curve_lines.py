"""Chooses the lines that are a log's curve, and refuses a log in which lines like them would go unused."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from twinrun.analysis.curves.run import Kind, kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.log import MANY, NoCurveError, refuse_unread_lines
from twinrun.analysis.readers.printouts.bars import HEADING
from twinrun.analysis.readers.printouts.collector import Unparsed
from twinrun.analysis.readers.printouts.line_layout import BAR, EPOCH, STEP
from twinrun.analysis.readers.printouts.lines import PLACE, Lines, latest, merged
from twinrun.analysis.readers.runs.curve import usual_gap
from twinrun.errors import InputError

_HELD_OUT = re.compile(rf"(?<![a-z])({names.HELD_OUT})", re.IGNORECASE)
_RESULT = re.compile(r"\b(trial|fold|seed|config|final|best|result|winner)s?\b", re.IGNORECASE)
_SHOWN = 200


@dataclass(frozen=True)
class Curve:
    kinds: list[Lines]
    loss: str
    """The name under which all of the lines hold the curve."""
    unlike: Sequence[Lines] = ()
    """The few lines that have this loss and were left out for their wording alone."""

    @property
    def main(self) -> Lines:
        return max(self.kinds, key=len)

    def __len__(self) -> int:
        return sum(map(len, self.kinds))


def choose(kinds: Sequence[Lines], metric: str | None) -> Curve | None:
    """Find the lines of the training curve or, in a log without one, of the validation curve."""
    stepped = [lines for lines in kinds if lines.has_step]
    first_step = min((lines[PLACE][0] for lines in stepped if lines.losses() and len(lines) > 1), default=0)
    # A log may begin with the script's source or its settings, where `loss = 0.0` is no measurement.
    others = [
        lines
        for lines in kinds
        if not lines.has_step and lines[PLACE][-1] > first_step
        if lines.is_dict
        or EPOCH in lines.columns
        or any(np.unique(lines[name]).size > 1 for name in lines.losses())
    ]
    for kind in ("training_loss", "validation_loss"):
        counted, uncounted = ([lines for lines in among if lines.losses(kind)] for among in (stepped, others))
        # One line with a step beside many without is a remark, and one state of a bar is a result.
        if counted and (sum(map(len, counted)) > 1 or max(map(len, uncounted), default=0) < 3):
            return _curve_among_stepped_lines(counted, kind, metric)
        if uncounted:
            return _without_steps(uncounted, kind, kinds)
    for lines in sorted(stepped, key=len, reverse=True):
        for name in names.candidates(list(lines.columns), metric) if metric else ():
            return Curve([other for other in stepped if name in other.columns], name)
    return None


def _loss_of(lines: Lines, kind: Kind) -> str:
    return (names.candidates(lines.losses(kind), None) or lines.losses(kind))[0]


def _curve_among_stepped_lines(found: list[Lines], kind: Kind, metric: str | None) -> Curve:
    # A progress bar repeats, with fewer digits, what a line with a named step says.
    printed = [lines for lines in found if not lines.layout.bar and len(lines) > 1]
    found = [
        lines
        for lines in found
        if lines.step_word != BAR
        or not any(other.is_in_turn_with(lines) and not _is_once_an_epoch(other) for other in printed)
    ]
    # nanoGPT's `step 0: train loss 9.9, val loss 9.9` is an evaluation, if other lines hold the curve.
    plain = [lines for lines in found if not lines.losses("validation_loss")]
    contenders = plain if sum(map(len, plain)) > 1 else found
    points: dict[str, int] = {}
    for lines in contenders:
        for name in lines.losses(kind):
            points[name] = points.get(name, 0) + len(lines)
    frequent = [name for name, count in points.items() if 1.5 * count > max(points.values())]
    loss = (names.candidates(frequent, None) or frequent)[0]
    main = max((lines for lines in contenders if loss in lines.columns), key=len)
    kept = [
        lines for lines in found if loss in lines.columns and (lines is main or _joins(lines, main, loss))
    ]
    if main.layout.bar and sum(map(len, kept)) == 1 and main[STEP][0] > 1:
        raise NoCurveError(last_state_only(main.shown))
    return Curve(kept, loss)


def last_state_only(line: str) -> str:
    return (
        f"it holds only the last state of a progress bar, {line[:_SHOWN]!r}, and no curve. Give what the "
        "trainer's logger wrote, such as Lightning's metrics.csv"
    )


def _is_once_an_epoch(lines: Lines) -> bool:
    return EPOCH in lines.columns and bool(np.diff(lines[EPOCH]).all())


def _joins(lines: Lines, main: Lines, loss: str) -> bool:
    """Tell further points of the curve from an evaluation, a remark or an epoch's summary."""
    same_word = lines.step_word == main.step_word
    if same_word and (lines.layout.bar or not np.isfinite(lines[loss]).all()):
        return True
    if (
        lines.layout.wording != main.layout.wording
        and _is_once_an_epoch(lines)
        and not _is_once_an_epoch(main)
    ):
        follows = lines[PLACE][0] > main[PLACE][0] and (len(lines) == 1 or lines.is_in_turn_with(main))
        was_due = lines[STEP] == main[STEP][latest(main[PLACE], lines[PLACE])] + usual_gap(main[STEP])
        if follows and HEADING not in lines.columns and not was_due.all():
            return False
    if lines.losses("validation_loss") or len(lines) == 1:
        is_new = ~np.isin(lines[STEP], main[STEP]) | (not lines.is_in_turn_with(main) and len(lines) > 1)
        return same_word and bool(is_new.any())
    return True


def _without_steps(found: list[Lines], kind: Kind, kinds: Sequence[Lines]) -> Curve:
    """Choose among lines that have no step, where only their wording shows that they are one curve."""

    def is_held_out(lines: Lines) -> bool:
        return kind == "training_loss" and bool(_HELD_OUT.search(lines.layout.wording))

    main = max(found, key=lambda lines: (not is_held_out(lines), len(lines)))
    loss, has_epoch = _loss_of(main, kind), EPOCH in main.columns
    kept: list[Lines] = []
    unlike: list[Lines] = []
    for lines in kinds:
        if lines.has_step or loss not in lines.columns or is_held_out(lines) != is_held_out(main):
            continue
        if (lines.is_dict, EPOCH in lines.columns) != (main.is_dict, has_epoch):
            continue
        is_alike = lines.layout.wording == main.layout.wording or main.is_dict
        if not has_epoch and not is_alike and len(lines) < 3 < len(main):
            is_alike = _names_from(lines, loss) == _names_from(main, loss) != [loss] and not _RESULT.search(
                lines.example
            )
        elif has_epoch and not is_alike:
            beside = main[EPOCH][latest(main[PLACE], lines[PLACE])] == lines[EPOCH]
            is_alike = not beside.any() or not (lines.is_in_turn_with(main) or len(lines) == 1)
            if not is_alike and (2 * len(lines) < len(main) or not _is_once_an_epoch(main)):
                continue  # A summary of an epoch, or a remark on it.
        (kept if is_alike else unlike).append(lines)
    curve, count = Curve(kept, loss, unlike), sum(map(len, unlike))
    if has_epoch and count:
        raise InputError(_two_kinds(loss, main, unlike[0]))
    is_scattered = len(curve) < 3 or _RESULT.search(main.example) or count > max(2, MANY * len(curve))
    # Evaluations that all stand at one epoch are of different models, or on different data.
    stands_still = kind == "validation_loss" and has_epoch and len(main) > 1 and not np.ptp(main[EPOCH])
    if stands_still or (is_scattered and not (has_epoch or main.is_dict)):
        examples = " and ".join(repr(lines.shown) for lines in (main, *unlike[:1]))
        error = InputError if len(curve) > count > 0 else NoCurveError
        raise error(f"lines like {examples} have no step, and look like separate results, not like a curve")
    return curve


def _names_from(lines: Lines, first: str) -> list[str]:
    named = [field.name for field in lines.layout.fields]
    return named[named.index(first) :]


def _two_kinds(loss: str, one: Lines, other: Lines) -> str:
    return f"two kinds of line could be the curve of {loss!r}: {one.shown!r} and {other.shown!r}"


def next_stage(curve: Curve, kinds: Sequence[Lines]) -> float | None:
    """Find the place at which another job begins, whose lines are worded otherwise than the curve's."""
    first, last = (
        min(lines[PLACE][0] for lines in curve.kinds),
        max(lines[PLACE][-1] for lines in curve.kinds),
    )
    for lines in kinds:
        if lines in curve.kinds or not (losses := lines.losses("training_loss")):
            continue
        counter = next((name for name in (STEP, EPOCH) if name in lines.columns), losses[0])
        if np.unique(lines[counter]).size < (2 if lines.has_step else 3):
            continue
        if lines[PLACE][0] > last:
            end, start = last, lines[PLACE][0]
        elif lines[PLACE][-1] < first:
            end, start = lines[PLACE][-1], first
        else:
            continue
        # The heading of the later job's first epoch belongs to it.
        (counts,) = merged(other for other in kinds if other.layout.counters and not other.losses())
        return float(counts[(counts > end) & (counts < start)].max(initial=0) or start)
    return None


def refuse_two_readings(curve: Curve) -> None:
    """Refuse a curve that has several values at most of its steps. Its steps must be on the log's axis."""
    main, loss = curve.main, curve.loss
    for lines in curve.kinds:
        # A restart may change what is printed; two curves are printed in turn.
        if lines is main or not lines.is_in_turn_with(main):
            continue
        _, here, there = np.intersect1d(main[STEP], lines[STEP], return_indices=True)
        theirs = lines[loss][there]
        near = np.abs(main[PLACE].searchsorted(lines[PLACE][there]) - here) <= 10
        differ = ~np.isclose(main[loss][here], theirs, rtol=1e-3) & np.isfinite(theirs) & near
        if 2 * differ.sum() > len(lines) or lines.step_word != main.step_word:
            raise InputError(_two_kinds(loss, main, lines))
    steps, values = main[STEP], main[loss]
    again = steps[1:] == steps[:-1]
    if again.any():
        differ = again & (values[1:] != values[:-1]) & np.isfinite(values[1:])
        if differ.any() and STEP in main.abbreviated:
            raise InputError(f"the step is rounded, as in `12K`, so that lines like {main.shown!r} share one")
        if 2 * differ.sum() > np.unique(steps).size:
            raise InputError(
                f"most steps have several values of {loss!r}, as from several ranks or runs, on lines like "
                f"{main.shown!r}"
            )


def refuse_unused_lines(curve: Curve, others: Sequence[Lines], unparsed: Mapping[str, Unparsed]) -> None:
    """Refuse a log in which lines like the curve's went unused, if they are many or come after its end.

    This is the net under formats that twinrun has not met, where a curve could otherwise stop in silence.
    """
    places, steps = merged(curve.kinds, STEP)
    wordings = {
        lines.layout.wording.rstrip(":=")
        for lines in curve.kinds
        if "#" in lines.layout.wording or lines.is_dict
    }
    alike = [lines for shape, lines in unparsed.items() if any(wording in shape for wording in wordings)]
    if alike:
        unread = sum(np.count_nonzero(np.frombuffer(lines.places) > places[0]) for lines in alike)
        last = max(alike, key=lambda lines: lines.places[-1])
        refuse_unread_lines(int(unread), len(curve), last.example, at_the_end=last.places[-1] > places[-1])
    if kind_of(curve.loss) != "training_loss":
        return
    for lines in others:
        if lines.losses() and lines.step_word == curve.main.step_word is not None and len(places) > 1:
            beyond = (lines[PLACE] > places[-1]) & (lines[STEP] > steps[-1] + usual_gap(steps))
            if np.unique(lines[STEP][beyond]).size > 1:
                raise InputError(
                    f"the lines of {curve.loss!r} stop at step {steps[-1]:.15g}, and {beyond.sum():,} "
                    f"lines like {lines.shown!r} go on to step {lines[STEP][beyond].max():.15g}"
                )
