"""Megatron's standard output, from 2021 on and from its forks."""

import math
import re
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from twinrun.analysis.checks.settings import changed_settings
from twinrun.analysis.curves.run import Floats, kind_of
from twinrun.analysis.readers import bulk, names
from twinrun.analysis.readers.frameworks.megatron_lines import SCALE, LinePattern, is_plain_nan
from twinrun.analysis.readers.log import Log, Series, SeriesBuilder, Statement, choose_metric, name_steps
from twinrun.analysis.readers.log_format import LogFormat, StdoutFormat
from twinrun.errors import InputError
from twinrun.formats.megatron_output import (
    ITERATION,
    LOSS,
    NAN_ABORT,
    Iteration,
    field_name,
    parse_arguments,
    parse_iteration,
    strip_colours,
)

NAME = "Megatron output"
ARGUMENTS_TITLE = "- arguments -"
_WHOLE_LINE = re.compile(r"number of nan iterations: +\d+ \|")

# The closing evaluations say `on validation set` after the step, and use other batches than the curve.
_VALIDATION = re.compile(r"valid(?:ation)?(-\S{1,80})? (?:loss|results) at iteration (\d{1,15}) \|")
_VALIDATION_VALUE = re.compile(r"\| ([^|]{1,120}) value: (nan|inf|\d+\.\d+E[-+]\d+) (?=\|)", re.IGNORECASE)
# Megatron also exits on a signal and at a time limit, which say nothing of how long the run was to be.
_ENDED = re.compile(r"\[(?:exiting program at iteration \d+|after training is done)\] datetime")
_MEMORY = re.compile(r"\(after (\d{1,15}) iterations\) memory \(MB\) \|[^|]*\| max allocated: (\d+\.?\d*) ")
_PEAK_MEMORY = "max allocated memory (MB)"
_PLANNED = re.compile(r"/ *(\d{1,15}) \|")
# Each pattern follows a substring of it, which is much quicker to look for.
_RELEVANT = (
    ("|", re.compile(r"iteration +\d++(?:/ *\d++)? \|")),
    (" ..", re.compile(r" \.\.++ \S")),
    ("arguments --", re.compile("arguments --")),
    ("found ", NAN_ABORT),
    ("] datetime", _ENDED),
    ("memory (MB)", _MEMORY),
)
_COMPANION_FIELDS = {
    "consumed samples": "samples",
    "consumed tokens": "tokens",
    "grad norm": "grad_norm",
    "params norm": "param_norm",
    "elapsed time per iteration (ms)": "step_seconds",
    "elapsed time per iteration (s)": "step_seconds",
}
_MOST_FIELDS = 200
_LONGEST_EXAMPLE = 10_000


def read(blocks: Iterable[str], metric: str | None) -> Log:
    reader = _Reader(metric)
    for block in blocks:
        for piece in bulk.pieces(block, lambda: reader.has_layout):
            reader.read(piece)
    return reader.log()


