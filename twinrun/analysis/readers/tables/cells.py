"""Numbers as tables spell them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from twinrun.analysis.curves.run import Floats
from twinrun.errors import InputError

_NOT_LOGGED = {"", "-", "na", "n/a", "#n/a", "null", "none"}
_DECIMAL_COMMA = re.compile(r"[-+]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,. '\u202f\u2019])\d{3}(\1\d{3})*")
_GROUPED_WITH_POINT = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+\.\d+")


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _NOT_LOGGED)


def filled(cells: Sequence[Any]) -> list[bool]:
    try:
        return [True for _ in map(float, cells)]  # The usual column, at a third of the cost.
    except (TypeError, ValueError, OverflowError):
        return [not is_empty(cell) for cell in cells]


def is_plain_number(cell: Any) -> bool:
    return not isinstance(cell, bool) and _to_float(cell) is not None


def is_number(cell: Any) -> bool:
    """Whether the cell is a number in any spelling."""
    if isinstance(cell, str):
        cell = cell.strip()
        if any(pattern.fullmatch(cell) for pattern in (_DECIMAL_COMMA, _GROUPED, _GROUPED_WITH_POINT)):
            return True
    return is_plain_number(cell)


def has_decimal_comma(cells: Sequence[Any]) -> bool:
    """Whether some cell's comma cannot be a thousands separator."""
    with_comma = (cell.strip() for cell in cells if isinstance(cell, str) and "," in cell)
    return any(_DECIMAL_COMMA.fullmatch(cell) and not _GROUPED.fullmatch(cell) for cell in with_comma)


def numbers(
    cells: Sequence[Any], lines: Sequence[int], column: str, label: str, *, counts: bool, decimal_comma: bool
) -> Floats:
    """Read a column that has no empty cells. `counts` are whole, so `1,000` and `1.000` are a thousand."""
    if not (counts and (decimal_comma or _groups_with_points(cells))):
        try:
            return np.fromiter(map(float, cells), dtype=np.float64, count=len(cells))
        except (TypeError, ValueError, OverflowError):
            pass
    texts = [str(cell).strip().replace("\u2212", "-") for cell in cells]
    result = np.empty(len(texts))
    for index, text in enumerate(texts):
        spelled = text
        grouped = _GROUPED.fullmatch(text)
        if grouped and (
            (counts and not (decimal_comma and grouped[1] == ",")) or grouped[2] or grouped[1] not in ",."
        ):
            spelled = text.replace(grouped[1], "")
        elif decimal_comma and _DECIMAL_COMMA.fullmatch(text):
            spelled = text.replace(".", "").replace(",", ".")
        elif _GROUPED_WITH_POINT.fullmatch(text):
            spelled = text.replace(",", "")
        if (number := _to_float(spelled)) is None:
            cause = "could have a decimal comma or a thousands separator" if grouped else "is not a number"
            raise InputError(
                f"{label}, line {lines[index]}: {text[:40]!r} in column {column!r} {cause}. "
                "Write it as a plain number with a decimal point, or delete the row."
            )
        result[index] = number
    return result


def _groups_with_points(cells: Sequence[Any]) -> bool:
    """`999, 1.000, 1.001`, or `1.000, 1.100`; but not `1.000, 2.000`, which a float format writes."""
    dotted = [cell.strip() for cell in cells if isinstance(cell, str) and "." in cell]
    if not dotted or not all(_GROUPED.fullmatch(cell) for cell in dotted):
        return False
    return len(dotted) < len(cells) or not all(cell.endswith(".000") for cell in dotted)


def _to_float(cell: Any) -> float | None:
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return None
