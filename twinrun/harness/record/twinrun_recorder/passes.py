"""Follow each forward pass until a backward pass shows that it was trained on."""

from __future__ import annotations

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from . import batch
from .models import is_megatron_chunk, unwrapped
from .outputs import Outputs
from .shards import local

_RESULTS_WATCHED = 4


def is_capturing() -> bool:
    """Tell whether a CUDA graph is being captured, which a copy to the host would spoil."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide our own operations from autograd, autocast, and the modes of selective checkpointing."""
    with torch.no_grad(), torch._C._DisableAutocast(), _disable_current_modes():
        yield


def _random_states() -> list[int]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return [zlib.crc32(batch.as_bytes(state)) for state in states]


class Pass:
    """One micro-batch. Only its tensors' hooks keep it alive, so one that is never trained on goes away."""

    def __init__(self, first: torch.nn.Module, on_trained: Callable[[Pass], None], *, depth: int) -> None:
        """`depth` is 0 for the facts alone, 1 for the outputs too, and 2 for their gradients as well."""
        self.first, self._on_trained, self._depth = first, on_trained, depth
        self._embedding: torch.nn.Module | None = None
        self._states = _random_states()
        self._has_drawn = self._is_megatron = False
        self._labels: torch.Tensor | None = None
        self._largest_gradients: list[torch.Tensor] = []
        self.is_trained = self.has_failed = False
        self.inputs: dict[str, torch.Tensor] = {}
        self.given: torch.Tensor | None = None
        self.row_length = 0
        self.reached: list[torch.Tensor] = []
        self.random: list[int] = []
        self.outputs: Outputs | None = None

    @property
    def has_tokens(self) -> bool:
        return self._embedding is not None

    def has_overflowed(self) -> bool:
        return any(not bool(largest.isfinite()) for largest in self._largest_gradients)

    def attempt(self, see: Callable[..., None], *arguments: Any) -> None:
        """Run one of the methods below. A pass that cannot be read costs only the knowledge of its batch."""
        if self.has_failed or is_capturing():
            return
        try:
            with unobserved():
                see(*arguments)
        except Exception:
            self.has_failed, self.outputs = True, None

    def see_arguments(self, module: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        if self.given is not None or is_embedding(module):
            return
        inputs = batch.named_inputs(arguments, keywords)
        if (data := batch.main_input(inputs)) is None:
            return
        keys, mask = batch.keys_of(data), inputs.get("attention_mask")
        is_shown = mask != 0 if mask is not None and mask.shape == keys.shape else None
        self.given = batch.digest(keys, is_shown)
        self.row_length = 0 if is_shown is not None or keys.ndim < 2 else keys.shape[1]
        model = unwrapped(module)
        self._is_megatron = is_megatron_chunk(model)
        if self._is_megatron and not model.post_process:
            self._depth = 0
        if self._depth:
            self.inputs = {name: tensor.to("cpu", copy=True) for name, tensor in inputs.items()}
            self._labels = (
                self.inputs["labels"].to(data.device) if self._is_megatron and "labels" in inputs else None
            )
            self._follow(keys)

    def see_embedding(self, module: Any, tokens: torch.Tensor, output: torch.Tensor) -> None:
        """Take the first embedding for that of the tokens. A decoder may call it again, with its own."""
        first = self._embedding
        if first is not None and getattr(first, "weight", first) is not getattr(module, "weight", module):
            return
        keys = batch.keys_of(local(tokens))
        self._embedding = module
        if self.given is None:
            self.given, self.row_length = batch.digest(keys), keys.shape[-1]
        if output.requires_grad and local(output).shape[:-1] == keys.shape:
            self._watch(output, lambda gradient: self._see_reached(keys, local(gradient)))
        if self._depth:
            self._follow(keys).vocabulary = module.num_embeddings

    def see_result(self, result: Any) -> None:
        states = zip(self._states, _random_states())  # noqa: B905
        self.random = [state for before, after in states if before != after for state in (before, after)]
        tensors = [tensor for _, tensor in batch.tensors_in(result) if tensor.requires_grad]
        for tensor in tensors[:_RESULTS_WATCHED]:
            self._watch(tensor, lambda _: None)

    def see_input(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        if self.outputs:
            self.outputs.see_input(module, arguments)

    def see_output(self, module: torch.nn.Module, output: Any, is_outermost: bool) -> None:
        if self.outputs:
            self.outputs.see_output(module, output, is_outermost=is_outermost)
            # After its table of embeddings, Megatron puts the positions first.
            self.outputs.is_sequence_first = self._is_megatron and self._embedding is not None

    def _follow(self, keys: torch.Tensor) -> Outputs:
        self.outputs = Outputs(keys, self._watch, self._drew, backward=self._depth > 1)
        self.outputs.labels = self._labels
        return self.outputs

    def _drew(self) -> bool:
        self._has_drawn = self._has_drawn or _random_states() != self._states
        return self._has_drawn

    def _see_reached(self, keys: torch.Tensor, gradient: torch.Tensor) -> None:
        largest = torch.maximum(gradient.amax(-1), -gradient.amin(-1))
        self.reached.append(batch.digest(keys, largest != 0))
        self._largest_gradients.append(largest.max())

    def _watch(self, tensor: torch.Tensor, see: Callable[[torch.Tensor], None]) -> None:
        waiting = [see]

        def on_gradient(gradient: torch.Tensor | None) -> None:
            if torch.compiler.is_compiling() or gradient is None or not waiting:
                return
            if not self.is_trained:
                self.is_trained = True
                self._on_trained(self)
            self.attempt(waiting.pop(), gradient)

        # A hook on a parameter would stay for good.
        if tensor.grad_fn is not None:
            tensor.register_hook(on_gradient)


def is_embedding(module: torch.nn.Module) -> bool:
    return "num_embeddings" in module.__dict__


class Passes:
    """The passes since the last step."""

    def __init__(self) -> None:
        self._current: Pass | None = None
        self._outermost: torch.nn.Module | None = None
        self._token_tables: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._has_left = False
        self.trained: list[Pass] = []
        self.erased: list[Pass] = []
        self.is_closed = False
        """The step has its gradients. Further passes are a line search's, as in L-BFGS."""
        self.is_incomplete = False
        """A CUDA graph was replayed, which may have held a pass that no hook saw."""

    def is_outermost(self, module: torch.nn.Module) -> bool:
        # A call that raised, or that the compiler took over, may never have been seen to return.
        return self._outermost is None or self._outermost is module

    def enter(self, module: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any], depth: int) -> None:
        """Take a call that no module makes. A script may call several parts of its model in turn."""
        self._outermost, current = module, self._current
        model = unwrapped(module)
        if is_megatron_chunk(model) and not model.pre_process:
            self._current = None
            return
        if current is None or current.is_trained or current.first is module:
            with unobserved():
                current = self._current = Pass(module, self._add, depth=depth)
        current.attempt(current.see_arguments, module, arguments, keywords)
        self.enter_inner(module, arguments)

    def enter_without_weights(self, module: torch.nn.Module) -> None:
        if self._current and not self._current.is_trained:
            self._outermost = module

    def enter_inner(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        if (current := self._current) and current.outputs:
            current.attempt(current.see_input, module, arguments)

    def is_at_its_start(self) -> bool:
        """Tell whether the step's first pass has yet to use a weight."""
        return not (self.trained or self._has_left)

    def wants(self, module: torch.nn.Module) -> bool:
        """Tell quickly whether `leave` has anything to do. It is asked for every module at every step."""
        if self._outermost is None or is_in_backward():
            return False
        self._has_left = True
        return (
            self._outermost is module or is_embedding(module) or bool(self._current and self._current.outputs)
        )

    def leave(self, module: Any, arguments: tuple[Any, ...], output: Any) -> None:
        if is_outermost := self._outermost is module:
            self._outermost = None
        if (current := self._current) is None:
            return
        if is_embedding(module):
            current.attempt(self._see_embedding, current, module, arguments, output)
        if current.outputs:
            current.attempt(current.see_output, module, output, is_outermost)
        if is_outermost:
            current.attempt(current.see_result, output)

    def see_replay(self) -> None:
        self.is_incomplete |= self._outermost is None and not is_in_backward()

    def erase(self) -> None:
        self.erased += self.trained
        self.trained = []

    def clear(self) -> None:
        self._current = self._outermost = None
        self.trained, self.erased = [], []
        self.is_closed = self.is_incomplete = self._has_left = False

    def facts(self) -> dict[str, Any]:
        """Return what `Fact` of `twinrun/formats/facts.py` says of the batch."""
        passes = [micro_batch for micro_batch in self.trained if micro_batch.given is not None]
        facts: dict[str, Any] = {"erased": len(self.erased)} if self.erased else {}
        if not passes or self.is_incomplete or any(micro_batch.has_failed for micro_batch in self.trained):
            return facts
        facts["given"] = _total([micro_batch.given for micro_batch in passes])
        if len({micro_batch.row_length for micro_batch in passes}) == 1:
            facts["row_length"] = passes[0].row_length
        if all(micro_batch.reached for micro_batch in passes):
            facts["reached"] = _total([digest for micro_batch in passes for digest in micro_batch.reached])
        drawn = [state for micro_batch in passes for state in micro_batch.random]
        return {**facts, "random": zlib.crc32(repr(drawn).encode())} if drawn else facts

    def _add(self, trained: Pass) -> None:
        if not self.is_closed:
            self.trained.append(trained)

    def _see_embedding(self, current: Pass, module: Any, arguments: tuple[Any, ...], output: Any) -> None:
        tokens = arguments[0] if arguments else None
        if (
            not isinstance(tokens, torch.Tensor)
            or not isinstance(output, torch.Tensor)
            or not 0 < tokens.ndim < 3
        ):
            return
        # Looking at the values waits for the device, so a table of tokens is remembered.
        if module not in self._token_tables and not current.has_tokens:
            values = local(tokens)
            if values.shape[-1] > 1 and bool((values.diff() == 1).all()):
                return
            self._token_tables.add(module)
        current.see_embedding(module, tokens, output)


def is_in_backward() -> bool:
    """Tell whether autograd is at work, as when checkpointing runs a layer again."""
    return bool(torch._C._current_graph_task_id() != -1)


def _total(digests: Sequence[Any]) -> list[int]:
    return [
        int(number)
        for number in torch.stack([digest.to(digests[0].device) for digest in digests]).sum(0).tolist()
    ]
