"""Run torchtitan's own `main`, and step in to record each step, to fingerprint and to stop in time."""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torchtitan import train as entry
from torchtitan.components.metrics import _get_metrics_rank
from torchtitan.trainer import Trainer

from twinrun.formats.store import RunFolder
from twinrun.harness.data import rows_hash
from twinrun.harness.patching import wrap
from twinrun.harness.torchtitan import same_batches, weights

_DEGREES = (
    "data_parallel_replicate",
    "data_parallel_shard",
    "tensor_parallel",
    "pipeline_parallel",
    "context_parallel",
    "expert_parallel",
)


@dataclass(frozen=True)
class Orders:
    stored: RunFolder
    attempt: int
    last_step: int | None
    deadline: float | None
    """By `time.monotonic`."""
    pause_at: int | None = None


def train(words: list[str], orders: Orders | None, data_streams: int | None = None) -> None:
    """Run torchtitan's training with twinrun's hooks. `words` are those of `python -m torchtitan.train`."""

    def building(build: Any) -> Any:
        def built(config: Any) -> Any:
            if config.checkpoint.create_seed_checkpoint:
                # torchtitan makes one on a single rank, and a config function may ask for more.
                for kind in _DEGREES:
                    setattr(config.parallelism, f"{kind}_degree", 1)
                config.checkpoint.last_save_in_hf, config.checkpoint.export_dtype = False, "float32"
                config.checkpoint.last_save_model_only = True
                return build(config)
            if data_streams:
                same_batches.read_as_degree(config, data_streams)
            trainer = build(config)
            if orders:
                _Follower(trainer, orders).attach()
            return trainer

        return built

    wrap(Trainer.Config, "build", building)
    sys.argv[1:] = words
    entry.main()


class _Follower:
    def __init__(self, trainer: Any, orders: Orders) -> None:
        self._trainer, self._orders = trainer, orders
        config, layout = trainer.config, trainer.parallel_dims
        schedule = config.parallelism.pipeline_parallel_schedule
        self._is_writer = dist.get_rank() == _get_metrics_rank(parallel_dims=layout, pp_schedule=schedule)
        self._data_ranks = layout.get_mesh("batch").get_group() if layout.dp_enabled else None
        own_sequences = config.training.local_batch_size * trainer.gradient_accumulation_steps
        self._sequences = own_sequences * layout.dp_replicate * layout.dp_shard
        self._record: Callable[[dict[str, float]], None] = lambda _: None
        self._first_step, self._batch_hash, self._step_began = 0, 0, 0.0

    def attach(self) -> None:
        trainer = self._trainer
        wrap(trainer, "train", self._wrap_train)
        wrap(trainer.checkpointer, "load", self._wrap_load)
        wrap(trainer, "should_continue_training", self._wrap_should_continue)
        wrap(trainer, "batch_generator", self._wrap_batch_generator)
        wrap(trainer.metrics_processor, "log", self._wrap_log)
        wrap(trainer.metrics_processor, "log_validation", self._wrap_validation_log)

    def _wrap_train(self, train: Any) -> Any:
        def recorded() -> None:
            with self._orders.stored.recorder(self._orders.attempt) as self._record:
                train()

        return recorded if self._is_writer else train

    def _wrap_load(self, load: Any) -> Any:
        def loaded(**arguments: Any) -> Any:
            has_loaded = load(**arguments)
            self._first_step = self._trainer.step
            if self._first_step == 0:
                fingerprint = weights.fingerprint(self._trainer.model_parts)
                if self._is_writer:
                    self._orders.stored.update(fingerprints={"init": fingerprint})
            return has_loaded

        return loaded

    def _wrap_should_continue(self, should_continue: Any) -> Any:
        def keep_training() -> bool:
            if not should_continue() or self._trainer.step == self._orders.last_step:
                return False
            is_at_pause = self._trainer.step == self._orders.pause_at
            if self._trainer.step > self._first_step and (is_at_pause or self._is_out_of_time()):
                self._save()
                return False
            self._batch_hash, self._step_began = 0, time.perf_counter()
            return True

        return keep_training

    def _is_out_of_time(self) -> bool:
        """Tell whether any rank's time is up.

        Each rank has its own clock, and all must stop at the same step.
        """
        deadline = self._orders.deadline
        return bool(deadline and self._sum(int(time.monotonic() > deadline), None))

    def _save(self) -> None:
        checkpointer, step = self._trainer.checkpointer, self._trainer.step
        if step % checkpointer.interval:
            # Its other way to force a save, `last_step`, may leave out the optimizer.
            checkpointer.interval = step
            checkpointer.save(step)
        checkpointer.maybe_wait_for_saving()

    def _wrap_batch_generator(self, batch_generator: Any) -> Any:
        def batches(loader: Any) -> Iterator[Any]:
            for inputs, labels in batch_generator(loader):
                # `rows_hash` reads bytes, and NumPy has no bf16.
                self._batch_hash += rows_hash(inputs["input"].flatten(1).contiguous().view(torch.uint8))
                yield inputs, labels

        return batches

    def _wrap_log(self, log: Any) -> Any:
        def logged(step: int, loss: float, largest: float, grad_norm: float, extra_metrics: Any) -> None:
            seconds = time.perf_counter() - self._step_began
            row = {
                "step": step,
                "loss": loss,
                "grad_norm": grad_norm,
                "samples": step * self._sequences,
                "tokens": step * self._sequences * self._trainer.config.training.seq_len,
                "step_seconds": seconds,
                "batch_hash": self._sum(self._batch_hash, self._data_ranks)
                if self._data_ranks
                else self._batch_hash,
            }
            if rates := [value for name, value in extra_metrics.items() if name.startswith("lr")]:
                row["learning_rate"] = float(rates[0])
            self._record(row)
            log(step, loss, largest, grad_norm, extra_metrics=extra_metrics)

        return logged

    def _wrap_validation_log(self, log: Any) -> Any:
        def logged(loss: float, step: int, **more: Any) -> None:
            self._record({"step": step, "validation_loss": float(loss)})
            log(loss=loss, step=step, **more)

        return logged

    def _sum(self, number: int, group: Any) -> int:
        total = torch.tensor([number], device=self._trainer.device)
        dist.all_reduce(total, group=group)
        return int(total.item())
