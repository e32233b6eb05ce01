"""Where the values that one rank holds lie in the whole tensor. Nothing here communicates."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Ranges = tuple[range, ...]
"""The places in the whole of consecutive local values. Padding may follow the last."""


class UnplacedError(Exception):
    """A tensor is cut among the ranks in a way that the recorder does not know."""


class Tile(NamedTuple):
    """Consecutive local values that form a matrix."""

    offset: int
    rows: range
    columns: Ranges


@dataclass(frozen=True)
class Shard:
    shape: tuple[int, ...]
    """Of the whole tensor."""
    axes: tuple[Ranges, ...]
    """This rank's indices along each axis."""
    span: range | None = None
    """The part of that shard, flattened, which a distributed optimizer holds."""
    blocks: tuple[tuple[str, int], ...] = ()
    """The names and rows of fused matrices, which repeat down the tensor."""
    summand: tuple[int, int] = (0, 1)
    """Which of how many terms this is, if the ranks have yet to add them up."""
    copy: int = 0
    """Tells apart the pipeline stages that each keep a tied weight."""

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> Shard:
        sizes = tuple(shape) or (1,)
        return cls(sizes, tuple((range(size),) for size in sizes))

    @functools.cached_property
    def row_axes(self) -> int:
        """A tensor is sketched as the squarest matrix that it flattens to."""
        return min(
            range(1, max(len(self.shape), 2)),
            key=lambda count: math.prod(self.shape[:count]) + math.prod(self.shape[count:]),
        )

    @functools.cached_property
    def tiles(self) -> list[Tile]:
        rows = _flattened(self.axes[: self.row_axes], self.shape[: self.row_axes])
        columns = _flattened(self.axes[self.row_axes :], self.shape[self.row_axes :])
        width = length(columns)
        span = range(length(rows) * width) if self.span is None else self.span
        tiles, at, stop = [], span.start, min(span.stop, length(rows) * width)
        while at < stop:
            row, column = divmod(at, width)
            height = 1 if column else max((stop - at) // width, 1)
            own_columns = sliced(columns, column, min(width, column + stop - at))
            for own_rows in sliced(rows, row, row + height):
                tiles.append(Tile(at - span.start, own_rows, own_columns))
                at += len(own_rows) * length(own_columns)
        return tiles

    def to_json(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "matrix": [math.prod(self.shape[: self.row_axes]), math.prod(self.shape[self.row_axes :])],
            "boxes": [
                [tile.rows.start, tile.rows.stop, columns.start, columns.stop]
                for tile in self.tiles
                for columns in tile.columns
            ],
            "blocks": self.blocks,
            "summand": self.summand,
            "copy": self.copy,
        }


def length(ranges: Ranges) -> int:
    return sum(map(len, ranges))


def sliced(ranges: Ranges, start: int, stop: int) -> Ranges:
    kept = []
    for run in ranges:
        kept.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return tuple(filter(None, kept))


def _flattened(axes: Sequence[Ranges], sizes: Sequence[int]) -> Ranges:
    flat: Ranges = (range(1),)
    for index, ranges in enumerate(axes):
        size = sizes[index]
        if ranges == (range(size),):
            flat = tuple(range(run.start * size, run.stop * size) for run in flat)
        else:
            starts = (outer * size for outer in itertools.chain(*flat))
            flat = tuple(range(start + run.start, start + run.stop) for start in starts for run in ranges)
    return flat


def _runs(indices: Iterable[int]) -> Iterator[range]:
    for _, run in itertools.groupby(enumerate(indices), lambda at: at[1] - at[0]):
        members = [index for _, index in run]
        yield range(members[0], members[-1] + 1)


def is_quantized(tensor: Any) -> bool:
    """Tell Transformer Engine's fp8 and fp4 tensors, which give a wider dtype as their own."""
    return hasattr(getattr(tensor, "_local_tensor", tensor), "quantize_")


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's values, outside autograd. Those of a quantized tensor are a copy."""
    local_tensor = getattr(tensor, "_local_tensor", tensor)
    values: torch.Tensor = (
        local_tensor.dequantize().detach() if is_quantized(local_tensor) else local_tensor.data
    )
    return values


def shard_of(tensor: Any) -> tuple[Shard, float]:
    """Return this rank's shard of a tensor, and the factor that its values have in the whole."""
    if tensor.is_complex():
        raise UnplacedError("it is complex")
    if hasattr(tensor, "ds_id"):
        raise UnplacedError("DeepSpeed's ZeRO partitions it")
    if not hasattr(tensor, "device_mesh"):
        return _whole(tuple(tensor.shape)), 1.0
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Shard(tuple(tensor.shape) or (1,), ((),) * max(tensor.ndim, 1)), 1.0
    place, factor = _distributed(
        tuple(tensor.shape), tuple(tensor.placements), tuple(mesh.shape), tuple(coordinate)
    )
    if tuple(map(length, place.axes)) != (tuple(local(tensor).shape) or (1,)):
        raise UnplacedError(f"its local shape does not follow from {tensor.placements}")
    return place, factor


_whole = functools.cache(Shard.all_of)


@functools.cache
def _distributed(
    shape: tuple[int, ...], placements: tuple[Any, ...], mesh: tuple[int, ...], coordinate: tuple[int, ...]
) -> tuple[Shard, float]:
    shape = shape or (1,)
    indices = [torch.arange(size, device="cpu") for size in shape]
    term, terms, factor = 0, 1, 1.0
    for axis, placement in enumerate(placements):
        kind, ranks, rank = type(placement).__name__, mesh[axis], coordinate[axis]
        if kind in ("Shard", "_StridedShard"):
            # torch's own rule cuts the indices, as it would cut the values.
            along = indices[placement.dim].view([1] * placement.dim + [-1])
            shards, _ = placement._split_tensor(along, ranks, with_padding=False)
            indices[placement.dim] = shards[rank].flatten()
        elif kind == "Partial" and placement.reduce_op in ("sum", "avg"):
            term, terms = term * ranks + rank, terms * ranks
            factor /= ranks if placement.reduce_op == "avg" else 1
        elif kind != "Replicate":
            raise UnplacedError(f"it has the placement {placement!r}")
    return Shard(shape, tuple(tuple(_runs(axis.tolist())) for axis in indices), summand=(term, terms)), factor
