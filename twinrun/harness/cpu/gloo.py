"""Collectives among pieces of unequal size, which NCCL has and gloo lacks. Experts under TP need them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from twinrun.harness.cpu.collectives import Finished


def fill_gaps() -> None:
    dist.all_gather = _gathering_any_sizes(dist.all_gather)
    dist.reduce_scatter = _scattering_any_sizes(dist.reduce_scatter)


def _gathering_any_sizes(all_gather: Callable[..., Any]) -> Callable[..., Any]:
    def gather(
        tensor_list: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, async_op: bool = False
    ) -> Any:
        if _are_alike(tensor_list):
            return all_gather(tensor_list, tensor, group, async_op)
        tensor_list[dist.get_rank(group)].data.copy_(tensor.detach())
        for rank, piece in enumerate(tensor_list):
            if piece.numel():
                dist.broadcast(piece.data, group=group, group_src=rank)
        return Finished() if async_op else None

    return gather


def _scattering_any_sizes(reduce_scatter: Callable[..., Any]) -> Callable[..., Any]:
    def scatter(
        output: torch.Tensor,
        input_list: list[torch.Tensor],
        op: Any = dist.ReduceOp.SUM,
        group: Any = None,
        async_op: bool = False,
    ) -> Any:
        if _are_alike(input_list):
            return reduce_scatter(output, input_list, op, group, async_op)
        total = torch.cat(input_list).detach()
        dist.all_reduce(total, op, group)
        output.data.copy_(total.split(list(map(len, input_list)))[dist.get_rank(group)])
        return Finished() if async_op else None

    return scatter


def _are_alike(pieces: list[torch.Tensor]) -> bool:
    return len({piece.shape for piece in pieces}) == 1
