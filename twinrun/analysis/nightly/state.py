"""Say where a recipe stands on one night of its history, and why."""

import math
from collections.abc import Iterator

from twinrun.analysis.curves.run import Run
from twinrun.analysis.curves.scale import percent
from twinrun.analysis.nightly.control_chart import LEARNING_NIGHTS, LOSS_LEVELS, Reading
from twinrun.analysis.nightly.history import Entry, History
from twinrun.formats.history import HistoryResult, NightResult
from twinrun.formats.stored_files import with_json_numbers
from twinrun.wording import amount

_LARGEST_LOGARITHM = 700


def state_on(kept: History, at: int, run: Run | None, *, known: bool) -> HistoryResult:
    """Report the history's state on one night.

    `at` is the night's index. `known` says that the history held `run` before it was given.
    """
    readings = kept.readings()
    nights = [_night(entry, reading) for entry, reading in zip(kept.nights, readings, strict=True)]
    warnings = [f"{run.name}: {warning}" for warning in run.warnings] if run else []
    if known:
        warnings.append(f"This curve is already night {at + 1}, {nights[at].name!r}, and counts once.")
    result = HistoryResult(
        state=readings[at].state,
        reason=" ".join(_reason(kept.nights[at], readings[at], kept.metric)),
        metric=kept.metric,
        window=kept.window,
        night=at + 1,
        delta_pct=nights[at].delta_pct,
        warnings=warnings,
        nights=nights,
    )
    return with_json_numbers(result)


def _night(entry: Entry, reading: Reading) -> NightResult:
    level = entry.levels.get("window", math.nan)
    low, high = (math.exp(min(limit, _LARGEST_LOGARITHM)) for limit in reading.limits)
    return NightResult(
        name=entry.run.name,
        added_at=entry.added_at,
        state=reading.state,
        accepted=entry.accepted,
        value=math.exp(level),
        normal=math.exp(reading.normal),
        limits=(low, high),
        delta_pct=percent(level - reading.normal),
        z=reading.z,
    )


def _reason(entry: Entry, reading: Reading, metric: str) -> Iterator[str]:
    if entry.diverged:
        yield entry.diverged
        return
    if entry.accepted:
        yield "Its level is the normal one from now on."
    elif reading.cause == "twin":
        yield entry.twin_alarm or ""
    elif reading.cause == "blow_up":
        yield entry.blow_up or ""
    elif reading.cause in LOSS_LEVELS:
        rise = amount(percent(reading.delta))
        yield f"In {LOSS_LEVELS[reading.cause]}, the loss is {rise} from its normal level."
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
        yield f"For the first {LEARNING_NIGHTS} nights, only a gross change alarms, or one between twins."
    elif reading.alarms:
        yield "If that is intended, repeat the command with --accept."
