"""Where one rank's shard of a parameter lies in the whole tensor. Nothing here communicates."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from twinrun.harness.megatron import weights

PADDING = -1


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Tensor parallelism cuts the whole tensor first. GTP then pads each piece and cuts its rows."""

    shape: tuple[int, ...]
    """Of the whole tensor, without padding."""
    axis: int
    stride: int
    tensor_rank: int
    tensor_ranks: int
    gtp_rank: int
    gtp_ranks: int
    padding: int
    """Rows that GTP adds to each tensor-parallel piece."""

    @classmethod
    def of(cls, parameter: Any) -> Self:
        is_gtp = getattr(parameter, "is_gtp_weight_remat", False)
        is_cut = getattr(parameter, "tensor_model_parallel", False)
        gtp_rank, gtp_ranks = _place_in(parameter.group if is_gtp else None)
        tensor_rank, tensor_ranks = _place_in(weights.tensor_parallel_group(parameter) if is_cut else None)
        padding = parameter.pad_length if is_gtp else 0
        axis = parameter.partition_dim if is_cut else 0
        shape = list(parameter.shape) or [1]
        shape[0] = shape[0] * gtp_ranks - padding
        shape[axis] *= tensor_ranks
        return cls(
            shape=tuple(shape),
            axis=axis,
            stride=parameter.partition_stride if is_cut else 1,
            tensor_rank=tensor_rank,
            tensor_ranks=tensor_ranks,
            gtp_rank=gtp_rank,
            gtp_ranks=gtp_ranks,
            padding=padding,
        )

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
        slices = whole.chunk(self.stride * self.tensor_ranks, self.axis)
        piece = torch.cat(slices[self.tensor_rank :: self.tensor_ranks], self.axis)
        padded = torch.cat([piece, piece.new_full((self.padding, *piece.shape[1:]), PADDING)])
        return padded.chunk(self.gtp_ranks)[self.gtp_rank].flatten()


def _place_in(group: Any) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank(), group.size())
