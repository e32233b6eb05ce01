"""Megatron's GPT model, DDP wrapper and optimizer, built and stepped by Megatron's own functions."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import get_model_config
from megatron.training import checkpointing, initialize, training
from megatron.training.utils import calc_params_l2_norm

from twinrun.formats.spec import Flags
from twinrun.harness.megatron import arguments
from twinrun.harness.megatron.padding import gtp_padding
from twinrun.harness.megatron.scripts import pretrain_gpt
from twinrun.harness.megatron.training_state import StepResult, TrainingState


class RankTrainer(TrainingState):
    """One rank's share of a training. The default process group must exist."""

    def __init__(self, flags: Flags, *, pad_for_alignment: int | None = None) -> None:
        self.arguments = arguments.parse(flags, dist.get_world_size())
        config = arguments.configure(self.arguments)
        with arguments.refusals_as_errors():
            _initialize()
            with gtp_padding(pad_for_alignment):
                self.model, self.optimizer, self.scheduler = training.setup_model_and_optimizer(
                    ModelType.encoder_or_decoder,
                    cfg_container=config,
                    pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
                )
        self._config = get_model_config(self.model[0])
        self._config.grad_scale_func = self.optimizer.scale_loss
        self._config.finalize_model_grads_func = finalize_model_grads
        if self.arguments.overlap_grad_reduce:
            pauses = [chunk.no_sync for chunk in self.model]
            self._config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
        for chunk in self.model:
            chunk.train()

    def share_of(self, batch: torch.Tensor) -> torch.Tensor:
        """Return the rows of a global batch that this rank trains on. GTP ranks each take their own."""
        return batch.chunk(parallel_state.get_data_parallel_world_size())[
            parallel_state.get_data_parallel_rank()
        ]

    def step(self, share: torch.Tensor, wrap: Callable[[Any], Any] = lambda forward: forward) -> StepResult:
        """Train on this rank's share of a batch, of shape (sequences, sequence length + 1).

        `wrap` may put something around the function that takes one micro-batch.
        """
        micro_batches = share.to(torch.cuda.current_device()).chunk(get_num_microbatches())
        streams = [iter(micro_batches) for _ in self.model]
        learning_rate = self.learning_rate
        self.arguments.curr_iteration = self.steps_done
        losses, _, _, _, _, grad_norm, *_ = training.train_step(
            wrap(_forward),
            streams if len(streams) > 1 else streams[0],
            self.model,
            self.optimizer,
            self.scheduler,
            self._config,
            get_forward_backward_func(),
            iteration=self.steps_done,
        )
        self._progress.iteration += 1
        self._progress.consumed_train_samples += self.arguments.global_batch_size
        # Only the last pipeline stage knows the loss.
        loss = torch.tensor([float(losses.get("lm loss", math.nan))], device=torch.cuda.current_device())
        dist.broadcast(loss, src=dist.get_world_size() - 1)
        return StepResult(
            loss=loss.item(),
            grad_norm=None if grad_norm is None else float(grad_norm),
            learning_rate=learning_rate,
        )

    @torch.no_grad()
    def evaluate(self, sequences: torch.Tensor) -> float:
        """Return the mean loss of all these sequences, whatever the batch size and the layout."""
        size, device = self.arguments.global_batch_size, torch.cuda.current_device()
        sums = torch.zeros(2, dtype=torch.float64, device=device)
        for chunk in self.model:
            chunk.eval()
        for first in range(0, len(sequences), size):
            # The last batch is filled up with rows that do not count.
            places = self.share_of(torch.arange(first, first + size))
            rows, counts = sequences[places % len(sequences)].to(device), (places < len(sequences)).to(device)
            parts = list(
                zip(*(tensor.chunk(get_num_microbatches()) for tensor in (rows, counts)), strict=True)
            )
            streams = [iter(parts) for _ in self.model]
            outputs = get_forward_backward_func()(
                forward_step_func=_forward_to_evaluate,
                data_iterator=streams if len(streams) > 1 else streams[0],
                model=self.model,
                num_microbatches=len(parts),
                seq_length=sequences.size(1) - 1,
                micro_batch_size=len(parts[0][0]),
                forward_only=True,
            )
            sums += sum(output["sums"] for output in outputs)
        for chunk in self.model:
            chunk.train()
        # Tensor-parallel ranks repeat both the sum and the count.
        dist.all_reduce(sums)
        return float(sums[0] / sums[1])

    def sum_over_data_ranks(self, number: int) -> int:
        total = torch.tensor([number], device=torch.cuda.current_device())
        dist.all_reduce(total, group=parallel_state.get_data_parallel_group())
        return int(total.item())

    def parameter_norm(self) -> float:
        return float(calc_params_l2_norm(self.model))

    def save(self) -> None:
        checkpointing.save_checkpoint(self.steps_done, self.model, self.optimizer, self.scheduler, 0)


def _initialize() -> None:
    options = {"allow_no_cuda": True, "get_embedding_ranks": pretrain_gpt.embedding_ranks}
    if "training" in inspect.signature(initialize.initialize_megatron).parameters:
        options["training"] = True
    # That step compiles the index builder of Megatron's datasets, which are not used here.
    with mock.patch.object(initialize, "_compile_dependencies"):
        initialize.initialize_megatron(**options)


def _forward(micro_batches: Iterator[torch.Tensor], model: torch.nn.Module) -> tuple[torch.Tensor, Any]:
    sequences = next(micro_batches)
    tokens, labels = sequences[:, :-1].contiguous(), sequences[:, 1:].contiguous()
    length = tokens.size(1)
    positions = torch.arange(length, device=tokens.device).expand_as(tokens)
    future = torch.ones(1, 1, length, length, dtype=torch.bool, device=tokens.device).triu(1)
    local_batch = pretrain_gpt.context_share(
        {"tokens": tokens, "position_ids": positions, "attention_mask": future, "labels": labels}
    )
    return model(
        local_batch["tokens"],
        local_batch["position_ids"],
        local_batch["attention_mask"],
        labels=local_batch["labels"],
    ), _summed_loss


def _summed_loss(token_losses: torch.Tensor) -> Sequence[Any]:
    total = token_losses.float().sum()
    count = torch.tensor(token_losses.numel(), dtype=torch.int, device=total.device)
    return total, count, {"lm loss": torch.stack([total.detach(), count.float()])}


def _forward_to_evaluate(
    micro_batches: Iterator[tuple[torch.Tensor, torch.Tensor]], model: torch.nn.Module
) -> tuple[torch.Tensor, Any]:
    sequences, counts = next(micro_batches)

    def counted(token_losses: torch.Tensor) -> Sequence[Any]:
        kept = token_losses[counts].double()
        total, count, _ = _summed_loss(kept)
        return total, count, {"sums": torch.stack([kept.sum(), count.double()])}

    return _forward(iter([sequences]), model)[0], counted
