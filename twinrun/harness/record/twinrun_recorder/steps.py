"""Read and sketch the steps of an optimizer of plain PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .holdings import Holdings, Located
from .shards import UnplacedError, local
from .writer import Sketched, Writer

STATE = "#"
"""Joins a parameter's name to that of a tensor which the optimizer keeps for it."""


class TorchOptimizer:
    """What the recorder asks of an optimizer. `MegatronOptimizer` answers the same."""

    def __init__(self, optimizer: Any, holdings: Holdings) -> None:
        self.optimizer, self._holdings = optimizer, holdings

    def inner(self) -> list[Any]:
        """Return the optimizers of torch that do the work."""
        return list(getattr(self.optimizer, "optimizers", None) or [self.optimizer])

    def key(self) -> int:
        """A script may make a new optimizer for the same parameters, whose steps go on with the count."""
        return id(next(self._tensors(), self.optimizer))

    def groups(self) -> list[dict[str, Any]]:
        return [group for group in self.optimizer.param_groups if group["params"]]

    def names(self, group: Mapping[str, Any]) -> list[str]:
        return [holding.name for holding in self._holdings.of(group["params"])]

    def models(self) -> list[torch.nn.Module]:
        self._holdings.of(self._tensors())
        return self._holdings.models()

    def has_gradient(self) -> bool:
        return has_gradient(self._tensors())

    def module_names(self) -> dict[int, str]:
        return self._holdings.module_names()

    def begin(self, writer: Writer) -> TorchStep:
        self._holdings.of(self._tensors())
        self._holdings.check_placed(self._tensors())
        return TorchStep(writer, self, self._holdings)

    def _tensors(self) -> Iterator[torch.Tensor]:
        return (tensor for group in self.optimizer.param_groups for tensor in group["params"])


class TorchStep:
    """Made as the optimizer's `step` begins."""

    def __init__(self, writer: Writer, optimizer: TorchOptimizer, holdings: Holdings) -> None:
        self._writer, self._optimizer, self._holdings = writer, optimizer.optimizer, holdings
        self._held = holdings.of(optimizer._tensors())
        self._before = writer.sketched(held.weights() for held in self._held)
        states = [inner.state for inner in optimizer.inner()]
        self._state = writer.sketched_where_possible(
            located for held in self._held for located in kept_for(held.tensor, states, held.located)
        )
        self._gradients: list[Sketched] = []

    def see_gradients(self) -> None:
        if self._gradients:
            return
        self._gradients = self._writer.sketched(held.gradient() for held in self._held)
        # A fused optimizer is handed gradients that still have the loss scale in them.
        if (scale := getattr(self._optimizer, "grad_scale", None)) is not None:
            self._gradients = [
                gradient._replace(numbers=gradient.numbers / float(scale)) for gradient in self._gradients
            ]

    def sections(
        self, unclipped: Mapping[str, Sketched], stepped: set[str], *, is_first: bool
    ) -> dict[str, list[Sketched]]:
        """`stepped` names the weights of all the optimizers so far."""
        after = self._writer.sketched(held.weights() for held in self._held)
        is_clipped = any(gradient.name in unclipped for gradient in self._gradients)
        unstepped, frozen = [], []
        for held in self._holdings.others(stepped):
            with contextlib.suppress(UnplacedError):
                if held.tensor.requires_grad:
                    unstepped.append(held.weights())
                elif is_first:
                    frozen.append(held.weights())
        return {
            "weights": self._before,
            "gradient": [unclipped.get(gradient.name, gradient) for gradient in self._gradients],
            "clip": self._gradients if is_clipped else [],
            "update": moved(self._before, after),
            "state": self._state,
            "buffers": self._writer.sketched_where_possible(self._holdings.buffers()),
            "unstepped": self._writer.sketched_where_possible(unstepped),
            "frozen": self._writer.sketched_where_possible(frozen),
        }

    def degrees(self) -> dict[str, int]:
        return {}


def kept_for(
    tensor: torch.Tensor, states: Iterable[Any], locate: Callable[[torch.Tensor], Located]
) -> Iterator[Located]:
    """Yield what optimizers keep for each value of `tensor`, such as its momentum."""
    for state in states:
        for name, kept in state.get(tensor, {}).items() if isinstance(state, Mapping) else ():
            is_alike = isinstance(kept, torch.Tensor) and kept.shape == tensor.shape and name != "step"
            if is_alike and kept.is_floating_point() and local(kept).shape == local(tensor).shape:
                located = locate(kept)
                yield located._replace(name=f"{located.name}{STATE}{name}")


def has_gradient(tensors: Iterable[torch.Tensor]) -> bool:
    gradients = (tensor.grad for tensor in tensors if tensor.grad is not None)
    return any(gradient.is_sparse or bool(local(gradient).any()) for gradient in gradients)


def moved(before: Sequence[Sketched], after: Sequence[Sketched]) -> list[Sketched]:
    """Subtract the weights' sketches. They are linear, so an update needs no copy of the weights."""
    return [new._replace(numbers=new.numbers - before[index].numbers) for index, new in enumerate(after)]
