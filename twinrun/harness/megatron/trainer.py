"""Megatron's GPT model, DDP wrapper and optimizer, built and stepped by Megatron's own functions."""

import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
from megatron.core.utils import get_model_config, unwrap_model
from megatron.training import argument_utils, checkpointing, global_vars, initialize, training
from megatron.training.utils import calc_params_l2_norm

from twinrun.harness.megatron import arguments
from twinrun.harness.megatron.padding import gtp_padding
from twinrun.harness.megatron.patching import returning
from twinrun.spec import Flags


@dataclass(frozen=True, kw_only=True)
class StepResult:
    loss: float
    grad_norm: float | None
    """Before clipping. Megatron computes none without clipping, or for a step that it skips."""
    learning_rate: float


class Trainer:
    """One rank's share of a training. The default process group must exist."""

    def __init__(self, flags: Flags, *, pad_for_alignment: int | None = None) -> None:
        # Megatron reads its own source for the flags' help texts, which is most of a small model's set-up.
        with mock.patch.object(argument_utils.ArgumentGroupFactory, "_get_field_docstrings", returning({})):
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

    @property
    def steps_done(self) -> int:
        """Counted from the loaded checkpoint, if there was one."""
        return int(self._progress.iteration)

    @property
    def samples_done(self) -> int:
        """Where Megatron's own data loader would go on."""
        return int(self._progress.consumed_train_samples)

    @property
    def shards_its_optimizer(self) -> bool:
        """If so, a rank's gradients are reduced only where it updates the weights."""
        layer_wise = getattr(self.arguments, "use_layer_wise_distributed_optimizer", False)
        return bool(self.arguments.use_distributed_optimizer or layer_wise)

    @property
    def padded_vocabulary(self) -> int:
        return int(unwrap_model(self.model[0]).vocab_size)

    def share_of(self, batch: torch.Tensor) -> torch.Tensor:
        """The rows of a global batch that this rank trains on. GTP ranks each take their own."""
        return batch.chunk(parallel_state.get_data_parallel_world_size())[
            parallel_state.get_data_parallel_rank()
        ]

    def step(self, share: torch.Tensor) -> StepResult:
        """Train on this rank's share of a batch, of shape (sequences, sequence length + 1)."""
        micro_batches = share.to(torch.cuda.current_device()).chunk(get_num_microbatches())
        streams = [iter(micro_batches) for _ in self.model]
        learning_rate = max(float(group["lr"]) for group in self.optimizer.param_groups)
        self.arguments.curr_iteration = self.steps_done
        losses, _, _, _, _, grad_norm, *_ = training.train_step(
            _forward,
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

    def sum_over_data_ranks(self, number: int) -> int:
        total = torch.tensor([number], device=torch.cuda.current_device())
        dist.all_reduce(total, group=parallel_state.get_data_parallel_group())
        return int(total.item())

    def parameter_norm(self) -> float:
        return float(calc_params_l2_norm(self.model))

    def save(self) -> None:
        checkpointing.save_checkpoint(self.steps_done, self.model, self.optimizer, self.scheduler, 0)

    def close(self) -> None:
        """Clear Megatron's global state, so that this process can build another layout."""
        training.destroy_global_state()
        if dist.is_initialized():
            dist.destroy_process_group()

    @property
    def _progress(self) -> Any:
        # Releases before 0.21 count on the arguments themselves.
        return global_vars.get_train_state() if hasattr(global_vars, "get_train_state") else self.arguments


def _initialize() -> None:
    options = {"allow_no_cuda": True}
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
    return model(tokens, positions, future, labels=labels), _summed_loss


def _summed_loss(token_losses: torch.Tensor) -> Sequence[Any]:
    total = token_losses.float().sum()
    count = torch.tensor(token_losses.numel(), dtype=torch.int, device=total.device)
    return total, count, {"lm loss": torch.stack([total.detach(), count.float()])}
