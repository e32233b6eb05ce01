"""Lines that any training loop prints, with a step and a loss: which of them are which curve."""

import re
from collections.abc import Sequence

import numpy as np

from twinrun.analysis.curves.run import kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.files import LogFile
from twinrun.analysis.readers.log import Log, Series, Statement
from twinrun.analysis.readers.printouts import closing_lines, printed_steps
from twinrun.analysis.readers.printouts.printed_lines import (
    EPOCH,
    GRAD_NORMS,
    PLACE,
    STEP,
    STEP_TIMES,
    Collector,
    Lines,
    merged,
)
from twinrun.errors import InputError
from twinrun.secrets import scrub

NAME = "printed lines"
_ADVICE = r"Say which lines to read with --pattern, as in 'step (?P<step>\d+) loss (?P<loss>\S+)'."
_SECONDS = {"ms": 1e-3, "s": 1.0, "sec": 1.0}
_SHOWN = 200
_JSON = re.compile(r'[\[{ ]*"')


def read(file: LogFile, metric: str | None, *, must_have_steps: bool = False) -> list[Log]:
    """No logs where no line has a loss. `must_have_steps` is for a file that began like a table or JSON."""
    collector, tail = Collector(metric), ""
    try:
        for block in file.blocks():
            collector.read(block)
            tail = (tail + block[-closing_lines.TAIL :])[-closing_lines.TAIL :]
        log = _log([lines for lines in collector.kinds.values() if len(lines)], metric, must_have_steps)
    except InputError as error:
        if str(error).startswith(str(file.path)):  # The file's own limits, which no pattern lifts.
            raise
        raise InputError(f"{file.path}: {scrub(str(error))}. {_ADVICE}") from None
    if log is None:
        return []
    log.warnings += sorted(collector.warnings)
    closing_lines.apply(log, tail)
    return [log]


def _log(kinds: list[Lines], metric: str | None, must_have_steps: bool) -> Log | None:
    log = Log(format=NAME, series={})
    # Hugging Face's closing summary has the mean loss of the whole run, which is no point of its curve.
    summaries = [lines for lines in kinds if "train_runtime" in lines.columns]
    log.statements = [Statement(place, ended=True) for lines in summaries for place in lines[PLACE].tolist()]
    kinds = [lines for lines in kinds if "train_runtime" not in lines.columns]
    leading = _leading_lines(kinds, metric)
    if not leading:
        return None
    main = max(leading, key=len)
    if must_have_steps and (_JSON.match(main.example) or not (main.has_step or main.is_dict)):
        return None
    if _JSON.match(main.example) and not main.has_step:  # A damaged document, one member a line.
        return None
    clock = printed_steps.clock(log, leading, kinds)
    for lines in kinds:
        if lines not in leading and lines.losses("training_loss"):
            _set_training_loss_apart(lines)
    log.metrics = [each.name for lines in leading for each in lines.layout.fields]
    log.metrics += [
        each.name for lines in kinds if lines.has_step and len(lines) > 1 for each in lines.layout.fields
    ]
    log.metrics = [name for name in log.metrics if kind_of(name) == "other"]
    for name in dict.fromkeys(name for lines in kinds for name in lines.columns if name[0] != "#"):
        if holders := _holders(name, leading, kinds):
            if name in main.losses():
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
    if metric is None and not main.losses("training_loss"):
        log.default_metric = "validation_loss"
    chosen = next(iter(names.candidates(list(log.series), metric or log.default_metric)), None)
    if chosen:
        shown = max(_holders(chosen, leading, kinds), key=len)
        log.matched = scrub(shown.example)[:_SHOWN]
        if not shown.has_step and shown not in leading:
            log.warnings.append(
                f"The lines of {chosen} have no step, so each takes the step printed before it."
            )
    log.sampling = (
        "interval_mean" if main.is_dict and "learning_rate" in log.metrics and main.has_step else None
    )
    return log


