"""Numbers as they are written in messages and on the terminal."""

from collections.abc import Sequence

MULTIPLIERS = {"T": 1e12, "B": 1e9, "M": 1e6, "K": 1e3}


def printable(content: object) -> str:
    """Spell out the characters that would steer a terminal, end a table's row or break an SVG."""
    if (text := str(content)).isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def count(value: float, axis: str) -> str:
    """Format a count: tokens as `16.8B`, and steps and samples in full."""
    if axis == "tokens":
        for suffix, size in MULTIPLIERS.items():
            if abs(value) >= size:
                return f"{value / size:.4g}{suffix}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def place(value: float, axis: str) -> str:
    number = count(value, axis)
    return f"{axis.removesuffix('s')} {number}" if axis in ("steps", "epochs") else f"{number} {axis}"


def amount(value: float | None, unit: str = "%") -> str:
    """Format a signed delta, with enough digits that a small one does not read as 0."""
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


def short_hash(commit: str) -> str:
    return commit[:10]


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def hours(gpu_hours: float) -> str:
    return f"{gpu_hours:,.0f}" if gpu_hours >= 100 else f"{gpu_hours:.3g}"


def versions_in_words(packages: dict[str, tuple[str, str]]) -> str:
    """List each package with its version in the baseline and in the candidate."""
    return ", ".join(f"{name} {old} -> {new}" for name, (old, new) in packages.items())
