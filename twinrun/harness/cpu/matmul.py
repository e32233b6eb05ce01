"""The matrix products of a linear layer, and the ways in which its weights' gradients reach Megatron.

Products are summed in fp32 whatever the tensors hold, as on a GPU. A weight that GTP shards is gathered for
each pass by Megatron's own code, through the methods that Transformer Engine calls on it.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from twinrun.harness.cpu.lacking import lacks


@dataclass
class WeightGradients:
    """How one layer hands them over."""

    are_fused: bool
    """Added to each weight's `main_grad` at once, in that buffer's precision."""
    are_delayed: bool
    """Left until the schedule asks for them."""
    overwrite: bool = False
    """Whether fused gradients replace `main_grad`, as they do for a pass marked `is_first_microbatch`."""
    waiting: collections.deque[Callable[[], None]] = field(default_factory=collections.deque)


def products(
    hidden: torch.Tensor, weights: Sequence[torch.Tensor], rows: Sequence[int], handover: WeightGradients
) -> torch.Tensor:
    """Multiply, in fp32, the next `rows[i]` rows of `hidden` by the transpose of `weights[i]`, for each i."""
    flat = hidden.reshape(-1, hidden.size(-1))
    result: torch.Tensor = _Products.apply(flat, rows, handover, *weights)
    return result.view(*hidden.shape[:-1], result.size(-1))


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> torch.Tensor:
    """Return zeros in place of a weight's gradient.

    The real gradient has gone to `main_grad`; autograd only needs something of the right shape.
    """
    return torch.zeros(tuple(shape), dtype=dtype)


def accumulate(hidden: torch.Tensor, gradient: torch.Tensor, main_grad: torch.Tensor) -> None:
    """Add to `main_grad` as Apex's fused weight gradient does, which Megatron's own output layer calls."""
    main_grad.copy_(main_grad.float().addmm(gradient.float().T, hidden.float()))


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: torch.Tensor, rows: list[int], handover: WeightGradients, *weights: Any
    ) -> torch.Tensor:
        context.save_for_backward(hidden)
        context.rows, context.handover, context.weights = rows, handover, weights
        whole = _as_list(weights[0].materialize_group_for_forward()) if _is_sharded(weights) else weights
        parts = zip(hidden.float().split(rows), whole, strict=True)
        return torch.cat([part @ weight.float().T for part, weight in parts])

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (hidden,), weights, handover = context.saved_tensors, context.weights, context.handover
        whole = _as_list(weights[0].materialize_group_for_backward()) if _is_sharded(weights) else weights
        gradients = gradient.split(context.rows)
        inward = torch.cat([part @ weight.float() for part, weight in zip(gradients, whole, strict=True)])
        weight_gradients: Sequence[torch.Tensor | None] = [None] * len(weights)
        if weights[0].requires_grad:
            pairs = zip(gradients, hidden.float().split(context.rows), strict=True)
            weight_gradients = _hand_over(weights, [outer.T @ inner for outer, inner in pairs], handover)
        return inward.to(hidden.dtype), None, None, *weight_gradients


def _hand_over(
    weights: Sequence[Any], gradients: list[torch.Tensor], handover: WeightGradients
) -> Sequence[torch.Tensor | None]:
    pairs = list(zip(weights, gradients, strict=True))
    if _is_sharded(weights):
        if handover.are_delayed:
            lacks("delayed gradients of weights that GTP shards")
        full = [
            weight.grad_buffer().copy_(gradient) if handover.are_fused else gradient.to(weight.dtype)
            for weight, gradient in pairs
        ]
        return _as_list(weights[0].finalize_group_grads(full if len(full) > 1 else full[0]))
    if handover.are_delayed:
        handover.waiting.append(functools.partial(_store, pairs, handover))
    elif handover.are_fused:
        _store(pairs, handover)
    else:
        return [gradient.to(weight.dtype) for weight, gradient in pairs]
    return [_dummy_gradient(weight) if handover.are_fused else None for weight in weights]


def _store(pairs: Sequence[tuple[Any, torch.Tensor]], handover: WeightGradients) -> None:
    for weight, gradient in pairs:
        if handover.are_fused:
            # Megatron's FSDP marks the weights whose buffer it does not zero.
            overwrites = handover.overwrite or getattr(weight, "overwrite_main_grad", False)
            weight.main_grad.copy_(gradient if overwrites else weight.main_grad.float() + gradient)
        else:
            weight.grad = gradient.to(weight.dtype)


def _dummy_gradient(weight: Any) -> torch.Tensor | None:
    """Return a gradient of zeros for a weight whose real one went to `main_grad`.

    Megatron's DDP starts a reduction from autograd's hook, which fires only if there is a gradient.
    """
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    return get_dummy_wgrad(weight.shape, weight.dtype)


def _is_sharded(weights: Sequence[torch.Tensor]) -> bool:
    return bool(getattr(weights[0], "is_distributed_weight", False))


def _as_list(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]
