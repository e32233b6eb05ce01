"""Numbers as they are written in messages and on the terminal."""

import re
from collections.abc import Iterable, Sequence

MULTIPLIERS = {"T": 1e12, "B": 1e9, "M": 1e6, "K": 1e3}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(content: object) -> str:
    """Spell out the characters that would steer a terminal, end a table's row or break an SVG."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(content))


def count(value: float, axis: str) -> str:
    """Tokens as `16.8B`; steps and samples in full."""
    if axis == "tokens":
        for suffix, size in MULTIPLIERS.items():
            if abs(value) >= size:
                return f"{value / size:.4g}{suffix}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def place(value: float, axis: str) -> str:
    return f"step {count(value, axis)}" if axis == "steps" else f"{count(value, axis)} {axis}"


def amount(value: float | None, unit: str = "%") -> str:
    """A signed delta, with enough digits that a small one does not read as 0."""
    if value is None:
        return "unbounded"
    if unit != "%":
        return f"{value:+.4g}"
    if value == 0 or 0.001 <= abs(value) < 10:
        return f"{value:+.4f} %"
    return f"{value:+.2g} %" if abs(value) < 10 else f"{value:+.1f} %"


def between(ends: Sequence[float | None], unit: str = "%") -> str:
    return f"{amount(ends[0], unit).removesuffix(' %')} to {amount(ends[1], unit)}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
