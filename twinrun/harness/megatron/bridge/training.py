"""Run Bridge's own `pretrain()`, and write each step's metrics into the run folder from its callbacks."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.bridge.training.callbacks import Callback, CallbackContext
from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size
from megatron.core.utils import unwrap_model

from twinrun.errors import RunFailedError
from twinrun.formats.megatron_output import LOSS
from twinrun.formats.store import RunFolder
from twinrun.harness.megatron.layout import parameter_count, sharded_fingerprint


def train(config: ConfigContainer, stored: RunFolder, attempt: int) -> None:
    with contextlib.ExitStack() as files:
        try:
            pretrain(config, forward_step, callbacks=[_Metrics(stored, attempt, files)])
        except SystemExit as ending:
            if ending.code:
                raise RunFailedError(f"Bridge exited with {ending.code}") from None


class _Metrics(Callback):
    """The last rank writes, since only the pipeline's last stage knows the loss."""

    def __init__(self, stored: RunFolder, attempt: int, files: contextlib.ExitStack) -> None:
        self._stored, self._attempt, self._files = stored, attempt, files
        self._record: Callable[[Mapping[str, float]], None] = lambda _: None
        self._began, self._rate, self._is_evaluating_in_training = 0.0, 0.0, True

    def on_train_start(self, context: CallbackContext) -> None:
        is_writer = dist.get_rank() == dist.get_world_size() - 1
        if is_writer:
            self._record = self._files.enter_context(self._stored.recorder(self._attempt))
        for chunk in unwrap_model(context.model):
            # The map of the shards leaves out the padding, which grows with the tensor-parallel degree.
            chunk.unpadded_vocab_size = context.state.cfg.model.vocab_size
        if context.state.train_state.step == 0:
            fingerprint, parameters = sharded_fingerprint(context.model), parameter_count(context.model)
            if is_writer:
                self._stored.update(fingerprints={"init": fingerprint})
                # An ablation reads it from the log. Bridge prints only the counts of its shards.
                print(f"total parameters: {parameters}", flush=True)

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._began = time.perf_counter()
        self._rate = max((float(group["lr"]) for group in context.optimizer.param_groups), default=0.0)

    def on_train_step_end(self, context: CallbackContext) -> None:
        config, step = context.state.cfg, context.state.train_state.step + 1
        samples = context.state.train_state.consumed_train_samples + get_current_running_global_batch_size()
        peak = torch.cuda.max_memory_allocated()
        self._record(
            {
                "step": step,
                "loss": _number((context.loss_dict or {}).get(LOSS)),
                **({} if context.grad_norm is None else {"grad_norm": float(context.grad_norm)}),
                "learning_rate": self._rate,
                "samples": samples,
                "tokens": samples * config.dataset.seq_length,
                "step_seconds": time.perf_counter() - self._began,
                **({"peak_memory_mb": peak / 2**20} if peak else {}),
            }
        )

    def on_eval_end(self, context: CallbackContext) -> None:
        # After its last step Bridge evaluates once more, on other batches.
        if self._is_evaluating_in_training:
            loss = _number((context.total_loss_dict or {}).get(LOSS))
            self._record({"step": context.state.train_state.step, "validation_loss": loss})

    def on_train_end(self, context: CallbackContext) -> None:
        self._is_evaluating_in_training = False


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)
