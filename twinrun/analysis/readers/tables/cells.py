"""Numbers as tables spell them, and a column that stores them compactly."""

import itertools
import re
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrun.analysis.curves.run import Floats
from twinrun.errors import InputError

_SEPARATOR = "\0"
_NOT_LOGGED = {"", "-", "na", "n/a", "#n/a", "null", "none", "no log", "no\x1flog"}
_DECIMAL_COMMA = re.compile(r"[-+]?(\d*|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,. '\u202f\u2019])\d{3}(\1\d{3})*")
_GROUPED_WITH_POINT = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+\.\d+")


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _NOT_LOGGED)


def is_plain_number(cell: Any) -> bool:
    return not isinstance(cell, bool) and _to_float(cell) is not None


def are_plain_numbers(cells: Sequence[Any]) -> bool:
    return _plain_numbers(cells) is not None


def is_number(cell: Any) -> bool:
    """Tell whether the cell is a number in any spelling."""
    if isinstance(cell, str):
        cell = cell.strip()
        if any(pattern.fullmatch(cell) for pattern in (_DECIMAL_COMMA, _GROUPED, _GROUPED_WITH_POINT)):
            return True
    return is_plain_number(cell)


class Column:
    """The filled cells of one column, at 12 bytes a cell.

    A cell such as `1.000` or `2,75` keeps its text, since only the whole table shows what it means.
    """

    def __init__(self, *, counts: bool) -> None:
        """Start an empty column. `counts` are whole, so that `1,000` and `1.000` are a thousand."""
        self.has_number = False
        self.is_plain = True
        """Whether every cell is a number as Python writes one."""
        self.has_decimal_comma = False
        """Whether some cell's comma cannot be a thousands separator."""
        self._counts = counts
        self._lines, self._numbers = array("i"), array("d")
        self._texts: list[tuple[int, str]] = []

    def __len__(self) -> int:
        return len(self._lines)

    @property
    def lines(self) -> NDArray[np.intc]:
        return np.frombuffer(self._lines, np.intc)

    def add(self, lines: Sequence[int], cells: Sequence[Any]) -> list[int]:
        """Add the filled cells, and return the indexes of the empty ones."""
        numbers, empty = _plain_numbers(cells), []
        if numbers is None:
            filled = [cell != "" and not is_empty(cell) for cell in cells]
            empty = [index for index, is_filled in enumerate(filled) if not is_filled]
            lines, cells = list(itertools.compress(lines, filled)), list(itertools.compress(cells, filled))
            numbers = _plain_numbers(cells)
        if not cells:
            return empty
        self.has_number = self.has_number or any(map(is_number, cells))
        if numbers is None or (self._counts and isinstance(cells[0], str)):
            text = _SEPARATOR.join(map(str, cells))
            if text.count(_SEPARATOR) >= len(cells):
                text = _SEPARATOR.join(str(cell).replace(_SEPARATOR, "?") for cell in cells)
            if numbers is None or "." in text:
                self._texts.append((len(self), text))
        if numbers is None:
            self.is_plain, numbers = False, array("d", bytes(8 * len(cells)))
            self.has_decimal_comma = self.has_decimal_comma or any(map(_is_decimal_comma, cells))
        self._lines.extend(lines)
        self._numbers += numbers
        return empty

    def numbers(self, name: str, label: str, *, decimal_comma: bool) -> Floats:
        """Return the cells as numbers. `decimal_comma` says that some column of the table has one."""
        numbers = np.frombuffer(self._numbers)
        is_as_written = not (self._counts and (decimal_comma or self._groups_with_points()))
        for start, texts in self._batches_of_text():
            if not is_as_written or (parsed := _plain_numbers(texts)) is None:
                parsed = array("d")
                for index, text in enumerate(texts, start):
                    if (number := _number(text.strip(), self._counts, decimal_comma)) is None:
                        raise InputError(
                            _unreadable(text.strip(), name, f"{label}, line {self._lines[index]}")
                        )
                    parsed.append(number)
            numbers[start : start + len(texts)] = parsed
        return numbers

    def _batches_of_text(self) -> Iterator[tuple[int, list[str]]]:
        return ((start, text.split(_SEPARATOR)) for start, text in self._texts)

    def _groups_with_points(self) -> bool:
        """Tell `999, 1.000, 1.001` and `1.000, 1.100` from `1.000, 2.000`, which a float format writes."""
        dotted = thousands = 0
        for _, texts in self._batches_of_text():
            for text in (text.strip() for text in texts if "." in text):
                if not _GROUPED.fullmatch(text):
                    return False
                dotted, thousands = dotted + 1, thousands + text.endswith(".000")
        return dotted > 0 and thousands < len(self)


def _plain_numbers(cells: Sequence[Any]) -> "array[float] | None":
    try:
        return array("d", map(float, cells))
    except (TypeError, ValueError, OverflowError):
        return None


def _is_decimal_comma(cell: Any) -> bool:
    text = cell.strip() if isinstance(cell, str) else ""
    return "," in text and bool(_DECIMAL_COMMA.fullmatch(text)) and not _GROUPED.fullmatch(text)


def _number(text: str, counts: bool, decimal_comma: bool) -> float | None:
    text = text.replace("\u2212", "-")
    grouped = _GROUPED.fullmatch(text)
    if grouped and (
        (counts and not (decimal_comma and grouped[1] == ",")) or grouped[2] or grouped[1] not in ",."
    ):
        return _to_float(text.replace(grouped[1], ""))
    if decimal_comma and _DECIMAL_COMMA.fullmatch(text):
        return _to_float(text.replace(".", "").replace(",", "."))
    return _to_float(text.replace(",", "") if _GROUPED_WITH_POINT.fullmatch(text) else text)


def _unreadable(text: str, column: str, place: str) -> str:
    cause = (
        "could have a decimal comma or a thousands separator"
        if _GROUPED.fullmatch(text)
        else "is not a number"
    )
    return (
        f"{place}: {text[:40]!r} in column {column!r} {cause}. "
        "Write it as a plain number with a decimal point, or delete the row."
    )


def _to_float(cell: Any) -> float | None:
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return None
