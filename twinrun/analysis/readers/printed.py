"""Lines that any training loop prints, with a step and a loss: which of them are which curve."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from twinrun.analysis.readers import epochs, names
from twinrun.analysis.readers.files import LogFile
from twinrun.analysis.readers.log import Log, Series, Statement
from twinrun.analysis.readers.printed_lines import (
    EPOCH,
    EPOCHS,
    GRAD_NORMS,
    PLACE,
    PLANNED,
    STEP,
    STEP_TIMES,
    Collector,
    Lines,
)
from twinrun.analysis.run import Floats, kind_of
from twinrun.errors import InputError
from twinrun.secrets import scrub

FORMAT = "printed lines"
_ADVICE = r"Say which lines to read with --pattern, as in 'step (?P<step>\d+) loss (?P<loss>\S+)'."
_SECONDS = {"ms": 1e-3, "s": 1.0, "sec": 1.0}
_SHOWN = 200
_JSON = re.compile(r'[\[{ ]*"')


def read(file: LogFile, metric: str | None, *, plainly_only: bool = False) -> list[Log]:
    """No logs where no line has a loss. `plainly_only` is for a file that began like a table or JSON."""
    collector = Collector(metric)
    try:
        for block in file.blocks():
            collector.read(block)
        log = _log([lines for lines in collector.kinds.values() if len(lines)], metric, plainly_only)
    except InputError as error:
        if str(error).startswith(str(file.path)):  # The file's own limits, which no pattern lifts.
            raise
        raise InputError(f"{file.path}: {scrub(str(error))}. {_ADVICE}") from None
    if log is None:
        return []
    log.warnings += sorted(collector.warnings)
    return [log]


def _log(kinds: list[Lines], metric: str | None, plainly_only: bool) -> Log | None:
    log = Log(format=FORMAT, series={})
    # Hugging Face's closing summary has the mean loss of the whole run, which is no point of its curve.
    summaries = [lines for lines in kinds if "train_runtime" in lines.columns]
    log.statements = [Statement(place, ended=True) for lines in summaries for place in lines[PLACE].tolist()]
    kinds = [lines for lines in kinds if "train_runtime" not in lines.columns]
    leading = _leading_lines(kinds, metric)
    if not leading:
        return None
    main = max(leading, key=len)
    if plainly_only and (_JSON.match(main.example) or not (_has_step(main) or _is_dict(main))):
        return None
    clock = _clock(log, leading, kinds)
    for lines in kinds:
        if lines not in leading and _losses(lines, "training_loss"):
            _set_training_loss_apart(lines)
    log.metrics = [each.name for lines in leading for each in lines.layout.fields]
    log.metrics += [
        each.name for lines in kinds if _has_step(lines) and len(lines) > 1 for each in lines.layout.fields
    ]
    log.metrics = [name for name in log.metrics if kind_of(name) == "other"]
    for name in dict.fromkeys(name for lines in kinds for name in lines.columns if name[0] != "#"):
        if holders := _holders(name, leading, kinds):
            if name in _losses(main):
                _refuse_two_readings(name, holders, clock)
            series = _series(name, holders, clock)
            if (
                names.is_count(name)
                and any(name in lines.abbreviated for lines in holders)
                and name != metric
            ):
                continue
            log.series[name] = series
            _add_companion(log, name, holders, series)
    if metric is None and not _losses(main, "training_loss"):
        log.default_metric = "validation_loss"
    chosen = next(iter(names.candidates(list(log.series), metric or log.default_metric)), None)
    if chosen:
        shown = max(_holders(chosen, leading, kinds), key=len)
        log.matched = scrub(shown.example)[:_SHOWN]
        if not _has_step(shown) and shown not in leading:
            log.warnings.append(
                f"The lines of {chosen} have no step, so each takes the step printed before it."
            )
    log.sampling = (
        "interval_mean" if _is_dict(main) and "learning_rate" in log.metrics and _has_step(main) else None
    )
    return log


def _leading_lines(kinds: Sequence[Lines], metric: str | None) -> list[Lines]:
    """The lines of the training curve or, in a log without one, of the validation curve."""
    first_step = min(
        (lines[PLACE][0] for lines in kinds if _has_step(lines) and _losses(lines)), default=np.inf
    )
    stepped = [lines for lines in kinds if _has_step(lines)]
    # A log may begin with the script's source or its settings, where `loss = 0.0` is no measurement.
    others = [
        lines
        for lines in kinds
        if not _has_step(lines)
        and (_is_dict(lines) or any(np.unique(lines[name]).size > 1 for name in _losses(lines)))
        and (lines[PLACE][-1] > first_step or first_step == np.inf)
    ]
    for kind in ("training_loss", "validation_loss"):
        for among in (stepped, others):
            found = [lines for lines in among if _losses(lines, kind)]
            if found:
                return _without_evaluations(found) if among is stepped else _like_the_most(found)
    return [lines for lines in stepped if metric and names.candidates(list(lines.columns), metric)]


def _like_the_most(found: list[Lines]) -> list[Lines]:
    main = max(found, key=len)
    return [
        lines
        for lines in found
        if _losses(lines)[0] in main.columns
        and (_is_dict(lines), EPOCH in lines.columns) == (_is_dict(main), EPOCH in main.columns)
    ]


def _without_evaluations(found: list[Lines]) -> list[Lines]:
    """nanoGPT's `step 0: train loss 9.9, val loss 9.9` is an evaluation, if other lines hold the curve."""
    # A progress bar repeats, with fewer digits, what a line with a named step says.
    named = [lines for lines in found if _step_word(lines) != "count"]
    found = named if any(len(lines) > 1 for lines in named) else found
    plain = [lines for lines in found if not _losses(lines, "validation_loss")]
    main = max(plain if sum(map(len, plain)) > 1 else found, key=len)
    kept = []
    for lines in found:
        same_words = _step_word(lines) == _step_word(main) and _losses(lines)[0] in main.columns
        if (
            lines is main
            or not (_losses(lines, "validation_loss") or len(lines) == 1)
            or (same_words and (not np.isin(lines[STEP], main[STEP]).all() or _is_broken(lines)))
        ):
            kept.append(lines)
    return kept


