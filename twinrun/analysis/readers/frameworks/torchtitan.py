"""torchtitan's standard output."""

import re
from array import array
from collections.abc import Iterable

import numpy as np

from twinrun.analysis.readers import names
from twinrun.analysis.readers.log import Log, Series, SeriesBuilder, Statement, refuse_unread_lines
from twinrun.analysis.readers.log_format import LogFormat, StdoutFormat
from twinrun.analysis.readers.printouts import line_layout
from twinrun.formats.megatron_output import strip_colours

NAME = "torchtitan output"
_GAP = r"(?: |\x1b\[[0-9;]*+m)++"
_NUMBER = r" *+(-?(?:\d++\.\d++|nan|inf))(?![\w.])"
_MARK = re.compile(rf"step: *+(\d{{1,15}}){_GAP}loss:{_NUMBER}(?:{_GAP}grad_norm:{_NUMBER})?{_GAP}memory:")

_TRAINING = re.compile(_MARK.pattern.replace("step:", "step:(?<!validate step:)", 1))
_VALIDATION = re.compile(f"validate {_MARK.pattern}")
_LOOKS_ALIKE = re.compile(rf"step:(?<!validate step:) *+\d++{_GAP}loss:[^\n]*+")
_COMPLETED = "Training completed"
_LONGEST_LINE = 5000
_START_UP = {
    "Trainer is initialized": {
        "local_batch_size": r"local batch size (\d+)",
        "global_batch_size": r"global batch size (\d+)",
        "seq_len": r"(?:sequence|maximum context) length (\d+)",
        "tokens_per_step": r" (\d{1,15}) tokens per train step",
        "steps": r"total steps (\d+)",
        "warmup_steps": r"\(warmup (\d+)\)",
    },
    "Building ": {"flavor": r"Building (\w{1,80} [\w.-]{1,80})(?: with \S|\n)(?<!mesh with \S)"},
    "Preparing ": {"dataset": r"Preparing (\S{1,200}) dataset from"},
}


def read(blocks: Iterable[str], metric: str | None) -> Log:
    steps, losses, norms = array("d"), array("d"), array("d")
    others = SeriesBuilder()
    settings: dict[str, str] = {}
    statements = []
    printed: list[str] = []
    unread, example, ends_unread = 0, "", False
    for block in blocks:
        parts = _TRAINING.split(block)
        around, first = parts[::4], len(steps)
        if len(around) > 1 and not printed:
            printed = list(_rest_of_line(around[1]))
        between = "".join(around)
        if "loss:" in between and (alike := _LOOKS_ALIKE.findall(between)):
            unread, example = unread + len(alike), alike[-1]
        ends_unread = bool(_LOOKS_ALIKE.search(around[-1])) or (ends_unread and len(around) == 1)
        for name in names.candidates(printed, metric) if metric else ():
            for index, text in enumerate(around[1:]):
                if (value := _rest_of_line(text).get(name)) is not None:
                    others.add(name, float(parts[1 + 4 * index]), value, first + index)
        for index, text in enumerate(around) if _is_relevant(between) else ():
            if _is_relevant(text):
                place = first + index - 0.5
                stated = _settings(text)
                settings |= stated
                planned, ended = float(stated.get("steps", 0)) or None, _COMPLETED in text
                if stated or ended:
                    statements.append(Statement(place, planned, ended, stated))
                for step, loss, _ in _VALIDATION.findall(text):
                    others.add("validation loss", float(step), float(loss), place)
        steps.frombytes(np.array(parts[1::4], dtype=np.float64).tobytes())
        losses.frombytes(np.array(parts[2::4], dtype=np.float64).tobytes())
        norms.frombytes(np.array([norm or "0" for norm in parts[3::4]], dtype=np.float64).tobytes())

    refuse_unread_lines(unread, len(steps), strip_colours(example), at_the_end=ends_unread)
    axis = np.frombuffer(steps)
    series = {"loss": Series(axis, np.frombuffer(losses)), **others.series()}
    if np.frombuffer(norms).any():
        series["grad_norm"] = Series(axis, np.frombuffer(norms))
    batch = float(settings.get("global_batch_size", 0))
    per_step = {
        "samples": batch,
        "tokens": float(settings.get("tokens_per_step", 0)) or batch * float(settings.get("seq_len", 0)),
    }
    beside = {role: Series(axis, axis * count) for role, count in per_step.items() if count}
    return Log(
        format=NAME,
        series=series,
        companions=beside,
        sampling="single_step",
        settings=settings,
        metrics=printed,
        statements=statements,
    )


def _rest_of_line(text: str) -> dict[str, float]:
    """Parse the numbers from `memory:` on, where _MARK ends."""
    return line_layout.fields_of("memory:" + strip_colours(text[:_LONGEST_LINE].partition("\n")[0]))


def _is_relevant(text: str) -> bool:
    return any(marker in text for marker in ("validate ", _COMPLETED, *_START_UP))


def _settings(block: str) -> dict[str, str]:
    text = strip_colours(block)
    return {
        name: found[1]
        for marker, patterns in _START_UP.items()
        if marker in text
        for name, pattern in patterns.items()
        if (found := re.search(pattern, text))
    }


FORMAT = LogFormat(
    "torchtitan's standard output",
    output=StdoutFormat(mark=_MARK, hints=("memory:",), whole_line=_MARK, parse=read),
)
