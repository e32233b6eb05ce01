"""Matches a log's usual line many times in one call, which is far quicker than parsing each line."""

import re
from collections.abc import Callable, Iterator

import numpy as np

from twinrun.analysis.curves.run import Floats

LEARN_AFTER = 100
"""How many lines a reader parses singly before it makes a pattern of them."""

_SMALL_PIECE = 2**14


def pieces(text: str, has_pattern: Callable[[], bool]) -> Iterator[str]:
    """Cut the text into small pieces of whole lines until the reader has a pattern for the rest."""
    start = 0
    while start < len(text):
        end = len(text) if has_pattern() else text.find("\n", start + _SMALL_PIECE) + 1 or len(text)
        yield text[start:end]
        start = end


def split(pattern: re.Pattern[str], text: str) -> tuple[list[str], list[Floats]]:
    """Return the texts around the matches, and each group's numbers.

    If one of the numbers is damaged, nothing counts as matched, so that every line is parsed singly.
    """
    parts, width = pattern.split(text), pattern.groups + 1
    try:
        return parts[::width], [_numbers(parts[group::width]) for group in range(1, width)]
    except ValueError:
        return [text], [np.empty(0)] * pattern.groups


def _numbers(cells: list[str]) -> Floats:
    if cells and cells[0] == cells[-1] and cells.count(cells[0]) == len(cells):
        return np.full(len(cells), float(cells[0]))
    return np.fromiter(map(float, cells), np.float64, len(cells))
