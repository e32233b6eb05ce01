"""Add up the ranks' sketches of each tensor, once their shards are known to cover it exactly."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from twinrun.formats.recording import StoredShard, Table


class UncoveredError(ValueError):
    """The ranks' shards of a tensor leave a gap or overlap."""


@dataclass(frozen=True)
class Sketch:
    """The sketch of a whole tensor."""

    numbers: np.ndarray
    """Blocks x rows x columns. A vector has one row."""
    place: StoredShard
    """Of any one shard, for what they have in common."""
    spread: float
    """The norm of the largest difference between two ranks' copies of a shard."""
    summary: np.ndarray
    """The rows by which the tensor is known again when fused or transposed. Format 1 has none."""

    @property
    def values(self) -> int:
        return math.prod(self.place.shape)

    @functools.cached_property
    def parts(self) -> dict[str | None, np.ndarray]:
        """Return the whole under None, and each block. Each has about the norm of what it stands for."""
        flat = self.numbers.reshape(len(self.numbers), -1)
        flat = flat.astype(np.float64) / math.sqrt(flat.shape[1])
        return {None: flat.sum(0), **{name: flat[index] for index, (name, _) in enumerate(self.place.blocks)}}

    def with_whole(self, whole: np.ndarray) -> "Sketch":
        """Return a copy without blocks, and with another `parts[None]`."""
        numbers = whole.reshape(self.numbers[:1].shape) * math.sqrt(whole.size)
        return replace(self, numbers=numbers, place=replace(self.place, blocks=()))

    def cut_to(self, size: int) -> "Sketch":
        if self.numbers.shape[2] == size:
            return self
        return replace(self, numbers=self.numbers[:, :size, :size], summary=self.summary[:, :size])


@dataclass
class _Whole:
    place: StoredShard
    start: int
    """Its first row among all the sums."""
    rows: int
    shards: dict[object, tuple[int, int]]
    """For each, the table that has its first copy, and the row there."""


class Assembly:
    """Says once which stored rows add up and which are replicas, for all sections with the same tables."""

    def __init__(self, tables: Sequence[Table], size: int) -> None:
        self._size, self._rows = size, 0
        self._wholes: dict[tuple[str, int], _Whole] = {}
        self._last_use: dict[int, int] = {}
        self._plans = [self._plan(number, table) for number, table in enumerate(tables)]
        for (name, _), whole in self._wholes.items():
            if not _is_covered(whole.place.matrix, frozenset(whole.shards)):
                raise UncoveredError(f"the ranks' shards do not cover {name} exactly")

    def sketches(self, read: Callable[[int, int], np.ndarray]) -> dict[str, Sketch]:
        """`read` is given a table's number and its count of rows."""
        sums, spreads = np.zeros((self._rows, self._size)), np.zeros(self._rows)
        kept: dict[int, np.ndarray] = {}
        for number, (rows, firsts, replicas) in enumerate(self._plans):
            kept[number] = stored = read(number, rows)
            for row, start, count in firsts:
                sums[start : start + count] += stored[row : row + count]
            for other, copies in replicas.items():
                ours, theirs, target, counts = copies.T
                apart = (
                    stored[_expanded(ours, counts)].astype(np.float64)
                    - kept[other][_expanded(theirs, counts)]
                )
                squares = np.add.reduceat(np.square(apart).sum(1), np.cumsum(counts) - counts)
                np.maximum.at(spreads, target, squares)
            kept = {key: table for key, table in kept.items() if self._last_use.get(key, -1) > number}
        found: dict[str, Sketch] = {}
        for (name, _), whole in self._wholes.items():
            end = whole.start + whole.rows - whole.place.summary_rows
            numbers = sums[whole.start : end].reshape(whole.place.sketch_shape(self._size))
            summary = sums[end : whole.start + whole.rows]
            squares = spreads[whole.start]
            if first := found.get(name):
                squares = max(squares, np.square(numbers - first.numbers).sum())
            spread = max(math.sqrt(squares / numbers[0].size), first.spread if first else 0)
            found[name] = (
                replace(first, spread=spread) if first else Sketch(numbers, whole.place, spread, summary)
            )
        return found

    def _plan(self, number: int, table: Table) -> tuple[int, list[list[int]], dict[int, np.ndarray]]:
        """Return the table's rows, the runs of them to add, and their replicas in each earlier table."""
        row, replicas = 0, collections.defaultdict(list)
        firsts: list[list[int]] = []
        heights = [place.rows(self._size) for place in table.places]
        shards = [(place.summand, place.boxes) for place in table.places]
        for name, index in zip(table.names, table.place_of, strict=True):
            place, rows = table.places[index], heights[index]
            whole = self._whole(name, place, rows)
            first = whole.shards.setdefault(shards[index], (number, row))
            if first == (number, row):
                _extend(firsts, row, whole.start, rows)
            else:
                replicas[first[0]].append((row, first[1], whole.start, rows))
                self._last_use[first[0]] = number
            row += rows
        arrays = {other: np.array(copies) for other, copies in replicas.items()}
        return row, firsts, arrays

    def _whole(self, name: str, place: StoredShard, rows: int) -> _Whole:
        if (whole := self._wholes.get((name, place.copy))) is None:
            whole = self._wholes[name, place.copy] = _Whole(place, self._rows, rows, {})
            self._rows += rows
        known = self._wholes.get((name, 0), whole).place
        if (known.shape, known.blocks, known.summary_rows) != (place.shape, place.blocks, place.summary_rows):
            raise UncoveredError(
                f"{name} is {list(known.shape)} on one rank and {list(place.shape)} on another, so it is cut "
                "in a way that the recorder cannot place"
            )
        return whole


def _extend(runs: list[list[int]], row: int, start: int, count: int) -> None:
    """Add rows to the last run if they follow it, so that one addition takes most of a rank's."""
    if runs and row - runs[-1][0] == start - runs[-1][1] == runs[-1][2]:
        runs[-1][2] += count
    else:
        runs.append([row, start, count])


def _expanded(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


@functools.lru_cache(maxsize=256)
def _is_covered(matrix: tuple[int, int], shards: frozenset) -> bool:
    """Tell whether boxes fill a matrix without overlap: their signed corners cancel, all but its own."""
    terms: dict[tuple[int, int], list[tuple[int, int, int, int]]] = collections.defaultdict(list)
    for summand, boxes in shards:
        terms[summand] += boxes
    whole = _corners([(0, matrix[0], 0, matrix[1])])
    return all(count == len(terms) and _corners(boxes) == whole for (_, count), boxes in terms.items())


def _corners(boxes: Iterable[tuple[int, int, int, int]]) -> dict[tuple[int, int], int]:
    signs: collections.Counter[tuple[int, int]] = collections.Counter()
    for top, bottom, left, right in boxes:
        signs.update([(top, left), (bottom, right)])
        signs.subtract([(top, right), (bottom, left)])
    return {corner: sign for corner, sign in signs.items() if sign}
