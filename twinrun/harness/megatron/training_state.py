"""One rank's model, optimizer and schedule, whoever built them."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import get_current_global_batch_size
from megatron.core.utils import unwrap_model
from megatron.training import global_vars, training


@dataclass(frozen=True, kw_only=True)
class StepResult:
    loss: float | None
    """None on a rank that does not know it."""
    grad_norm: float | None
    """Before clipping. Megatron computes none without clipping, or for a step that it skips."""
    learning_rate: float


@dataclass(eq=False)
class TrainingState:
    arguments: Namespace
    model: list[Any]
    optimizer: Any
    scheduler: Any

    @property
    def steps_done(self) -> int:
        """Counted from the loaded checkpoint, if there was one."""
        return int(self._progress.iteration)

    @property
    def samples_done(self) -> int:
        """Where Megatron's own data loader would go on."""
        return int(self._progress.consumed_train_samples)

    @property
    def learning_rate(self) -> float:
        return max((float(group["lr"]) for group in self.optimizer.param_groups), default=0.0)

    @property
    def shards_its_optimizer(self) -> bool:
        """If so, a rank's gradients are reduced only where it updates the weights."""
        layer_wise = getattr(self.arguments, "use_layer_wise_distributed_optimizer", False)
        is_named_so = str(self.arguments.optimizer).startswith("dist_")
        return bool(self.arguments.use_distributed_optimizer or layer_wise or is_named_so)

    @property
    def padded_vocabulary(self) -> int:
        return int(unwrap_model(self.model[0]).vocab_size)

    def dealt_rows(self) -> tuple[np.ndarray, int]:
        """Return this rank's sequences of the next global batch, by micro-batch, and the size of that batch.

        Megatron's sampler deals out each round of micro-batches in the order of the data ranks.
        """
        shape = -1, parallel_state.get_data_parallel_world_size(), self.arguments.micro_batch_size
        rounds = np.arange(get_current_global_batch_size()).reshape(shape)
        return rounds[:, parallel_state.get_data_parallel_rank()], rounds.size

    def close(self) -> None:
        """Clear Megatron's global state, so that this process can build another layout."""
        training.destroy_global_state()
        if dist.is_initialized():
            dist.destroy_process_group()

    @property
    def _progress(self) -> Any:
        # Releases before 0.21 count on the arguments themselves.
        return global_vars.get_train_state() if hasattr(global_vars, "get_train_state") else self.arguments
