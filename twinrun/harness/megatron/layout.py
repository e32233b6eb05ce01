"""Where one rank's shard of a parameter lies in the whole tensor. Nothing here communicates."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from megatron.core.utils import unwrap_model

from twinrun.harness.megatron import weights

PADDING = -1


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Tensor parallelism cuts the whole tensor first. GTP then pads each piece and cuts its rows."""

    shape: tuple[int, ...]
    """Of the whole tensor, without padding."""
    axis: int
    parts: tuple[int, ...]
    """The whole sizes, along `axis`, of the matrices that it fuses. Each is cut among the ranks by itself."""
    tensor_rank: int
    tensor_ranks: int
    gtp_rank: int
    gtp_ranks: int
    padding: int
    """Rows that GTP adds to each tensor-parallel piece."""

    @property
    def padding_rows(self) -> int:
        """In all the shards together."""
        return self.padding * (self.tensor_ranks if self.axis == 0 else 1)

    @property
    def shard(self) -> int:
        return self.tensor_rank * self.gtp_ranks + self.gtp_rank

    def positions(self) -> torch.Tensor:
        """For each element of the flattened shard, its place in the flattened whole, or PADDING."""
        whole = torch.arange(torch.Size(self.shape).numel()).view(self.shape)
        parts = whole.split(list(self.parts), self.axis)
        piece = torch.cat(
            [each.chunk(self.tensor_ranks, self.axis)[self.tensor_rank] for each in parts], self.axis
        )
        padded = torch.cat([piece, piece.new_full((self.padding, *piece.shape[1:]), PADDING)])
        return padded.chunk(self.gtp_ranks)[self.gtp_rank].flatten()


def layouts(
    model: weights.Model, known_shapes: Mapping[torch.Tensor, tuple[int, ...]] | None = None
) -> dict[torch.Tensor, Layout]:
    """A model's own description for its checkpoints says how it is cut, which the tags do not always.

    Under GTP that description would gather the weights, so the tags have to do. They are also taken where
    only they give a known whole shape: the description is then at fault, and a resume will show it.
    """
    found = {}
    for chunk in unwrap_model(list(model)):
        config, parameters = chunk.config, dict(chunk.named_parameters())
        is_cut = config.tensor_model_parallel_size > 1 or (config.expert_tensor_parallel_size or 1) > 1
        described = {}
        if is_cut and not any(map(_is_gtp, parameters.values())):
            group = parallel_state.get_data_parallel_group(with_context_parallel=True)
            described = chunk.sharded_state_dict(metadata={"dp_cp_group": group})
        for name, parameter in parameters.items():
            tagged = functools.partial(_as_tagged, parameter, name, config)
            layout = _layout(parameter, *(_as_saved(described[name]) if name in described else tagged()))
            known = (known_shapes or {}).get(parameter, layout.shape)
            if known != layout.shape and (other := _layout(parameter, *tagged())).shape == known:
                layout = other
            found[parameter] = layout
    return found


def _as_saved(entry: Any) -> tuple[int | None, list[int]]:
    """The axis along which the ranks cut it, if they do, and the proportions of its fused parts."""
    built = entry.build() if isinstance(entry, ShardedTensorFactory) else entry
    pieces = list(nested_values([built]))
    first = pieces[0]
    sizes = zip(first.global_shape[first.prepend_axis_num :], first.local_shape, strict=True)
    for axis, (whole, own) in enumerate(sizes):
        # Parts that are saved under one key lie side by side in its rows.
        if whole > own * (sum(piece.key == first.key for piece in pieces) if axis == 0 else 1):
            return axis, [piece.local_shape[axis] for piece in pieces]
    return None, [1]


def _as_tagged(parameter: Any, name: str, config: Any) -> tuple[int | None, list[int]]:
    if not getattr(parameter, "tensor_model_parallel", False):
        return None, [1]
    # An expert's gate and value are not tagged as two parts.
    parts = 2 if ".linear_fc1." in name and config.gated_linear_unit else parameter.partition_stride
    sizes = getattr(parameter, "partition_sizes", None) or [1] * max(parts, 1)
    return max(parameter.partition_dim, 0), list(sizes)


def _layout(parameter: Any, axis: int | None, proportions: list[int]) -> Layout:
    gtp_rank, gtp_ranks = _place_in(parameter.group if _is_gtp(parameter) else None)
    tensor_rank, tensor_ranks = _place_in(None if axis is None else weights.tensor_parallel_group(parameter))
    padding = parameter.pad_length if _is_gtp(parameter) else 0
    axis, shape = axis or 0, list(parameter.shape) or [1]
    shape[0] = shape[0] * gtp_ranks - padding
    shape[axis] *= tensor_ranks
    if tensor_ranks == 1:
        proportions = [1]
    return Layout(
        shape=tuple(shape),
        axis=axis,
        parts=tuple(shape[axis] * part // sum(proportions) for part in proportions),
        tensor_rank=tensor_rank,
        tensor_ranks=tensor_ranks,
        gtp_rank=gtp_rank,
        gtp_ranks=gtp_ranks,
        padding=padding,
    )


def _is_gtp(parameter: torch.Tensor) -> bool:
    return bool(getattr(parameter, "is_gtp_weight_remat", False))


def _place_in(group: Any) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank(), group.size())
