"""Reads the lines that any training loop prints, with a step and a loss."""

import contextlib
import re
from collections.abc import Mapping, Sequence

import numpy as np

from twinrun.analysis.curves.run import kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.files import LogFile
from twinrun.analysis.readers.log import PATTERN_ADVICE, Log, NoCurveError, Series, Statement
from twinrun.analysis.readers.printouts import bars, closing_lines, counters, curve_lines
from twinrun.analysis.readers.printouts.collector import GRAD_NORMS, STEP_TIMES, Collector, Unparsed
from twinrun.analysis.readers.printouts.curve_lines import Curve
from twinrun.analysis.readers.printouts.line_layout import STEP
from twinrun.analysis.readers.printouts.lines import PLACE, Lines, merged
from twinrun.errors import InputError
from twinrun.secrets import scrub

NAME = "printed lines"
_SECONDS = {"ms": 1e-3, "s": 1.0, "sec": 1.0}
_JSON = re.compile(r"""[\[{ ]*"|'""")
_SUMMARY = "train_runtime"
"""Hugging Face's closing summary has this, and the whole run's mean loss, which is no point of its curve."""
_MOST_STAGES = 20


def read(file: LogFile, metric: str | None, *, must_have_steps: bool = False) -> list[Log]:
    """Return one log for each job that words its lines in its own way, or none if no line has a loss.

    `must_have_steps` is for a file that began like a table or JSON.
    """
    collector, tail = Collector(metric), ""
    try:
        for block in file.blocks():
            collector.read(block)
            tail = (tail + block[-closing_lines.TAIL :])[-closing_lines.TAIL :]
        with np.errstate(all="ignore"):
            logs = _logs(collector, metric, must_have_steps)
    except InputError as error:
        if str(error).startswith(str(file.path)):  # The file's own limits, which no pattern lifts.
            raise
        advice = "" if isinstance(error, NoCurveError) else f" {PATTERN_ADVICE}"
        raise type(error)(f"{file.path}: {scrub(str(error))}.{advice}") from None
    if logs:
        closing_lines.apply(logs[-1], tail)
    return logs


def _logs(collector: Collector, metric: str | None, must_have_steps: bool) -> list[Log]:
    kinds, warnings = collector.kinds(), sorted(collector.warnings)
    ends = [place for lines in kinds if _SUMMARY in lines.columns for place in lines[PLACE].tolist()]
    kinds = [counters.with_finite_counters(lines) for lines in kinds if _SUMMARY not in lines.columns]
    kinds = list(map(counters.with_moving_step, kinds))
    counters.add_epochs(kinds)
    stages = _stages(bars.as_points(kinds, warnings), metric, _MOST_STAGES)
    if not stages:
        for lines in collector.unparsed.values():
            if lines.is_bar:  # Rich wraps its bar, and writes only the last state to a file.
                raise NoCurveError(curve_lines.last_state_only(lines.example))
    logs = []
    for curve, stage_lines in stages:
        main = curve.main
        is_json = bool(_JSON.match(main.example))  # Members of a damaged or a pretty-printed document.
        if (is_json and (must_have_steps or not main.has_step)) or (
            must_have_steps and not (main.has_step or main.is_dict)
        ):
            return []
        log = Log(format=NAME, series={}, warnings=list(warnings))
        log.statements = [Statement(place, ended=True) for place in ends]
        _fill(log, curve, stage_lines, metric, collector.unparsed if stage_lines is stages[-1][1] else {})
        logs.append(log)
    return logs


def _stages(kinds: list[Lines], metric: str | None, most: int) -> list[tuple[Curve, list[Lines]]]:
    """Split the log where the wording of its curve changes, and return each part's curve and lines."""
    if not (curve := curve_lines.choose(kinds, metric)):
        return []
    if (cut := curve_lines.next_stage(curve, kinds)) is None:
        return [(curve, kinds)]
    if most == 1:
        raise InputError(f"the wording of its loss lines changes more than the limit of {_MOST_STAGES} times")
    earlier = [taken for lines in kinds if len(taken := lines.take(lines[PLACE] < cut))]
    later = [taken for lines in kinds if len(taken := lines.take(lines[PLACE] >= cut))]
    stages = []
    for part in (earlier, later):
        with contextlib.suppress(NoCurveError):  # Results can stand before or after a training.
            stages += _stages(part, metric, most - 1)
    return stages


