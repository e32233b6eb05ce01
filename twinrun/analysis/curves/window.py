"""The part of training that a verdict is about, as the user writes it."""

import re
from dataclasses import dataclass, field
from typing import Literal

from twinrun.analysis.arguments import require_one_of
from twinrun.errors import InputError
from twinrun.formats.results import END
from twinrun.wording import MULTIPLIERS

_BOUND = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:E[+-]?\d+)?)\s*([%KMBT]?)")
_FARTHEST = 1e30
_FORMS = "Write START:END in tokens (4B:16.8B), in steps (1000:5000) or in percent (50%:100%)."


@dataclass(frozen=True)
class Bound:
    value: float
    unit: Literal["percent", "steps", "tokens"]


@dataclass(frozen=True)
class Window:
    """Both ends are included. Two spellings of one window are equal."""

    start: Bound
    end: Bound
    text: str = field(compare=False)
    at_end: bool = False
    """Each run's own last point, wherever it lies."""


def parse_window(text: str | None) -> Window:
    """Read `START:END`. An end left empty is the runs' own; None is the second half."""
    text = "50%:100%" if text is None else text
    if text == END:
        return Window(Bound(100, "percent"), Bound(100, "percent"), END, at_end=True)
    if not isinstance(text, str) or text.count(":") != 1:
        raise InputError(f"Cannot read the window {text!r}. {_FORMS}")
    first, last = text.split(":")
    start, end = _bound(first.strip() or "0", text), _bound(last.strip() or "100%", text)
    if {start.unit, end.unit} == {"steps", "tokens"}:
        raise InputError(f"The window {text!r} mixes steps and tokens. {_FORMS}")
    if end.value == 0 or (start.unit == end.unit and start.value > end.value):
        raise InputError(f"The window {text!r} is empty: it must end after it starts.")
    return Window(start, end, text)


def window_or_end(window: str | None, at: str | None) -> str | None:
    """Return the window that `--window` and `--at` ask for between them."""
    if at is not None:
        require_one_of("`at`", at, [END], "For a stretch of training, give a window.")
    if at and window is not None:
        raise InputError("Give --window or --at end, not both: the end is each run's own last value.")
    return at or window


def _bound(part: str, text: str) -> Bound:
    match = _BOUND.fullmatch(part.upper())
    if not match:
        raise InputError(f"Cannot read the window {text!r}. {_FORMS}")
    value, suffix = float(match[1]), match[2]
    if value * MULTIPLIERS.get(suffix, 1) > (100 if suffix == "%" else _FARTHEST):
        raise InputError(f"The window {text!r} reaches past the end of any run. {_FORMS}")
    if suffix == "%" or value == 0:
        return Bound(value, "percent")
    return Bound(round(value * MULTIPLIERS[suffix]), "tokens") if suffix else Bound(value, "steps")
