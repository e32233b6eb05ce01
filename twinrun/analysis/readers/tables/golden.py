"""The golden values of Megatron's functional tests, and of Megatron-Bridge, MindSpeed and FlagScale."""

import math
from typing import Any

from twinrun.analysis.curves.run import kind_of
from twinrun.analysis.readers.log import NUMBERED, Log, SeriesBuilder
from twinrun.analysis.readers.tables import cells
from twinrun.errors import InputError


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and any(map(_is_metric, document.values()))


def read(document: dict[str, Any], label: str) -> Log:
    recorder = SeriesBuilder()
    warnings = set()
    for name, entry in document.items():
        if not _is_metric(entry):
            continue
        values = entry["values"]
        try:
            if isinstance(values, list) and not entry.keys() & {"start_step", "step_interval"}:
                warnings.add(NUMBERED)
                points = [(float(step), value) for step, value in enumerate(values, 1)]
            elif isinstance(values, list):
                warnings.add("These golden values count steps from 0, so step N is Megatron's iteration N+1.")
                start, interval = float(entry["start_step"]), float(entry["step_interval"])
                points = [(start + index * interval, value) for index, value in enumerate(values)]
            else:
                points = sorted(((float(step), value) for step, value in values.items()), key=lambda p: p[0])
            for step, value in points:
                # The string marks a step that was not logged; a real NaN is a bare NaN or null.
                if value != "nan":
                    recorder.add(name.rstrip(": "), step, math.nan if value is None else float(value))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{label} has damaged golden values under {name!r}: {error!r:.200}") from None
    return Log(
        format="Megatron golden values",
        series=recorder.series(),
        sampling="single_step",
        warnings=[*warnings],
    )


def read_plain(document: Any, metric: str | None, label: str) -> list[Log]:
    """Read `{"0": {"lm loss": 8.1}}` or `{"lm loss": [8.1]}`, and return no logs for another shape."""
    if not isinstance(document, dict):
        return []
    entries: dict[str, Any] = {}
    for key, entry in document.items():
        if key.isdecimal() and isinstance(entry, dict):
            for name, value in entry.items():
                entries.setdefault(name, {"values": {}})["values"][key] = value
        elif isinstance(entry, list) or (isinstance(entry, dict) and all(map(str.isdecimal, entry))):
            entries[key] = {"values": entry}
    numeric = {
        name: entry
        for name, entry in entries.items()
        if _holds_numbers(entry["values"]) or kind_of(name) != "other"
    }
    if not any(kind_of(name) != "other" or name == metric for name in numeric):
        return []
    log = read(numeric, label)
    log.format, log.sampling = "golden values", None
    return [log]


def _holds_numbers(values: list[Any] | dict[str, Any]) -> bool:
    listed = values.values() if isinstance(values, dict) else values
    return all(value is None or cells.is_plain_number(value) for value in listed)


def _is_metric(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("values"), list | dict)
