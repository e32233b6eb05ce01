"""Apply the recorder's map of Megatron's shards to a whole model."""

import hashlib
import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from megatron.core.utils import unwrap_model

from twinrun.formats.spec import digest_of
from twinrun.harness.megatron.weights import Model
from twinrun.harness.record.twinrun_recorder.megatron_shards import Cut, cuts, placed
from twinrun.harness.record.twinrun_recorder.shards import Ranges, local

PADDING = -1

_ROWS_AT_ONCE = 1024


def layouts(
    model: Model, known_shapes: Mapping[torch.Tensor, tuple[int, ...]] | None = None
) -> dict[torch.Tensor, Cut]:
    """Return the cut of every parameter that this rank holds."""
    chunks = unwrap_model(list(model))
    return {parameter: cut for chunk in chunks for parameter, cut in cuts(chunk, known_shapes).items()}


def positions(cut: Cut, size: int) -> torch.Tensor:
    """Return, for each of a shard's `size` values, its place in the flattened whole, or PADDING."""
    places = _places(cut.shape, cut.axes).flatten()
    return torch.cat([places, places.new_full((size - places.numel(),), PADDING)])


def sharded_fingerprint(model: Model) -> str:
    """Hash the whole weights, alike in any layout and without gathering them. All ranks must call this."""
    local_sums = {
        (name, repr(shard.axes), _position_weighted_sum(local(parameter), shard.shape, shard.axes))
        for chunk in unwrap_model(list(model))
        for name, parameter, shard in placed(chunk)
    }
    everyone: list[set[tuple[str, str, int]]] = [set() for _ in range(dist.get_world_size())]
    dist.all_gather_object(everyone, local_sums)
    # Replicas that agree count once, so one that disagrees changes the sum.
    sums: dict[str, int] = {}
    for name, _, part in set().union(*everyone):
        sums[name] = (sums.get(name, 0) + part) % 2**64
    # Two implementations may name the same weights differently.
    return digest_of(sorted(sums.values()))


def parameter_count(model: Model) -> int:
    """Count the whole model's parameters, alike in any layout. All ranks must call this."""
    sizes = {
        name: math.prod(shard.shape)
        for chunk in unwrap_model(list(model))
        for name, _, shard in placed(chunk)
    }
    everyone: list[dict[str, int]] = [{} for _ in range(dist.get_world_size())]
    dist.all_gather_object(everyone, sizes)
    return sum({name: count for counts in everyone for name, count in counts.items()}.values())


def _indices(ranges: Ranges) -> torch.Tensor:
    return torch.tensor([index for part in ranges for index in part], dtype=torch.long, device="cpu")


def _places(shape: Sequence[int], axes: Sequence[Ranges]) -> torch.Tensor:
    places = torch.zeros((), dtype=torch.long, device="cpu")
    for size, ranges in zip(shape, axes, strict=True):
        places = places[..., None] * size + _indices(ranges)
    return places


def _position_weighted_sum(values: torch.Tensor, shape: Sequence[int], axes: Sequence[Ranges]) -> int:
    """Add up each value's bits times an odd number for its row and one for its column, modulo 2**64."""
    rows, columns = _indices(axes[0]), _places(shape[1:], axes[1:]).flatten()
    of_rows, of_columns = (
        _odd_numbers(label, count)[indices].to(values.device)
        for label, count, indices in ((b"rows", shape[0], rows), (b"columns", math.prod(shape[1:]), columns))
    )
    matrix, total = values.reshape(-1, columns.numel())[: rows.numel()], 0
    for part, factors in zip(matrix.split(_ROWS_AT_ONCE), of_rows.split(_ROWS_AT_ONCE), strict=True):
        # In bf16, since the arms may keep one init in two precisions.
        bits = part.to(torch.bfloat16).contiguous().view(torch.int16).long()
        total += int(((bits * of_columns).sum(1) * factors).sum())
    return total % 2**64


def _odd_numbers(label: bytes, count: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(hashlib.shake_128(label).digest(8 * count)), dtype=torch.long) | 1