class _Reader:
    def __init__(self, metric: str | None) -> None:
        self._metric = metric
        self._target = LOSS if metric and kind_of(metric) == "validation_loss" else None
        self._columns = {"step": array("d"), "value": array("d")}
        self._on_other_lines = SeriesBuilder()
        self._field_names: dict[str, None] = {}
        self._settings: dict[str, str] = {}
        self._in_dump = False
        self._changed: dict[str, None] = {}
        self._first_batch_size: float | None = None
        self._previous: Iteration | None = None
        self._gap = 0
        self._notes: dict[str, array[float]] = {}
        self._pattern: LinePattern | None = None
        self._example, self._example_is_nan = "", False
        self._parsed_singly = 0
        self._planned: float | None = None
        self._peaks: dict[float, float] = {}
        self._statements: list[Statement] = []
        self._finite_losses: dict[float, float] = {}

    @property
    def has_layout(self) -> bool:
        return self._pattern is not None

    def _place(self) -> float:
        """Return a place between the last iteration line and the next."""
        return len(self._columns["step"]) - 0.5

    def read(self, block: str) -> None:
        if self._pattern is None:
            self._read_text(block)
        else:
            around, steps, fields = self._pattern.split(block)
            is_nan = self._pattern.is_nan
            taken = 0
            if _is_relevant("".join(around)):
                for index, text in enumerate(around):
                    if _is_relevant(text):
                        self._take(steps, fields, slice(taken, index), is_nan)
                        taken = index
                        self._read_text(text)
            self._take(steps, fields, slice(taken, None), is_nan)
        if self._example and self._parsed_singly > bulk.LEARN_AFTER:
            self._pattern, self._parsed_singly = (
                LinePattern(
                    self._example, self._target or LOSS, _COMPANION_FIELDS, is_nan=self._example_is_nan
                ),
                0,
            )

    def _take(self, steps: Floats, fields: dict[str, Floats], rows: slice, is_nan: bool) -> None:
        steps = steps[rows]
        if not steps.size:
            return
        added = {"step": steps}
        last = {}
        for name, numbers in fields.items():
            values = numbers[rows]
            last[name] = float(values[-1])
            if name == self._target and not is_nan:
                added["value"] = values
            if name in _COMPANION_FIELDS:
                added[_COMPANION_FIELDS[name]] = values / 1000 if name.endswith("(ms)") else values
        self._add_columns(added)
        missing = np.full(len(steps), np.nan)
        for role, column in self._columns.items():
            column.frombytes(added.get(role, missing).tobytes())
        for step in steps[-3:]:
            self._advance(Iteration(int(step), last))

    def _add_columns(self, roles: Iterable[str]) -> None:
        for role in roles:
            if role not in self._columns:
                self._columns[role] = array("d", [math.nan]) * len(self._columns["step"])

    def _read_text(self, text: str) -> None:
        if not _is_relevant(text):
            return
        others: list[str] = []
        for line in strip_colours(text).split("\n"):
            if "|" not in line or not ("iteration" in line and self._read_line(line, others)):
                others.append(line)
        self._read_others(others)

    def _read_line(self, line: str, before: list[str]) -> bool:
        if found := _VALIDATION.search(line):
            for name, value in _VALIDATION_VALUE.findall(line):
                key = f"{field_name(name.strip())} validation{found[1] or ''}"
                self._on_other_lines.add(key, float(found[2]), float(value), self._place())
            return True
        if found := _MEMORY.search(line):
            step = float(found[1])
            self._peaks[step] = max(float(found[2]), self._peaks.get(step, 0))  # Of the ranks that report.
            self._on_other_lines.add(_PEAK_MEMORY, step, self._peaks[step], self._place())
        starts = [mark.start() for mark in ITERATION.finditer(line)]
        if starts and before:
            self._read_others(before)
            before.clear()
        # Ranks that print at once can share a line.
        for start, end in zip(starts, [*starts[1:], None], strict=False):
            if iteration := parse_iteration(line[start:end]):
                self._record(iteration, line[start:end])
        return bool(starts)

    def _read_others(self, lines: list[str]) -> None:
        text = "\n".join(lines)
        if self._in_dump or " .." in text or "arguments --" in text:
            arguments = parse_arguments(("arguments --\n" if self._in_dump else "") + text)
            if "arguments --" in text:
                self._in_dump = "end of" not in text.rpartition("arguments --")[0][-40:]
            if self._previous:
                self._changed |= dict.fromkeys(changed_settings(self._settings, arguments))
            self._settings |= arguments
            if arguments:
                self._statements.append(Statement(self._place(), settings=arguments))
        if _ENDED.search(text):
            self._statements.append(Statement(self._place(), ended=True))
        if NAN_ABORT.search(text):
            # On the grid, so that a later attempt which gets past this point replaces it.
            interval = self._interval()
            step = ((self._previous.step if self._previous else 0) // interval + 1) * interval
            self._append({"step": step, "value": math.nan, **self._counts_at(step)})
            self._note("Megatron's own check found a NaN or Inf and stopped the run, by {}.", step)

    def _counts_at(self, step: int) -> dict[str, float]:
        """Carry the axes on to a step that has no line, at the run's mean rate."""
        steps = self._columns["step"]
        return {
            role: self._columns[role][-1] * step / steps[-1]
            for role in ("samples", "tokens")
            if role in self._columns and steps[-1]
        }

    def _record(self, line: Iteration, text: str) -> None:
        self._parsed_singly += 1
        if (planned := _PLANNED.search(text)) and float(planned[1]) != self._planned:
            self._planned, self._pattern = float(planned[1]), None
            self._statements.append(Statement(self._place(), planned_steps=self._planned))
        if len(self._field_names) < _MOST_FIELDS:
            self._field_names |= dict.fromkeys(line.fields)
        self._first_batch_size = self._first_batch_size or line.fields.get("global batch size")
        if self._target is None and (found := names.candidates(list(line.fields), self._metric)):
            self._target = choose_metric(found, list(line.fields), self._metric, "This Megatron log")
        if self._target is None and LOSS in line.fields:
            self._target = LOSS  # The line lacks the metric; read on at full speed, to list the choices.
        previous, earlier_gap = self._previous, self._gap
        self._advance(line)
        # After a hole in the log the gap is no interval, so trust the shorter of two.
        interval = min(self._interval(), self._gap or 1, earlier_gap or math.inf)
        value = line.loss(self._target or LOSS, int(interval))
        if self._target and kind_of(self._target) == "other":
            value = line.fields.get(self._target)
        elif value is None:
            cause = "The line is cut off before its loss" if line.cut_off else "Every step was skipped"
            self._note(cause + " at {}, so there is no loss to use.", line.step)
        elif math.isnan(value) and previous and self._is_uncounted_overflow(line, previous):
            self._note(
                "The loss is missing at {}, which the loss scaler skipped. Check for a NaN.", line.step
            )
            value = None
        printed = line.fields.get(self._target or LOSS, math.nan)
        if value is not None and math.isnan(value):
            self._finite_losses.pop(line.step, None)
            if math.isfinite(printed) and not line.fields.get("number of nan iterations"):
                self._finite_losses[line.step] = printed
        if value is None or (self._target is None and not math.isnan(value)):
            return
        beside = {
            role: number for role, number in line.metrics().items() if role in _COMPANION_FIELDS.values()
        }
        self._append({"step": line.step, "value": value, **beside})
        is_nan = (
            math.isnan(value)
            and is_plain_nan(line, self._target or LOSS)
            and kind_of(self._target or LOSS) != "other"
        )
        if (
            (is_nan or math.isfinite(value))
            and text.count("|") < _MOST_FIELDS
            and len(text) < _LONGEST_EXAMPLE
        ):
            self._example, self._example_is_nan = text, is_nan

    def _is_uncounted_overflow(self, line: Iteration, previous: Iteration) -> bool:
        """Detect a step that Megatron-DeepSpeed skipped: it lowers the scale and repeats the grad norm."""
        return (
            (self._target or LOSS) in previous.fields
            and not line.skipped
            and line.fields.get(SCALE, math.inf) < previous.fields.get(SCALE, 0)
            and line.fields.get("grad norm", math.nan) == previous.fields.get("grad norm")
        )

    def _advance(self, line: Iteration) -> None:
        if self._previous and line.step > self._previous.step:
            self._gap = line.step - self._previous.step
        self._previous = line

    def _interval(self) -> int:
        declared = self._settings.get("log_interval", "")
        return max(int(declared) if declared.isdecimal() and len(declared) < 10 else self._gap, 1)

    def _append(self, row: dict[str, float]) -> None:
        self._add_columns(row)
        for role, column in self._columns.items():
            column.append(row.get(role, math.nan))

    def _note(self, message: str, step: int) -> None:
        self._notes.setdefault(message, array("d")).append(step)

    def log(self) -> Log:
        columns = {role: np.frombuffer(column) for role, column in self._columns.items()}
        steps, values = columns.pop("step"), columns.pop("value")
        series = {role: Series(steps, column) for role, column in columns.items()}
        warnings = [message.format(name_steps(at)) for message, at in self._notes.items()]
        if self._changed:
            warnings.append(f"The arguments change at a restart: {', '.join(self._changed)}.")
        settings = dict(self._settings)
        samples = columns.get("samples")
        if samples is not None and samples[-1] == steps[-1] * (self._first_batch_size or math.nan):
            settings.setdefault("global_batch_size", f"{self._first_batch_size:.0f}")
        target = self._target or LOSS
        return Log(
            format=NAME,
            series={target: Series(steps, values), **self._on_other_lines.series()},
            companions=series,
            metrics=list(self._field_names),
            sampling="single_step" if self._settings.get("log_interval") == "1" else "interval_mean",
            digits=7,
            statements=self._statements,
            finite_losses=self._finite_losses,
            settings=settings,
            warnings=warnings,
        )


def _is_relevant(text: str) -> bool:
    return any(hint in text and pattern.search(text) for hint, pattern in _RELEVANT)


def with_arguments_shared(logs: list[Log]) -> list[Log]:
    """Join the log of Megatron's first rank, which has the arguments, to that of its last."""
    without_lines = [log for log in logs if log.format == NAME and not _has_lines(log)]
    for arguments in without_lines:
        folder = Path(arguments.location).parent
        near = [log for log in logs if log.format == NAME and Path(log.location).parent == folder]
        takers = [log for log in near if _has_lines(log) and len(log.settings) < 2]
        if len(near) != 2 or not takers:
            raise InputError(
                f"{arguments.name} holds Megatron's arguments but no iteration line. The last rank prints "
                "the losses: give its log too, from the same folder. If the run never started, leave it out."
            )
        takers[0].settings |= arguments.settings
        takers[0].ended_on_purpose |= arguments.ended_on_purpose
        takers[0].warnings.append(f"Its arguments are taken from {arguments.name}.")
    return [log for log in logs if not any(log is arguments for arguments in without_lines)]


def _has_lines(log: Log) -> bool:
    return bool(log.metrics) or any(
        series.steps.size for name, series in log.series.items() if name != _PEAK_MEMORY
    )


OUTPUT = StdoutFormat(mark=ITERATION, hints=("iteration ",), whole_line=_WHOLE_LINE, parse=read)
FORMAT = LogFormat("Megatron's standard output", output=OUTPUT)
