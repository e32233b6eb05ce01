"""A recording: a folder with files for each rank, which the recorder appends to. `facts.py` reads the rest.

`rank-N.jsonl` has a `Header`, a `RecordedStep` for each recorded step of each optimizer, and any `failure`.
`rank-N.f32` holds the sketches, as little-endian float32. A section is those of one table, in its order.
For each block, a matrix has `size` rows of `size` numbers, and a vector has one such row.
A tensor's summary rows follow its blocks. Format 1 lacks every field here that has a default.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from twinrun.errors import InputError
from twinrun.formats.facts import FORMAT_VERSION, Digest
from twinrun.formats.stored_files import DamagedError, versioned

Kind = Literal["weights", "gradient", "clip", "update", "state", "buffers", "unstepped", "frozen"]
"""The weights as the step begins, the gradient before and after clipping, and how far the step moved them.
Then the optimizer's state as it begins, the buffers, and the weights that no optimizer has stepped on."""
OUTPUT_SIZE = 16
"""The rows and columns in the sketch of a module's output."""
Bits = Annotated[int, Field(ge=1, le=52)]
"""The length of a mantissa."""

_Line = TypeVar("_Line")


@dataclass(frozen=True, kw_only=True)
class Header:
    rank: NonNegativeInt
    ranks: PositiveInt
    size: Annotated[int, Field(ge=1, le=32)]
    steps: NonNegativeInt
    """As many as were asked for."""
    nudge: int
    start: PositiveInt = 1
    packages: dict[str, str] = field(default_factory=dict)
    """The versions of those that the job had imported by its first step."""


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
    """52 for a gradient that is None."""
    summary_rows: Literal[0, 1, 3] = 0
    """By these a tensor is known again when fused or transposed. The recorder's `sketch.py` defines them."""

    def rows(self, size: int) -> int:
        blocks, height, _ = self.sketch_shape(size)
        return blocks * height + self.summary_rows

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
    offset: NonNegativeInt
    crc32: int


@dataclass(frozen=True)
class StoredSection(Stored):
    table: NonNegativeInt
    """Counted through all the lines of the rank."""


@dataclass(frozen=True, kw_only=True)
class Targets:
    """The pairs of input token and label that a step trains on, and the weight that the loss gives each."""

    digest: Digest
    signs: Annotated[list[float], Field(min_length=32, max_length=32)]
    """The sum of 32 signs that each pair's hash decides."""
    weighted_signs: Annotated[list[float], Field(min_length=32, max_length=32)]
    total_weight: float
    least_weight: float
    greatest_weight: float
    labels_ahead: dict[int, tuple[int, int]]
    """For a distance along the row: the labels that equal the input there, and those that have one there."""


@dataclass(frozen=True)
class Tokens:
    inputs: Digest
    """At the positions that the loss sends a gradient to."""
    targets: Targets | None = None
    """None unless the loss is a cross-entropy whose logits a module returns."""


@dataclass(frozen=True, kw_only=True)
class Output:
    """A tensor with a row for each token. Its sketch is stored, and then its gradient's if it has one."""

    module: str
    role: Literal["output", "input", "query", "directions"]
    """`query` is that of the attention before the module. `directions` are the last gradient's unit rows."""
    width: PositiveInt
    has_gradient: bool
    is_after_a_draw: bool
    """The forward pass had drawn random numbers by then."""
    is_constant: bool
    """No weight bears on it, as with a table of rotations."""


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
    sections: dict[Kind, StoredSection]
    iteration: PositiveInt | None = None
    """Counts the skipped steps too."""
    unplaced: str | None = None
    """Why there is no section but, perhaps, the weights."""
    tokens: Tokens | None = None
    outputs: list[Output] = field(default_factory=list)
    """In the order in which they were computed."""
    output_sketches: Stored | None = None


_HEADER, _STEP = TypeAdapter(Header), TypeAdapter(RecordedStep)


def index_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("rank-*.jsonl"))


def dropout_rates(folder: Path) -> list[float]:
    """Return the rates that a job asked for while its dropout was turned off."""
    return sorted(float(path.name.removeprefix("dropout-")) for path in folder.glob("dropout-*"))


def read_index(path: Path) -> tuple[Header, list[RecordedStep]]:
    first, *lines = path.read_bytes().splitlines() or [b""]
    versioned(path, first, newest=FORMAT_VERSION)
    header, steps = _parse_line(_HEADER, path, first), list(_steps(path, lines))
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
            reason = _parse_line(TypeAdapter(dict[str, str]), path, line)["failure"]
            raise InputError(f"The recorder stopped in {path}: {reason}. That recording cannot be compared.")
        yield _parse_line(_STEP, path, line)


def _parse_line(kind: TypeAdapter[_Line], path: Path, line: bytes) -> _Line:
    try:
        return kind.validate_json(line, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "a line"
        raise DamagedError(path, f"{first['msg']} at {where}") from None
