"""Record what a model is given and what its modules return, token by token."""

import collections
import functools
import itertools
import re
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.utils import get_attr_wrapped_model, unwrap_model

from twinrun.formats.trace import CHOICES, LOSS_MASK, PART, TOKEN_LOSSES, Piece
from twinrun.harness.cpu.attention import thd_get_partitioned_indices
from twinrun.harness.handover import Handover
from twinrun.harness.megatron import weights
from twinrun.harness.megatron.holdings import Place

Pieces = list[tuple[str, Piece]]

_LAYER = r"(decoder|mtp)\.layers\.\d+(\.(mtp_model|transformer)_layer(\.layers\.\d+)?)?"
_WATCHED = re.compile(rf"embedding|{_LAYER}\.\w+|decoder\.final_(layer)?norm")
_ROUTER = re.compile(rf"{_LAYER}\.mlp\.router")


class ForwardWatch:
    """A token is known by its place in the global batch, whichever rank and micro-batch it falls to."""

    def __init__(self, model: weights.Model, length: int, *, as_gpt: bool) -> None:
        self._length, self._width = length, unwrap_model(model[0]).config.hidden_size
        self._micro_batches: list[_MicroBatch] = []
        self._first_seen: dict[tuple[str, int], tuple[str, _MicroBatch]] = {}
        self.gradients: Pieces = []
        """Of the modules' outputs, where those are narrower than fp32."""
        for chunk in unwrap_model(list(model)):
            chunk.register_forward_pre_hook(self._record_packing, with_kwargs=True)
            if chunk.post_process:
                chunk.compute_language_model_loss = self._recording_losses(chunk.compute_language_model_loss)
            if chunk.pre_process:
                chunk.embedding.register_forward_pre_hook(self._record_inputs, with_kwargs=True)
            for name, module in weights.with_global_names(chunk, chunk.named_modules(), as_gpt=as_gpt):
                # A later stage with MTP has a copy of the embedding, for other tokens.
                is_copy = name == "embedding" and not chunk.pre_process
                if _WATCHED.fullmatch(name) and any(True for _ in module.parameters()) and not is_copy:
                    module.register_forward_hook(functools.partial(self._record_output, name))
                if _ROUTER.fullmatch(name):
                    module.routing = functools.partial(self._record_routing, name, module.routing)

    def begin(self, rows: np.ndarray, batch_size: int, handover: Handover) -> None:
        """Start to watch a step.

        `rows` says, for each of this rank's micro-batches, which sequences of the global batch it has.
        """
        self._rows, self._batch_size, self._handover = rows, batch_size, handover
        self._calls: collections.Counter[int] = collections.Counter()
        self._micro_batches, self._first_seen, self.gradients = [], {}, []

    def counting(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the function that takes one micro-batch through one chunk of the model, to count its calls."""

        def counted(data: Any, model: Any, *arguments: Any, **options: Any) -> Any:
            rows = self._rows[self._calls[id(model)] % len(self._rows)]
            self._calls[id(model)] += 1
            is_last = get_attr_wrapped_model(model, "post_process")
            self._micro_batches.append(
                micro_batch := _MicroBatch(rows, self._batch_size, self._length, is_last)
            )
            output, loss = forward(data, model, *arguments, **options)
            # Megatron's scripts bind the mask as the first argument of their loss function.
            mask = next(iter(getattr(loss, "args", ())), None)
            if is_last and torch.is_tensor(mask) and micro_batch.places_of(mask) is not None:
                micro_batch.given[LOSS_MASK] = micro_batch.piece(mask)
            return output, loss

        return counted

    def batch(self) -> Pieces:
        """Call on every rank. `times read` adds up across ranks."""
        read = torch.zeros(self._batch_size)
        counts = (
            parallel_state.get_tensor_model_parallel_rank() == parallel_state.get_context_parallel_rank() == 0
        )
        for micro_batch in self._micro_batches:
            read[micro_batch.rows] += counts and micro_batch.is_last
        read = read.to(torch.cuda.current_device())
        torch.distributed.all_reduce(read)
        given = (piece for micro_batch in self._micro_batches for piece in micro_batch.given.items())
        return [*given, ("times read", Place.all_of(read).piece(read))]

    def forward(self) -> Pieces:
        return [piece for micro_batch in self._micro_batches for piece in micro_batch.returned.items()]

    @property
    def _current(self) -> "_MicroBatch | None":
        # Activation recomputation calls the modules again, during the backward pass.
        is_backward = torch._C._current_graph_task_id() != -1
        return self._micro_batches[-1] if self._micro_batches and not is_backward else None

    def _record_packing(self, _: object, __: object, options: dict[str, Any]) -> None:
        if (current := self._current) and (packed := options.get("packed_seq_params")):
            padded = packed.cu_seqlens_q_padded
            current.pack(packed.cu_seqlens_q if padded is None else padded)

    def _record_inputs(self, _: object, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        # Multi-token prediction embeds shifted tokens later on.
        if (current := self._current) and "tokens" not in current.given:
            given = {**dict(zip(("input_ids", "position_ids"), arguments, strict=False)), **options}
            current.given["tokens"] = current.piece(given["input_ids"])
            current.given["positions"] = current.piece(given["position_ids"])

    def _recording_losses(self, compute_loss: Callable[..., Any]) -> Callable[..., Any]:
        def watched(labels: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            losses = compute_loss(labels, *arguments, **options)
            # The model's own loss is the last that it computes.
            if current := self._current:
                if earlier := current.returned.pop(TOKEN_LOSSES, None):
                    current.returned[current.next_name(f"MTP {TOKEN_LOSSES}")] = earlier
                current.given["labels"] = current.piece(labels)
                current.returned[TOKEN_LOSSES] = current.piece(
                    losses[0] if isinstance(losses, tuple) else losses
                )
            return losses

        return watched

    def _record_output(self, name: str, _: object, __: object, output: Any) -> None:
        tensor = output[0] if isinstance(output, tuple) else output
        # Multi-token prediction embeds shifted tokens later on.
        is_shifted = name == "embedding" and (current := self._current) and name in current.returned
        # Anything narrower is one rank's columns of a projection.
        if torch.is_tensor(tensor) and tensor.shape[2:] == (self._width,) and not is_shifted:
            self._record_and_replace(name, tensor)

    def _record_routing(
        self, name: str, route: Callable[..., Any], logits: torch.Tensor, *more: Any, **options: Any
    ) -> Any:
        """Record a router's logits and choices.

        The choices are made from the baseline's logits, so rounding cannot tip one.
        """
        if logits.ndim != 3:
            return route(logits, *more, **options)
        self._record_and_replace(f"{name}{PART}logits", logits)
        routed = route(logits, *more, **options)
        if (current := self._current) and routed[0].numel() == logits.numel():
            by_sequence = routed[0].reshape(logits.shape).transpose(0, 1)
            if current.places_of(by_sequence) is not None:
                current.returned[current.next_name(f"{name}{PART}{CHOICES}")] = current.piece(by_sequence)
        return routed

    def _record_and_replace(self, module: str, tensor: torch.Tensor) -> None:
        by_sequence = tensor.transpose(0, 1)
        # A recomputed output is known by its values, since schedules recompute in orders of their own.
        key = module, zlib.crc32(tensor.detach().float().contiguous().cpu().numpy().data)
        current = self._current
        if current and current.places_of(by_sequence) is not None:
            self._first_seen[key] = current.next_name(module), current
        elif key not in self._first_seen:
            return
        name, micro_batch = self._first_seen[key]
        piece = micro_batch.piece(by_sequence)
        micro_batch.returned.setdefault(name, piece)
        self._handover.replace_output(name, piece, by_sequence)
        if tensor.requires_grad and tensor.element_size() < 4:
            tensor.register_hook(functools.partial(self._gradient, name, micro_batch))

    def _gradient(self, name: str, micro_batch: "_MicroBatch", gradient: torch.Tensor | None) -> Any:
        if gradient is None:
            return None
        by_sequence = gradient.transpose(0, 1)
        self.gradients.append((name, piece := micro_batch.piece(by_sequence)))
        return self._handover.replace_gradient(name, piece, by_sequence).transpose(0, 1).contiguous()


class _MicroBatch:
    def __init__(self, rows: np.ndarray, batch_size: int, length: int, is_last: bool) -> None:
        self.rows, self.is_last = rows, is_last
        self.given: dict[str, Piece] = {}
        self.returned: dict[str, Piece] = {}
        self._shape = batch_size, length
        self._all_places = rows[:, None] * length + np.arange(length)
        self._places = self._context_share(self._all_places, torch.tensor([0, length]))

    def next_name(self, name: str) -> str:
        """Number the name of a module that is called again, such as a repeated MTP layer."""
        names = itertools.chain([name], (f"{name}, call {call}" for call in itertools.count(2)))
        return next(numbered for numbered in names if numbered not in self.returned)

    def pack(self, ends: torch.Tensor) -> None:
        self._places = self._context_share(self._all_places.reshape(1, -1), ends.cpu())

    def places_of(self, by_sequence: torch.Tensor) -> np.ndarray | None:
        """Return the places in the global batch of a tensor's tokens.

        Under sequence parallelism, a tensor-parallel rank has only its run of this rank's tokens.
        """
        runs = np.array_split(self._places, parallel_state.get_tensor_model_parallel_world_size(), 1)
        choices = self._places, runs[parallel_state.get_tensor_model_parallel_rank()]
        return next((places for places in choices if places.shape == by_sequence.shape[:2]), None)

    def piece(self, by_sequence: torch.Tensor) -> Piece:
        if (places := self.places_of(by_sequence)) is None:
            raise ValueError(
                f"twinrun expected {self._places.shape} tokens on this rank, and the model has "
                f"{tuple(by_sequence.shape[:2])}"
            )
        width = by_sequence[0, 0].numel()
        positions = places[..., None] * width + np.arange(width)
        return Place((*self._shape, *by_sequence.shape[2:]), positions.ravel()).piece(by_sequence)

    @staticmethod
    def _context_share(places: np.ndarray, ends: torch.Tensor) -> np.ndarray:
        ranks, rank = (
            parallel_state.get_context_parallel_world_size(),
            parallel_state.get_context_parallel_rank(),
        )
        return places[:, thd_get_partitioned_indices(ends, places.shape[1], ranks, rank).numpy()]
