"""Add a night to a history, and say where the recipe stands."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from twinrun.analysis import history
from twinrun.analysis.curves.run import Run
from twinrun.analysis.curves.scale import percent
from twinrun.analysis.curves.window import parse_window
from twinrun.analysis.history import Entry, History
from twinrun.analysis.stats.control_chart import LEARNING_NIGHTS, Reading
from twinrun.analysis.stats.floor import FLOOR_FILE
from twinrun.errors import InputError
from twinrun.formats.stored_files import with_json_numbers, write_whole
from twinrun.wording import amount

CHART_FILE = "history.png"
_LOCK_FILE, _LOCK_SECONDS = ".lock", 600


def track(
    folder: Path, run: Run | None, *, accept: bool = False, window: str | None = None
) -> dict[str, Any]:
    """The result as JSON. With no run, it is about the latest night. The first night fixes the window."""
    if not history.exists(folder):
        if run is None:
            raise InputError(f"{folder} holds no history. Start one with `twinrun track {folder} RUN`.")
        if folder.is_file():
            raise InputError(f"{folder} is a file. Give the history's folder first, and then the run.")
        if (folder / FLOOR_FILE).exists() and not history.exists(folder):
            raise InputError(f"A history would replace {folder / FLOOR_FILE}. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
    # Imported before the lock is taken, since matplotlib is slow to load.
    from twinrun.report.history_chart import history_figure

    try:
        with FileLock(folder / _LOCK_FILE, timeout=_LOCK_SECONDS):
            before = _opened(folder, run, window)
            if run is None:
                at = len(before.nights) - 1
                after = before.accepting(at) if accept else before
            else:
                after = before.with_run(run, accept=accept)
                at = after.place_of(run) or 0
            history.save(after, folder)
            result = _result(after, at, run, known=run is not None and at < len(before.nights))
            write_whole(folder / CHART_FILE, history_figure(result))
    except Timeout:
        raise InputError(
            f"Another `twinrun track` has held {folder} for {_LOCK_SECONDS} s. Try again."
        ) from None
    return result


def _opened(folder: Path, run: Run | None, window: str | None) -> History:
    if run is not None and not history.exists(folder):
        return History(metric=run.metric, window=parse_window(window).text)
    stored = history.load(folder)
    if not stored.nights:
        raise InputError(f"{folder / history.HISTORY_FILE} holds no nights. Move it away and start again.")
    if window is not None and parse_window(window) != parse_window(stored.window):
        raise InputError(f"This history is over {stored.window}, not {window}. Give another folder for that.")
    return stored


def _result(kept: History, at: int, run: Run | None, *, known: bool) -> dict[str, Any]:
    readings = kept.readings()
    nights = [_night(entry, reading) for entry, reading in zip(kept.nights, readings, strict=True)]
    warnings = [f"{run.name}: {warning}" for warning in run.warnings] if run else []
    if known:
        warnings.append(f"This curve is already night {at + 1}, {nights[at]['name']!r}, and counts once.")
    result: dict[str, Any] = plain(
        {
            "state": readings[at].state,
            "reason": " ".join(_reason(kept.nights[at], readings[at], kept.metric)),
            "metric": kept.metric,
            "window": kept.window,
            "night": at + 1,
            "delta_pct": nights[at]["delta_pct"],
            "warnings": warnings,
            "nights": nights,
        }
    )
    return result


def _night(entry: Entry, reading: Reading) -> dict[str, Any]:
    level = entry.levels.get("window", math.nan)
    return {
        "name": entry.run.name,
        "added_at": entry.added_at,
        "state": reading.state,
        "accepted": entry.accepted,
        "value": math.exp(level),
        "normal": math.exp(reading.normal),
        "limits": [math.exp(min(limit, 700)) for limit in reading.limits],
        "delta_pct": percent(level - reading.normal),
        "z": reading.z,
    }


def _reason(entry: Entry, reading: Reading, metric: str) -> Iterator[str]:
    if entry.diverged:
        yield entry.diverged
        return
    if entry.accepted:
        yield "Its level is the normal one from now on."
    elif reading.cause == "last_tenth":
        yield f"In the last 10 %, {metric} is {amount(percent(reading.delta))} from its normal level."
    elif reading.cause != "window":
        yield f"The guard {reading.cause} is {math.exp(reading.delta):.3g}x its normal level."
    elif not math.isnan(reading.delta):
        meaning = {
            "learning": "",
            "steady": ", within the noise",
            "jump": ", beyond the noise",
            "drift": ", and the last nights together lie beyond the noise",
        }
        yield f"{metric} is {amount(percent(reading.delta))} from its normal level{meaning[reading.state]}."
    if reading.state == "learning":
        yield f"Until the noise is learnt from {LEARNING_NIGHTS} nights, only a gross change alarms."
    elif reading.alarms:
        yield "If that is intended, repeat the command with --accept."


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else with_json_numbers(value)
