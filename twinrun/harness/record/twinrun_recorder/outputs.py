"""Sketch what the modules of one forward pass compute for each token, and the gradients of that.

A token's signs follow its value, and only trained tokens count. So the sum over a step is the same under any
padding, packing, accumulation or data-parallel split.
"""

from __future__ import annotations

import collections
import math
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from .batch import tensors_in
from .shards import local
from .sketch import projected, token_signs
from .tokens import SIZE, Logits, TrainedTokens

# The signs for anything wider, such as an image's feature maps, would take too much memory.
_WIDEST = 1 << 19
_VOCABULARY_PADDING = 1024
_NODES_SEARCHED = 24
_PROJECTION = re.compile("Mm|Addmm|Linear|Norm")

Watch = Callable[[torch.Tensor, Callable[[torch.Tensor], None]], None]
"""Calls a function with a tensor's gradient, when that arrives."""


class Key(NamedTuple):
    module: int
    role: str
    call: int


@dataclass
class Value:
    """One tensor, which several modules may hand on."""

    width: int
    numbers: torch.Tensor
    """XR, until the trained tokens are known. Then the sketch."""
    is_after_a_draw: bool
    is_constant: bool
    gradient: torch.Tensor | None = None
    logits: Logits | None = None


class Outputs:
    def __init__(
        self, keys: torch.Tensor, watch: Watch, has_drawn: Callable[[], bool], *, backward: bool
    ) -> None:
        """With `backward`, the gradient of every output is sketched, and without it only the last one's."""
        self._keys, self._watch, self._has_drawn, self._backward = keys, watch, has_drawn, backward
        self._signs = token_signs(keys.flatten(), SIZE)
        self._seen: dict[int, tuple[Any, int, Value]] = {}
        self._calls: collections.Counter[tuple[int, str]] = collections.Counter()
        self.vocabulary = 0
        self.is_sequence_first = False
        self.labels: torch.Tensor | None = None
        """Those that Megatron's model was given. It returns each token's loss."""
        self.values: dict[Key, Value] = {}
        self.tokens: TrainedTokens | None = None

    def see_input(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        """Sketch what a layer with weights is given, which its parent may have computed by itself."""
        tensor = arguments[0] if arguments and module._parameters and not module._modules else None
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
            if (query := self._query(tensor.grad_fn)) is not None:
                self._add(module, "query", query.detach())
            self._add(module, "input", tensor)

    def see_output(self, module: torch.nn.Module, output: Any, *, is_outermost: bool) -> None:
        tensors = (tensor for _, tensor in tensors_in(output) if tensor.is_floating_point())
        tensor = next((tensor for tensor in tensors if self._rows(tensor) is not None), None)
        if tensor is None or (value := self._add(module, "output", tensor)) is None:
            return
        # A model with no vocabulary may be a classifier.
        is_wide_enough = -_VOCABULARY_PADDING < value.width - self.vocabulary < _VOCABULARY_PADDING
        is_logits = is_wide_enough and value.width >= self.vocabulary / 2 if self.vocabulary else is_outermost
        if is_logits and tensor.requires_grad and value.width > 1 and not value.logits:
            value.logits = Logits(self._rows(tensor))

    def _known(self, tensor: torch.Tensor) -> Value | None:
        reference, version, value = self._seen.get(id(tensor), (None, 0, None))
        return value if reference and reference() is tensor and tensor._version == version else None

    def _add(self, module: torch.nn.Module, role: str, tensor: torch.Tensor) -> Value | None:
        if self.tokens:
            return None
        if (value := self._known(tensor)) is None:
            if (rows := self._rows(tensor)) is None:
                return None
            is_constant = not tensor.requires_grad and next(module.parameters(), None) is None
            new = value = Value(rows.shape[1], projected(rows, SIZE), self._has_drawn(), is_constant)
            self._seen[id(tensor)] = weakref.ref(tensor), tensor._version, value
            if tensor.requires_grad:
                self._watch(tensor, lambda gradient: self._see_gradient(new, gradient))
        self._calls[id(module), role] += 1
        self.values[Key(id(module), role, self._calls[id(module), role])] = value
        return value

    def _rows(self, tensor: torch.Tensor) -> Any:
        """Return a matrix with a row for each token, or None for a tensor that has no such rows."""
        values, shape = local(tensor), self._keys.shape
        if type(values) is not torch.Tensor or not 0 < values.numel() <= _WIDEST * math.prod(shape):
            return None
        if len(shape) == 2:
            is_swapped = values.ndim > 2 and values.shape[:2] == shape[::-1]
            if is_swapped and (self.is_sequence_first or values.shape[:2] != shape):
                values = values.transpose(0, 1)
            elif values.ndim == 4 and values.shape[:2] != shape and values.shape[::2] == shape:
                # Attention's heads come before the tokens.
                values = values.transpose(1, 2)
            elif values.ndim == 3 and values.shape[:2] == (1, shape[1]):
                # Position embeddings are the same for every sequence.
                values = values.expand(*shape, -1)
        if values.shape[: len(shape)] == shape or (values.ndim > 1 and len(values) == math.prod(shape)):
            return values.reshape(math.prod(shape), -1)
        return None

    def _query(self, node: Any) -> torch.Tensor | None:
        """Find the rotated queries of an attention that `node` ends. They are seldom a module's output."""
        is_before_softmax = False
        for _ in range(_NODES_SEARCHED):
            if node is None or not node.next_functions or _PROJECTION.search(node.name()):
                break
            field = "self" if is_before_softmax and node.name().startswith("Bmm") else "query"
            if (saved := getattr(node, f"_raw_saved_{field}", None)) is not None:
                # Reading a tensor that checkpointing has dropped would compute it again.
                if getattr(saved, "unpack_hook", True) is not None or self._keys.ndim != 2:
                    break
                query, (sequences, length) = getattr(node, f"_saved_{field}"), self._keys.shape
                if query is None or query.shape[-2] != length or len(query) % sequences:
                    break
                return query.reshape(sequences, -1, *query.shape[-2:]).transpose(1, 2).flatten(2)
            is_before_softmax |= "Softmax" in node.name()
            node = node.next_functions[0][0]
        return None

    def _see_gradient(self, value: Value, gradient: torch.Tensor) -> None:
        is_last = self.tokens is None
        if not (is_last or self._backward or value.logits) or (rows := self._rows(gradient)) is None:
            return
        narrow = projected(rows, SIZE)
        if is_last:
            self._finish(value, rows, narrow)
        # The last output may be each token's loss or a log-softmax, and the logits an earlier one.
        if self.tokens and not self.tokens.targets and value.logits:
            self.tokens = replace(self.tokens, targets=value.logits.targets(rows, self.tokens.is_trained))
        value.logits = None
        value.gradient = self._signs.T @ narrow

    def _finish(self, last: Value, gradient: torch.Tensor, narrow: torch.Tensor) -> None:
        """Sum over the trained tokens, which the first gradient to arrive shows."""
        is_trained = (gradient.amax(1) != 0) | (gradient.amin(1) != 0)
        targets = None
        if last.width == 1 and self.labels is not None and self.labels.shape == self._keys.shape:
            targets = self.labels.flatten().long(), gradient[:, 0].float()
        self.tokens = TrainedTokens(self._keys, is_trained, targets)
        for value in {id(value): value for value in self.values.values()}.values():
            # Padding may hold NaN.
            value.numbers = self._signs.T @ torch.where(is_trained[:, None], value.numbers, 0)
        # What is left of the gradient without each token's weight, under any loss.
        directions = self._signs.T @ (narrow / narrow.norm(dim=1, keepdim=True)).nan_to_num(0, 0, 0)
        module = next(key.module for key in reversed(self.values) if self.values[key] is last)
        self.values[Key(module, "directions", 1)] = Value(last.width, directions, False, False)
        self._seen.clear()


def summed(
    passes: Sequence[Outputs], names: dict[int, str]
) -> tuple[list[dict[str, Any]], list[torch.Tensor]]:
    """Describe the outputs that every pass has, and add up their sketches. A gradient follows its output."""
    described, numbers = [], []
    for key, first in passes[0].values.items():
        values = [outputs.values[key] for outputs in passes if key in outputs.values]
        if key.module not in names or [value.width for value in values] != [first.width] * len(passes):
            continue
        gradients = [value.gradient for value in values if value.gradient is not None]
        numbers.append(torch.stack([value.numbers for value in values]).sum(0))
        numbers += [torch.stack(gradients).sum(0)] if len(gradients) == len(values) else []
        described.append(
            {
                "module": names[key.module],
                "role": key.role,
                "width": first.width,
                "has_gradient": len(gradients) == len(values),
                "is_after_a_draw": first.is_after_a_draw,
                "is_constant": first.is_constant,
            }
        )
    return described, numbers