def _is_broken(lines: Lines) -> bool:
    return not all(np.isfinite(lines[name]).all() for name in _losses(lines))


def _set_training_loss_apart(lines: Lines) -> None:
    for name in _losses(lines, "training_loss"):
        column = lines.columns.pop(name)
        if _losses(lines, "validation_loss"):
            lines.columns[f"{name} at evaluation"] = column


def _holders(name: str, leading: list[Lines], kinds: Sequence[Lines]) -> list[Lines]:
    """The lines that a metric is read from: those with a step of their own, if there are any."""
    holders = [lines for lines in kinds if name in lines.columns]
    is_curve = [lines for lines in holders if lines in leading]
    if is_curve and kind_of(name) != "validation_loss":
        return is_curve
    if stepped := [lines for lines in holders if _has_step(lines)]:
        return stepped
    measured = [lines for lines in holders if lines[name].any() and (len(lines) > 1 or _is_validation(name))]
    return [max(measured, key=len)] if measured and not names.is_count(name) else []


def _is_validation(name: str) -> bool:
    return kind_of(name) == "validation_loss"


def _clock(log: Log, leading: list[Lines], kinds: Sequence[Lines]) -> Series:
    """The step of every line that tells one, by its place in the log."""
    main = max(leading, key=len)
    places, _ = _merged(leading, PLACE)
    if not _has_step(main):
        return _clock_without_steps(log, leading, kinds, places)
    counting = [
        lines
        for lines in kinds
        if _has_step(lines) and (_losses(lines) or _step_word(lines) == _step_word(main))
    ]
    _, steps = _merged(leading, STEP)
    plan_places, plans = _merged([lines for lines in leading if PLANNED in lines.columns], PLANNED)
    epoch_places, in_epoch = _merged([lines for lines in kinds if EPOCH in lines.columns], EPOCH)
    all_places, all_steps = _merged(counting, STEP)
    if in_epoch.size:
        epoch_at = Series(in_epoch, in_epoch, epoch_places).latest_step
        if length := epochs.length(steps, epoch_at(places), plans.max(initial=0)):
            all_steps = epochs.count_on(all_steps, epoch_at(all_places), length)
            log.warnings.append(epochs.COUNTED_ON)
            # The plan is in epochs, and so is left to the comparison of the runs' lengths.
            totals = [lines[EPOCHS][-1] for lines in kinds if EPOCHS in lines.columns]
            plan_places, plans = places[: len(totals[:1])], np.array(totals[:1]) * steps.max()
            plans = plans + (np.array(totals[:1]) - 1) * (length - steps.max())
    changes = np.flatnonzero(np.diff(plans, prepend=0))[:10_000]
    log.statements += [Statement(plan_places[at], planned_steps=plans[at]) for at in changes.tolist()]
    return Series(all_steps, all_steps, all_places)