def _fill(
    log: Log, chosen: Curve, kinds: list[Lines], metric: str | None, unparsed: Mapping[str, Unparsed]
) -> None:
    main = chosen.main
    others = [_without_curves_loss(lines, chosen) for lines in kinds if lines not in chosen.kinds]
    on_axis, others = counters.on_one_axis(log, chosen.kinds, others, chosen.loss)
    curve = Curve(on_axis, chosen.loss)
    if main.has_step:
        curve_lines.refuse_two_readings(curve)
    curve_lines.refuse_unused_lines(curve, others, unparsed)
    if curve.main.step_word is None and log.axis == "step":  # A missing line would shift all later numbers.
        log.warnings += [
            f"Lines like {scrub(lines.shown)!r} are worded otherwise than the curve's, and are left out."
            for lines in chosen.unlike[:1]
        ]
    listing = [*curve.kinds, *(lines for lines in others if lines.step_word and len(lines) > 1)]
    log.metrics = [
        field.name for lines in listing for field in lines.layout.fields if kind_of(field.name) == "other"
    ]
    for name in dict.fromkeys(
        name for lines in (*curve.kinds, *others) for name in lines.columns if name[0] != "#"
    ):
        holders = _holders(name, curve, others)
        if not holders or (
            names.is_count(name) and name != metric and any(name in lines.abbreviated for lines in holders)
        ):
            continue
        places, steps, values = merged(holders, STEP, name)
        log.series[name] = Series(steps, values, places)
        _add_companion(log, name, holders)
    if kind_of(curve.loss) == "training_loss":
        log.training_losses = _training_losses(log, curve)
    elif metric is None:
        log.default_metric = "validation_loss"
    if shown := next(iter(log.candidates(metric)), None):
        holder = max(_holders(shown, curve, others) or curve.kinds, key=len)
        log.matched = scrub(holder.example)[: len(holder.shown)]
        if not holder.step_word and holder not in curve.kinds and log.axis == "step":
            log.warnings.append(
                f"The lines of {shown} have no step, so each takes the step printed before it."
            )
    if main.is_dict and "learning_rate" in log.metrics and main.has_step:
        log.sampling = "interval_mean"


def _training_losses(log: Log, curve: Curve) -> list[str]:
    """Name the losses between which the user must choose. One that is printed far less often is a summary."""
    frequent = [name for name, series in log.series.items() if 1.5 * series.steps.size > len(curve)]
    return names.candidates(frequent, None)


def _without_curves_loss(lines: Lines, curve: Curve) -> Lines:
    """Rename the training losses on an evaluation's line, and drop the curve's loss from any other."""
    if kind_of(curve.loss) != "training_loss":
        return lines
    renamed = lines.losses("training_loss") if lines.losses("validation_loss") else []
    stripped = lines.without(curve.loss, *renamed)
    stripped.columns |= {f"{name} at evaluation": lines[name] for name in renamed}
    return stripped


def _holders(name: str, curve: Curve, others: Sequence[Lines]) -> list[Lines]:
    """Return the lines that a metric is read from: those with a step of their own, if there are any."""
    on_curve = [lines for lines in curve.kinds if name in lines.columns]
    if on_curve and kind_of(name) != "validation_loss":
        return on_curve
    holders = [lines for lines in others if name in lines.columns]
    if stepped := on_curve + [lines for lines in holders if lines.step_word]:
        # A lone line that counts under another word is a remark, and no point of the curve.
        word = max(stepped, key=len).step_word
        return [lines for lines in stepped if lines.step_word == word or len(lines) > 1]
    is_validation = kind_of(name) == "validation_loss"
    measured = [lines for lines in holders if np.any(lines[name]) and (len(lines) > 1 or is_validation)]
    return [max(measured, key=len)] if measured and not names.is_count(name) else []


def _add_companion(log: Log, name: str, holders: Sequence[Lines]) -> None:
    """Take up the short names that mean a guard or the step time only on a step's line."""
    plain, series = names.plain(name), log.series[name]
    if plain in GRAD_NORMS and not any(map(names.guard_of, log.metrics)):
        log.series["grad_norm"] = series
    elif plain in STEP_TIMES:
        units = {
            "ms" if plain.endswith(" ms") else field.unit
            for lines in holders
            for field in lines.layout.fields
            if field.name == name
        }
        # A bare `time` in seconds is as often the time since the start.
        if len(units) == 1 and (unit := units.pop()) in _SECONDS and (plain, unit) != ("time", "s"):
            log.companions["step_seconds"] = Series(
                series.steps, series.values * _SECONDS[unit], series.places
            )
