"""Where gloo lacks a collective that NCCL has, or is needlessly slow."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from twinrun.harness.cpu.collectives import Finished


def fill_gaps() -> None:
    """Give gloo collectives among pieces of unequal size. Experts under TP need them."""
    dist.all_gather = _gathering_any_sizes(dist.all_gather)
    dist.reduce_scatter = _scattering_any_sizes(dist.reduce_scatter)


@functools.cache
def skip_single_rank_collectives() -> None:
    """Skip the collectives of a world of one rank.

    Gloo hands even one rank's collectives to a thread and waits for it, dozens of times a step.
    """
    all_reduce, all_gather = dist.all_reduce, dist.all_gather

    def reduce(
        tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
    ) -> Any:
        if async_op or dist.get_world_size() > 1:
            return all_reduce(tensor, op, group, async_op)
        return None

    def gather(
        tensor_list: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, async_op: bool = False
    ) -> Any:
        if async_op or dist.get_world_size() > 1:
            return all_gather(tensor_list, tensor, group, async_op)
        (only_tensor,) = tensor_list
        only_tensor.detach().copy_(tensor.detach())
        return None

    dist.all_reduce, dist.all_gather = reduce, gather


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