def _leading_lines(kinds: Sequence[Lines], metric: str | None) -> list[Lines]:
    """The lines of the training curve or, in a log without one, of the validation curve."""
    first_step = min(
        (lines[PLACE][0] for lines in kinds if lines.has_step and lines.losses()), default=np.inf
    )
    stepped = [lines for lines in kinds if lines.has_step]
    # A log may begin with the script's source or its settings, where `loss = 0.0` is no measurement.
    others = [
        lines
        for lines in kinds
        if not lines.has_step
        and (lines.is_dict or any(np.unique(lines[name]).size > 1 for name in lines.losses()))
        and (lines[PLACE][-1] > first_step or first_step == np.inf)
    ]
    for kind in ("training_loss", "validation_loss"):
        for among in (stepped, others):
            found = [lines for lines in among if lines.losses(kind)]
            if found:
                return _without_evaluations(found) if among is stepped else _like_the_most(found)
    return [lines for lines in stepped if metric and names.candidates(list(lines.columns), metric)]


def _like_the_most(found: list[Lines]) -> list[Lines]:
    main = max(found, key=len)
    return [
        lines
        for lines in found
        if lines.losses()[0] in main.columns
        and (lines.is_dict, EPOCH in lines.columns) == (main.is_dict, EPOCH in main.columns)
    ]


def _without_evaluations(found: list[Lines]) -> list[Lines]:
    """nanoGPT's `step 0: train loss 9.9, val loss 9.9` is an evaluation, if other lines hold the curve."""
    # A progress bar repeats, with fewer digits, what a line with a named step says.
    named = [lines for lines in found if lines.step_word != "count"]
    found = named if any(len(lines) > 1 for lines in named) else found
    plain = [lines for lines in found if not lines.losses("validation_loss")]
    main = max(plain if sum(map(len, plain)) > 1 else found, key=len)
    kept = []
    for lines in found:
        same_words = lines.step_word == main.step_word and lines.losses()[0] in main.columns
        if (
            lines is main
            or not (lines.losses("validation_loss") or len(lines) == 1)
            or (same_words and (not np.isin(lines[STEP], main[STEP]).all() or _is_broken(lines)))
        ):
            kept.append(lines)
    return kept


def _is_broken(lines: Lines) -> bool:
    return not all(np.isfinite(lines[name]).all() for name in lines.losses())


def _set_training_loss_apart(lines: Lines) -> None:
    for name in lines.losses("training_loss"):
        column = lines.columns.pop(name)
        if lines.losses("validation_loss"):
            lines.columns[f"{name} at evaluation"] = column


def _holders(name: str, leading: list[Lines], kinds: Sequence[Lines]) -> list[Lines]:
    """The lines that a metric is read from: those with a step of their own, if there are any."""
    holders = [lines for lines in kinds if name in lines.columns]
    is_curve = [lines for lines in holders if lines in leading]
    if is_curve and kind_of(name) != "validation_loss":
        return is_curve
    if stepped := [lines for lines in holders if lines.has_step]:
        # A lone line that counts under another word is a remark, and no point of the curve.
        word = max(stepped, key=len).step_word
        return [lines for lines in stepped if lines.step_word == word or len(lines) > 1]
    measured = [lines for lines in holders if lines[name].any() and (len(lines) > 1 or _is_validation(name))]
    return [max(measured, key=len)] if measured and not names.is_count(name) else []


def _is_validation(name: str) -> bool:
    return kind_of(name) == "validation_loss"


def _series(name: str, holders: Sequence[Lines], clock: Series) -> Series:
    places, values = merged(holders, name)
    steps = clock.latest_step(places)
    assert clock.places is not None
    if not holders[0].has_step and places[0] < clock.places[0]:
        steps = np.where(places < clock.places[0], 0, steps)
    return Series(steps, values, places)


def _refuse_two_readings(name: str, holders: Sequence[Lines], clock: Series) -> None:
    main = max(holders, key=len)
    if not main.has_step:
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
        if in_turn and (2 * differ.sum() > len(lines) or lines.step_word != main.step_word):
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
            log.companions["step_seconds"] = Series(
                series.steps, series.values * _SECONDS[unit], series.places
            )
