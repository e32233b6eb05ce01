"""Refuse an argument that is out of range or no known choice, in the same words everywhere."""

import math
from collections.abc import Collection
from numbers import Real

from twinrun.errors import InputError


def require_between(what: str, value: object, low: float, high: float = math.inf, *, noun: str = "") -> None:
    """Raise an error unless the value is a number between `low` and `high`.

    Both ends are excluded. `noun` says what kind of number it is, such as "a percentage".
    """
    if isinstance(value, Real) and low < float(value) < high:
        return
    limits = f"{noun} above {low:g}".strip() + (f" and below {high:g}" if high < math.inf else "")
    raise InputError(
        f"{what} must be {limits}, not {f'{float(value):g}' if isinstance(value, Real) else repr(value)}."
    )


def require_percentage(what: str, value: object) -> None:
    require_between(what, value, 0, 100, noun="a percentage")


def require_one_of(what: str, value: object, choices: Collection[object], advice: str = "") -> None:
    if value not in list(choices):
        listed = f"{'one of ' * (len(choices) > 1)}{', '.join(map(repr, choices))}"
        raise InputError(f"{what} must be {listed}, not {value!r}. {advice}".rstrip())
