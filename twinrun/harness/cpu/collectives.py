"""The communication inside Transformer Engine's layers, on torch.distributed, with its gradients."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

Exchange = Callable[[torch.Tensor, dist.ProcessGroup], torch.Tensor]


def gather_along_first_dim(
    shard: torch.Tensor,
    process_group: dist.ProcessGroup,
    output_tensor: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    ranks = process_group.size()
    if output_tensor is None:
        output_tensor = shard.new_empty(shard.size(0) * ranks, *shard.shape[1:])
    dist.all_gather(list(output_tensor.data.chunk(ranks)), shard.detach().contiguous(), process_group)
    return output_tensor, None


def reduce_scatter_along_first_dim(
    whole: torch.Tensor, group: dist.ProcessGroup, async_op: bool = False, output: torch.Tensor | None = None
) -> tuple[torch.Tensor, Any]:
    shard = _summed(whole, group).chunk(group.size())[group.rank()]
    return (shard if output is None else output.copy_(shard)), (Finished() if async_op else None)


class Finished:
    """The handle of a collective that has already ended."""

    def wait(self) -> bool:
        return True


def shared(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Return the tensor, and sum its gradient over the group.

    Every rank uses all of `tensor`, so their gradients add up.
    """
    return _collective_with_backward(tensor, group, _kept, _summed)


def summed(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return _collective_with_backward(tensor, group, _summed, _kept)


def gathered(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Return the ranks' tensors, joined along the first axis."""
    return _collective_with_backward(tensor, group, _gathered, _scattered)


def summed_and_scattered(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return _collective_with_backward(tensor, group, _scattered, _gathered)


def _collective_with_backward(
    tensor: torch.Tensor, group: dist.ProcessGroup, forward: Exchange, backward: Exchange
) -> torch.Tensor:
    result: torch.Tensor = _Exchange.apply(tensor, group, forward, backward)
    return result


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, tensor: torch.Tensor, group: dist.ProcessGroup, forward: Exchange, backward: Exchange
    ) -> torch.Tensor:
        context.group, context.exchange = group, backward
        return forward(tensor, group)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return context.exchange(gradient, context.group), None, None, None


def _kept(tensor: torch.Tensor, _: dist.ProcessGroup) -> torch.Tensor:
    return tensor


def _summed(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _gathered(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return gather_along_first_dim(tensor, group)[0]


def _scattered(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    # Megatron refuses a view as the output of a pipeline stage.
    return reduce_scatter_along_first_dim(tensor, group)[0].clone()
