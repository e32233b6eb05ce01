"""A recording: a folder with two files for each rank, which the recorder appends to at each step.

`rank-N.jsonl` has a `Header`, then a `RecordedStep` for each step of each optimizer, and perhaps a `failure`.
`rank-N.f32` holds the sketches, as little-endian float32. A section is those of one table, in its order.
For each block, a matrix has `size` rows of `size` numbers, and a vector has one such row.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from twinrun.errors import InputError
from twinrun.formats.stored_files import DamagedError, versioned

Kind = Literal["weights", "gradient", "clip", "update"]
"""The weights as the step begins, the gradient before and after clipping, and how far the step moved them."""
Bits = Annotated[int, Field(ge=1, le=52)]
"""The length of a mantissa."""

_Line = TypeVar("_Line")


@dataclass(frozen=True, kw_only=True)
class Header:
    rank: NonNegativeInt
    ranks: PositiveInt
    size: Annotated[int, Field(ge=1, le=32)]
    steps: PositiveInt
    """As many as were asked for."""
    nudge: int


@dataclass(frozen=True, kw_only=True)
class StoredShard:
    """The part of a whole tensor that a rank has sketched."""

    shape: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
    matrix: tuple[NonNegativeInt, NonNegativeInt]
    """The rows and columns to which `shape` is flattened."""
    boxes: tuple[tuple[int, int, int, int], ...]
    """The start and end of the rows, then of the columns."""
    blocks: tuple[tuple[str, PositiveInt], ...]
    """The names and rows of fused matrices, which repeat down the tensor."""
    summand: tuple[NonNegativeInt, PositiveInt]
    """Which of how many terms this is, if the ranks had yet to add them up."""
    copy: NonNegativeInt
    """Tells apart the pipeline stages that each keep a tied weight."""
    bits: Bits

    def sketch_shape(self, size: int) -> tuple[int, int, int]:
        return max(len(self.blocks), 1), size if len(self.shape) > 1 else 1, size


@dataclass(frozen=True)
class Table:
    names: list[str]
    place_of: list[NonNegativeInt]
    places: list[StoredShard]

    def __post_init__(self) -> None:
        if len(self.names) != len(self.place_of) or max(self.place_of) >= len(self.places):
            raise ValueError("a tensor has no place")


@dataclass(frozen=True)
class Stored:
    table: NonNegativeInt
    """Counted through all the lines of the rank."""
    offset: NonNegativeInt
    crc32: int


@dataclass(frozen=True)
class Input:
    """One argument of the model, over a step's micro-batches."""

    length: int
    """Of a sequence."""
    is_exact: bool
    """It holds integers, which rounding cannot change."""
    fingerprints: list[int]


@dataclass(frozen=True, kw_only=True)
class RecordedStep:
    step: PositiveInt
    batch: dict[str, Input]
    bits: Bits
    """The shortest that the forward pass was seen to use."""
    nudged_bits: Bits
    """That whose last bit a nudge moved."""
    optimizers: list[str]
    degrees: dict[str, PositiveInt] = field(default_factory=dict)
    tables: list[Table]
    """Those that no earlier line has."""
    sections: dict[Kind, Stored]


_HEADER, _STEP = TypeAdapter(Header), TypeAdapter(RecordedStep)


def index_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("rank-*.jsonl"))


def read_index(path: Path) -> tuple[Header, list[RecordedStep]]:
    first, *lines = path.read_bytes().splitlines() or [b""]
    versioned(path, first)
    header, steps = _parsed(_HEADER, path, first), list(_steps(path, lines))
    tables = sum(len(step.tables) for step in steps)
    if any(stored.table >= tables for step in steps for stored in step.sections.values()):
        raise DamagedError(path, "a section has no table")
    return header, steps


def read_sketches(index: Path, stored: Stored, rows: int, size: int) -> np.ndarray:
    path = index.with_suffix(".f32")
    if not path.is_file():
        raise InputError(f"{path} is missing. Copy the whole recording, or record again.")
    with path.open("rb") as file:
        file.seek(min(stored.offset, path.stat().st_size))
        content = file.read(4 * rows * size)
    if len(content) < 4 * rows * size or zlib.crc32(content) != stored.crc32:
        raise DamagedError(path, "its sketches are cut short or changed")
    return np.frombuffer(content, "<f4").reshape(rows, size)


def _steps(path: Path, lines: list[bytes]) -> Iterator[RecordedStep]:
    for line in lines:
        if line.startswith(b'{"failure":'):
            reason = _parsed(TypeAdapter(dict[str, str]), path, line)["failure"]
            raise InputError(f"The recorder stopped in {path}: {reason}. That recording cannot be compared.")
        yield _parsed(_STEP, path, line)


def _parsed(kind: TypeAdapter[_Line], path: Path, line: bytes) -> _Line:
    try:
        return kind.validate_json(line, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "a line"
        raise DamagedError(path, f"{first['msg']} at {where}") from None
