"""The golden values of Megatron's functional tests."""

import math
from typing import Any

from twinrun.analysis.readers.log import Log, Recorder
from twinrun.errors import InputError


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and any(map(_is_metric, document.values()))


def read(document: dict[str, Any], label: str) -> Log:
    recorder = Recorder()
    warnings = set()
    for name, entry in document.items():
        if not _is_metric(entry):
            continue
        values = entry["values"]
        try:
            if isinstance(values, list):
                warnings.add("These golden values count steps from 0, so step N is Megatron's iteration N+1.")
                start, interval = float(entry["start_step"]), float(entry["step_interval"])
                points = [(start + index * interval, value) for index, value in enumerate(values)]
            else:
                points = sorted(((float(step), value) for step, value in values.items()), key=lambda p: p[0])
            for step, value in points:
                # The string marks a step that was not logged; a real NaN is a bare NaN or null.
                if value != "nan":
                    recorder.add(name, step, math.nan if value is None else float(value))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{label} has damaged golden values under {name!r}: {error!r:.200}") from None
    return Log(
        format="Megatron golden values",
        series=recorder.series(),
        sampling="single_step",
        warnings=[*warnings],
    )


def _is_metric(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("values"), list | dict)