def _clock_without_steps(log: Log, leading: list[Lines], kinds: Sequence[Lines], places: Floats) -> Series:
    main = max(leading, key=len)
    if not _is_dict(main):
        for role, among in ((EPOCH, leading), (STEP, kinds), (EPOCH, kinds)):
            told_at, counts = _merged([lines for lines in among if role in lines.columns], role)
            clock = Series(counts, counts, told_at)
            if counts.size and np.count_nonzero(np.diff(clock.latest_step(places))) > 0.9 * (places.size - 1):
                log.axis = "epoch" if role == EPOCH else "step"
                if among is kinds:
                    log.warnings.append(
                        f"The loss's lines have no step, so each takes the {log.axis} printed before it."
                    )
                return clock
    numbers = np.arange(1.0, places.size + 1)
    if EPOCH in main.columns:
        _, in_epoch = _merged(leading, EPOCH)
        for at in np.flatnonzero(np.diff(in_epoch) < 0).tolist():
            if in_epoch[at + 1] > in_epoch[0]:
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


def _series(name: str, holders: Sequence[Lines], clock: Series) -> Series:
    places, values = _merged(holders, name)
    steps = clock.latest_step(places)
    assert clock.places is not None
    if not _has_step(holders[0]) and places[0] < clock.places[0]:
        steps = np.where(places < clock.places[0], 0, steps)
    return Series(steps, values, places)


def _refuse_two_readings(name: str, holders: Sequence[Lines], clock: Series) -> None:
    main = max(holders, key=len)
    if not _has_step(main):
        return
    own = _series(name, [main], clock)
    for lines in holders:
        if lines is main:
            continue
        other = _series(name, [lines], clock)
        _, here, there = np.intersect1d(own.steps, other.steps, return_indices=True)
        differ = ~np.isclose(own.values[here], other.values[there], rtol=1e-3) & np.isfinite(
            other.values[there]
        )
        # A restart may change what is printed; two curves are printed in turn.
        in_turn = lines[PLACE][0] < main[PLACE][-1] and main[PLACE][0] < lines[PLACE][-1]
        if in_turn and (2 * differ.sum() > len(lines) or _step_word(lines) != _step_word(main)):
            raise InputError(
                f"two kinds of line could be the curve of {name!r}: {main.example[:_SHOWN]!r} and "
                f"{lines.example[:_SHOWN]!r}"
            )
    again = own.steps[1:] == own.steps[:-1]
    if again.any() and not main.layout.repeats_steps:
        differ = again & (own.values[1:] != own.values[:-1]) & np.isfinite(own.values[1:])
        if 2 * differ.sum() > np.unique(own.steps).size:
            raise InputError(
                f"most steps have several values of {name!r}, as from several ranks or runs, on lines like "
                f"{main.example[:_SHOWN]!r}"
            )


def _add_companion(log: Log, name: str, holders: Sequence[Lines], series: Series) -> None:
    """Short names that mean a guard or the step time only on a step's line."""
    plain = names.plain(name)
    if plain in GRAD_NORMS and not any(map(names.guard_of, log.metrics)):
        log.series["grad_norm"] = series
    elif plain in STEP_TIMES:
        units = {
            "ms" if plain.endswith(" ms") else each.unit
            for lines in holders
            for each in lines.layout.fields
            if each.name == name
        }
        # A bare `time` in seconds is as often the time since the start.
        if len(units) == 1 and (unit := units.pop()) in _SECONDS and (plain, unit) != ("time", "s"):
            log.beside["step_seconds"] = Series(series.steps, series.values * _SECONDS[unit], series.places)


def _merged(kinds: Iterable[Lines], name: str) -> tuple[Floats, Floats]:
    """The places and the values of a column, in the order of writing."""
    pairs = [(lines[PLACE], lines[name]) for lines in kinds] or [(np.empty(0), np.empty(0))]
    places, values = pairs[0] if len(pairs) == 1 else map(np.concatenate, zip(*pairs, strict=True))
    if (places[1:] > places[:-1]).all():
        return places, values
    order = np.argsort(places, kind="stable")
    return places[order], values[order]


def _losses(lines: Lines, kind: str | None = None) -> list[str]:
    return [
        name
        for name in lines.columns
        if kind_of(name) != "other" and kind in (None, kind_of(name)) and not names.is_side_loss(name)
    ]


def _has_step(lines: Lines) -> bool:
    return STEP in lines.columns


def _step_word(lines: Lines) -> str | None:
    return lines.layout.step.name if lines.layout.step else None


def _is_dict(lines: Lines) -> bool:
    return "{'" in lines.example
