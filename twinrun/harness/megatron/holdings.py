"""Read and overwrite one rank's share of each parameter, of its gradient and of its optimizer state."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from megatron.core.utils import unwrap_model

from twinrun.formats.trace import MASTER, PART, Piece
from twinrun.harness.megatron import weights
from twinrun.harness.megatron.layout import PADDING, layouts, positions
from twinrun.harness.megatron.training_state import TrainingState


@dataclass(frozen=True)
class Place:
    """The part of a whole tensor that some tensor of this rank holds."""

    shape: tuple[int, ...]
    positions: np.ndarray
    shard: int = 0

    @classmethod
    def all_of(cls, tensor: torch.Tensor) -> "Place":
        return cls(tuple(tensor.shape) or (1,), np.arange(tensor.numel()))

    def piece(self, tensor: torch.Tensor) -> Piece:
        kept = self.positions != PADDING
        return Piece(
            shape=self.shape,
            positions=self.positions[kept],
            values=_flat(tensor)[kept],
            dtype=str(tensor.dtype).removeprefix("torch."),
            shard=self.shard,
        )

    def overwrite(self, tensor: torch.Tensor, whole: np.ndarray) -> None:
        """Copy this rank's part of `whole` into `tensor`.

        Padding, and rows of a vocabulary that `whole` lacks, stay as they are.
        """
        values = _flat(tensor).copy()
        known = (self.positions != PADDING) & (self.positions < whole.size)
        values[known] = whole[self.positions[known]]
        tensor.data.copy_(torch.from_numpy(values).view(tensor.shape))


@dataclass(frozen=True, kw_only=True)
class Holding:
    name: str
    parameter: Any
    place: Place
    optimizer: torch.optim.Optimizer | None
    """None for a frozen parameter, or one that a distributed optimizer updates on other ranks."""
    held: Any
    """The tensor that the optimizer updates: the parameter, its fp32 master, or a slice of either."""
    span: slice
    """Of `held` in the flattened parameter."""

    @property
    def held_place(self) -> Place:
        return Place(self.place.shape, self.place.positions[self.span], self.place.shard)

    @property
    def held_gradient(self) -> torch.Tensor | None:
        gradient: torch.Tensor | None = getattr(self.held, "decoupled_grad", self.held.grad)
        return gradient


def holdings(
    trainer: TrainingState, shapes: Mapping[str, tuple[int, ...]], *, fused_names: bool
) -> list[Holding]:
    """List the part of each parameter that this rank holds and updates.

    `shapes` are the baseline's, of whole tensors.
    """
    found = {}
    for wrapper in _leaves(trainer.optimizer):
        owned = {held for group in wrapper.optimizer.param_groups for held in group["params"]}
        for parameter, held, span in _candidates(trainer, wrapper):
            if held in owned:
                found[parameter] = (wrapper.optimizer, held, span)
    named = weights.named_parameters(trainer.model, fused_names=fused_names)
    result, placed = (
        [],
        layouts(trainer.model, {named[name]: shapes[name] for name in named if name in shapes}),
    )
    for name, parameter in named.items():
        layout = placed[parameter]
        optimizer, held, span = found.get(parameter, (None, None, slice(None)))
        result.append(
            Holding(
                name=weights.EMBEDDING if weights.is_tied_copy(trainer.model, name) else name,
                parameter=parameter,
                place=Place(layout.shape, positions(layout, parameter.numel()).numpy(), layout.number),
                optimizer=optimizer,
                held=held,
                span=span,
            )
        )
    return result


def state(
    trainer: TrainingState, shares: list[Holding], *, has_stepped: bool, as_gpt: bool
) -> Iterator[tuple[str, Place, torch.Tensor]]:
    """Yield all that a step leaves for the next: weights, masters, optimizer state and saved buffers."""
    # Then the other ranks' parts of a weight are stale until the next forward pass.
    is_gathered_late = has_stepped and trainer.arguments.overlap_param_gather and trainer.shards_its_optimizer
    for share in shares:
        if not is_gathered_late or not share.parameter.requires_grad:
            yield share.name, share.place, share.parameter
        elif share.optimizer is not None:
            yield share.name, share.held_place, share.parameter.view(-1)[share.span]
        if share.optimizer is None:
            continue
        if share.parameter.dtype != torch.float32:
            yield f"{share.name}{PART}{MASTER}", share.held_place, share.held
        for key, value in share.optimizer.state.get(share.held, {}).items():
            if torch.is_tensor(value) and value.shape == share.held.shape:
                yield f"{share.name}{PART}{key}", share.held_place, value
    for chunk in unwrap_model(list(trainer.model)):
        saved = chunk.state_dict()
        buffers = ((name, buffer) for name, buffer in chunk.named_buffers() if name in saved)
        for name, buffer in weights.with_global_names(chunk, buffers, as_gpt=as_gpt):
            yield name, Place.all_of(buffer), buffer


def _leaves(optimizer: Any) -> Iterator[Any]:
    if hasattr(optimizer, "chained_optimizers"):
        for chained in optimizer.chained_optimizers:
            yield from _leaves(chained)
    elif optimizer.optimizer is not None:
        yield optimizer


def _candidates(trainer: TrainingState, wrapper: Any) -> Iterator[tuple[Any, Any, slice]]:
    """Yield each parameter with the tensor that `wrapper` would update for it."""
    if not hasattr(wrapper, "shard_fp32_groups"):
        for chunk in trainer.model:
            yield from (
                (weight, getattr(weight, "main_param", weight), slice(None)) for weight in chunk.parameters()
            )
        return
    parameters = [*wrapper.model_float16_groups, *wrapper.model_fp32_groups]
    slices = [*wrapper.shard_fp32_from_float16_groups, *wrapper.shard_fp32_groups]
    for group, group_slices in zip(parameters, slices, strict=True):
        for parameter, held in zip(group, group_slices, strict=True):
            span = wrapper._get_model_param_range_map(parameter)["param"]
            yield parameter, held, slice(span.start, span.end)


def _flat(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy().reshape(-1)
