"""Record what a model is given and what its modules return, sequence by sequence."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.utils import unwrap_model

from twinrun.harness.megatron import weights
from twinrun.harness.megatron.holdings import Place
from twinrun.trace import TOKEN_LOSSES, Piece

Pieces = list[tuple[str, Piece]]

_WATCHED = re.compile(r"embedding|decoder\.layers\.\d+\.\w+|decoder\.final_layernorm")


class ForwardWatch:
    """A sequence is known by its tokens, so neither its rank nor its place in a micro-batch matters."""

    def __init__(self, model: weights.Model) -> None:
        self._rows: np.ndarray | None = None
        for chunk in unwrap_model(list(model)):
            chunk.register_forward_pre_hook(self._entering)
            chunk.register_forward_hook(self._leaving)
            chunk.compute_language_model_loss = self._with_labels(chunk.compute_language_model_loss)
            for name, module in weights.with_global_names(chunk, chunk.named_modules()):
                if _WATCHED.fullmatch(name) and any(True for _ in module.parameters()):
                    module.register_forward_hook(functools.partial(self._returned, name))
            if chunk.pre_process:
                chunk.embedding.register_forward_pre_hook(self._embedding, with_kwargs=True)

    def begin(self, batch: torch.Tensor, micro_batches: list[torch.Tensor]) -> None:
        """`batch` is the step's global batch, with no two sequences alike, in every arm's order."""
        self._row_of = {tuple(row): index for index, row in enumerate(batch[:, :-1].tolist())}
        self._handed_out, self._calls = micro_batches, dict[torch.nn.Module, int]()
        self._read = np.zeros(len(batch), np.float32)
        self._batch: Pieces = []
        self.forward: Pieces = []

    def batch(self) -> Pieces:
        """Call on every rank. `times read` adds up across ranks."""
        read = torch.from_numpy(self._read).to(torch.cuda.current_device())
        torch.distributed.all_reduce(read)
        return [*self._batch, ("times read", Place.all_of(read).piece(read))]

    def _entering(self, chunk: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        call = self._calls[chunk] = self._calls.get(chunk, -1) + 1
        self._rows = self._identify(self._handed_out[call % len(self._handed_out)][:, :-1])
        self._rows, self._length = self._identify(arguments[0]), arguments[0].size(1)
        self._seen: dict[str, Piece] = {}
        self._inputs: dict[str, Piece] = {}

    def _leaving(self, chunk: Any, _: object, output: torch.Tensor) -> None:
        assert self._rows is not None
        if chunk.post_process:
            self._seen[TOKEN_LOSSES] = self._piece(output)
            if parallel_state.get_tensor_model_parallel_rank() == 0:
                np.add.at(self._read, self._rows, 1)
        self._batch += self._inputs.items()
        self.forward += self._seen.items()
        # Activation recomputation calls the modules again, during the backward pass.
        self._rows = None

    def _embedding(self, _: object, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        # Multi-token prediction embeds shifted tokens later on.
        if self._rows is not None and "tokens" not in self._inputs:
            given = {**dict(zip(("input_ids", "position_ids"), arguments, strict=False)), **options}
            self._rows = self._identify(given["input_ids"])
            self._inputs["tokens"] = self._piece(given["input_ids"])
            self._inputs["positions"] = self._piece(given["position_ids"])

    def _with_labels(self, compute_loss: Callable[..., Any]) -> Callable[..., Any]:
        def watched(labels: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            # The model's own loss is the last that it computes.
            self._inputs["labels"] = self._piece(labels)
            return compute_loss(labels, *arguments, **options)

        return watched

    def _returned(self, name: str, _: object, __: object, output: Any) -> None:
        tensor = output[0] if isinstance(output, tuple) else output
        # Under sequence parallelism a rank has only some positions, and the module is not compared.
        if self._rows is not None and tensor.shape[:2] == (self._length, len(self._rows)):
            self._seen.setdefault(name, self._piece(tensor.transpose(0, 1)))

    def _identify(self, tokens: torch.Tensor) -> np.ndarray:
        """A sequence that was changed on its way keeps the row that it had."""
        return np.fromiter(self._rows_of(tokens), np.int64)

    def _rows_of(self, tokens: torch.Tensor) -> Iterator[int]:
        for index, sequence in enumerate(tokens.tolist()):
            before = 0 if self._rows is None else self._rows[index % len(self._rows)]
            yield self._row_of.get(tuple(sequence), before)

    def _piece(self, by_sequence: torch.Tensor) -> Piece:
        assert self._rows is not None
        width = by_sequence[0].numel()
        positions = self._rows[:, None] * width + np.arange(width)
        return Place((len(self._read), *by_sequence.shape[1:]), positions.ravel()).piece(by_sequence)
