"""MLPerf's `:::MLLOG` lines."""

import json
import re
from collections.abc import Iterable
from typing import Any

from twinrun.analysis.curves.run import Kind, LoggedAxis, kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.log import Log, SeriesBuilder
from twinrun.analysis.readers.log_format import LogFormat, StdoutFormat
from twinrun.analysis.readers.tables import cells

NAME = "MLPerf log"
_MARK = re.compile(r':::MLLOG [^\n]{0,200}"key": "(?:train_loss|eval_accuracy|tracked_stats)"')
_WHOLE_LINE = re.compile(r"\}\}\s*$")

_RECORD = re.compile(r":::MLLOG (\{.*)")
_AXES: dict[str, LoggedAxis] = {
    "samples_count": "samples",
    "step": "step",
    "step_num": "step",
    "epoch_num": "epoch",
}
# These benchmarks report their validation loss under this key.
_SCORE = "eval_accuracy"
_SCORED_BY_LOSS = re.compile(r"llama|gpt|deepseek|llm|moe|flux", re.IGNORECASE)


def read(blocks: Iterable[str], metric: str | None) -> Log:
    recorder = SeriesBuilder()
    axis_keys: dict[str, str] = {}
    settings: dict[str, str] = {}
    damaged = 0
    for block in blocks:
        for text in _RECORD.findall(block):
            record = _parse(text)
            if record is None:
                damaged += 1
                continue
            key, value, metadata = record
            place = next((name for name in _AXES if cells.is_plain_number(metadata.get(name))), None)
            if place is None:
                if value is not None and not isinstance(value, dict) and key != "cache_clear":
                    settings[key] = str(value)
                continue
            for name, number in value.items() if isinstance(value, dict) else [(key, value)]:
                if cells.is_plain_number(number) and axis_keys.setdefault(name, place) == place:
                    recorder.add(name, float(metadata[place]), float(number))

    series = recorder.series()
    scored_by_loss = bool(_SCORED_BY_LOSS.search(settings.get("submission_benchmark", "")))
    if scored_by_loss and metric and kind_of(metric) == "validation_loss" and _SCORE in series:
        series[metric], axis_keys[metric] = series.pop(_SCORE), axis_keys[_SCORE]
    chosen = next(iter(names.candidates(list(series), metric)), None)
    place = axis_keys[chosen] if chosen else "samples_count"
    kinds: dict[str, Kind] = {_SCORE: "validation_loss"} if scored_by_loss else {}
    return Log(
        format=NAME,
        series={name: points for name, points in series.items() if axis_keys[name] == place},
        metrics=list(series),
        axis=_AXES[place],
        kinds=kinds,
        settings=settings,
        warnings=[f"{damaged} damaged MLLOG lines were dropped."] if damaged else [],
    )


def _parse(text: str) -> tuple[str, Any, dict[str, Any]] | None:
    try:
        record, _ = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None
    metadata = record.get("metadata")
    return str(record.get("key")), record.get("value"), metadata if isinstance(metadata, dict) else {}


FORMAT = LogFormat(
    "MLPerf logs", output=StdoutFormat(mark=_MARK, hints=(":::MLLOG",), whole_line=_WHOLE_LINE, parse=read)
)
