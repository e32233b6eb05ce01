"""Record a few steps of one rank, stage by stage, for `diff`.

A run that follows a baseline is handed the baseline's tensors at the start of each stage. A difference
therefore shows in the stage that makes it, and is not carried into the later ones.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from twinrun.errors import InputError
from twinrun.harness.data import Text
from twinrun.harness.megatron import cpu_torch, holdings
from twinrun.harness.megatron.forward_watch import ForwardWatch, Pieces
from twinrun.harness.megatron.holdings import Holding, Place
from twinrun.harness.megatron.trainer import Trainer
from twinrun.harness.ranks import build_trainer
from twinrun.spec import Flags, RunSpec
from twinrun.trace import GRADIENT_NORM, LOSS, Section, Stage, Trace, qkv_rows, whole

# About what an fp32 sum of a few thousand terms moves by when its order changes.
_FP32_SUM_ROUNDING = 1e-6
_LEAST_TIPPED_SHARE, _LEAST_TIPPED_VALUES = 1 / 32, 1024
_SPARE_SEQUENCES = 8


@dataclass(frozen=True, kw_only=True)
class Step:
    number: int
    skipped_samples: int
    """How far the learning-rate schedule jumps ahead first."""
    random_gradient_sd: float | None
    """If set, a random gradient replaces the real one, and Newton-Schulz runs in fp32."""


def record(
    spec: dict[str, Any],
    rendezvous: str,
    *,
    steps: list[dict[str, Any]],
    trace: str,
    baseline: str | None = None,
    rerun: int = 0,
    checkpoints: str | None = None,
    save: bool = False,
) -> dict[str, Any]:
    """Take `steps`, from `checkpoints` if they start after the first. Returns facts about the model."""
    run, planned = RunSpec.from_json(spec), [Step(**step) for step in steps]
    storage: Flags = {"save": checkpoints, "load": checkpoints, "save-interval": 1} if checkpoints else {}
    trainer = build_trainer(run, rendezvous, storage)
    if run.device == "cpu":
        cpu_torch.sum_gradients_in_fp32()
    assert run.data
    probe = _Probe(
        trainer, Text.open(run.data), Trace(Path(trace)), Trace(Path(baseline)) if baseline else None, rerun
    )
    done = planned[0].number - 1
    probe.settle(Section(done, "state", resumed=True) if done else Section(0, "init"))
    for step in planned:
        probe.take(step)
    if save:
        trainer.save()
    dist.barrier()
    return _facts(trainer)


class _Probe:
    def __init__(
        self, trainer: Trainer, text: Text, trace: Trace, baseline: Trace | None, rerun: int
    ) -> None:
        self._trainer, self._text, self._trace, self._baseline, self._rerun = (
            trainer,
            text,
            trace,
            baseline,
            rerun,
        )
        self._shares = holdings.holdings(trainer)
        self._held = [share for share in self._shares if share.optimizer is not None]
        self._watch = ForwardWatch(trainer.model)

    def settle(self, section: Section) -> None:
        """Record the state, and then take the baseline's."""
        tensors = list(holdings.state(self._trainer, self._shares))
        pieces = [(name, place.piece(tensor)) for name, place, tensor in tensors]
        self._write(section, [*pieces, *_scalar("iteration", self._trainer.steps_done)])
        self._overwrite(tensors, self._of_baseline(section._replace(resumed=False)))

    def take(self, step: Step) -> None:
        trainer, self._step = self._trainer, step
        trainer.scheduler.step(step.skipped_samples)
        batch = self._batch()
        share = trainer.share_of(self._reordered(batch))
        self._watch.begin(batch, list(share.split(trainer.arguments.micro_batch_size)))
        self._exact = [
            (each.parameter, each.parameter.detach().clone()) for each in self._shares if self._rerun
        ]
        for each in self._shares if self._rerun else ():
            nudge = max(torch.finfo(each.parameter.dtype).eps, _FP32_SUM_ROUNDING)
            self._nudge(each.name, each.place, each.parameter, nudge)

        self._clipped: dict[int, Any] = {}
        self._updates = {id(each): torch.zeros_like(each.held, dtype=torch.float32) for each in self._held}
        with contextlib.ExitStack() as patches:
            patches.enter_context(_around(trainer.optimizer, self._whole_step))
            for optimizer in {each.optimizer for each in self._held if each.optimizer}:
                patches.enter_context(_around(optimizer, functools.partial(self._inner_step, optimizer)))
                if step.random_gradient_sd and hasattr(optimizer, "fp32_matmul_prec"):
                    patches.enter_context(mock.patch.object(optimizer, "fp32_matmul_prec", "highest"))
            result = trainer.step(share)

        self._record("batch", self._watch.batch())
        self._record("forward", [*self._watch.forward, *_scalar(LOSS, result.loss)])
        self._note_clipped(each for each in self._held if id(each) not in self._clipped)
        clipped = [(each.name, self._clipped[id(each)]) for each in self._held]
        self._record("clip", [*clipped, *_scalar(GRADIENT_NORM, result.grad_norm or None)])
        self._record(
            "update", [(each.name, each.held_place.piece(self._updates[id(each)])) for each in self._held]
        )
        self.settle(Section(step.number, "state"))

    def _whole_step(self, step: Callable[[], Any]) -> Any:
        """Megatron's step, which starts with reduced gradients and clips them."""
        for parameter, exact in self._exact:
            parameter.data.copy_(exact)
        loss_scale = float(self._trainer.optimizer.get_loss_scale())
        pieces = [
            (each.name, each.held_place.piece(each.parameter.main_grad.view(-1)[each.span] / loss_scale))
            for each in (self._held if self._trainer.shards_its_optimizer else self._shares)
            if each.parameter.requires_grad
        ]
        self._record("gradient", pieces)
        given = self._of_baseline(Section(self._step.number, "gradient"))
        for each in self._shares:
            if sd := self._step.random_gradient_sd:
                given[each.name] = sd * self._random(each.name, 0).standard_normal(
                    math.prod(each.place.shape)
                )
            if each.name in given and each.parameter.requires_grad:
                each.place.overwrite(each.parameter.main_grad, given[each.name] * loss_scale)
        return step()

    def _inner_step(self, optimizer: torch.optim.Optimizer, step: Callable[[], Any]) -> Any:
        """The step of one torch optimizer, which starts with clipped gradients."""
        own = [each for each in self._held if each.optimizer is optimizer]
        self._note_clipped(own)
        gradients = [
            (each.name, each.held_place, each.held_gradient) for each in own if each.held_gradient is not None
        ]
        self._overwrite(gradients, self._of_baseline(Section(self._step.number, "clip")))
        for name, place, gradient in gradients if self._rerun else ():
            is_coarse = any(each.parameter.dtype != torch.float32 for each in own)
            # A gradient made in bf16 has so few distinct mantissas that a small nudge may tip none of them.
            values = 1 if is_coarse else math.prod(place.shape)
            self._nudge(name, place, gradient, _gradient_nudge(optimizer, values))
        before = [each.held.detach().float().clone() for each in own]
        result = step()
        for each, old in zip(own, before, strict=True):
            self._updates[id(each)] += each.held.detach().float() - old
        return result

    def _note_clipped(self, shares: Iterable[Holding]) -> None:
        for each in shares:
            gradient = torch.zeros_like(each.held) if each.held_gradient is None else each.held_gradient
            self._clipped[id(each)] = each.held_place.piece(gradient)

    def _batch(self) -> torch.Tensor:
        arguments = self._trainer.arguments
        size = arguments.global_batch_size
        drawn = self._text.batch(
            seed=arguments.seed,
            step=self._trainer.samples_done // size + 1,
            sequences=size * _SPARE_SEQUENCES,
            length=arguments.seq_length,
            order=0,
        )
        distinct = list({tuple(row[:-1]): row for row in (drawn % arguments.vocab_size).tolist()}.values())
        if len(distinct) < size:
            raise InputError(
                f"diff needs {size} different sequences a step. Use a longer text or seq-length."
            )
        return torch.tensor(distinct[:size])

    def _reordered(self, batch: torch.Tensor) -> torch.Tensor:
        """A rerun's order. Each micro-batch keeps its sequences, on which a router's loss depends."""
        if not self._rerun:
            return batch
        random = self._random("order", self._rerun)
        rows = np.arange(len(batch)).reshape(-1, self._trainer.arguments.micro_batch_size)
        return batch[random.permutation(random.permuted(rows, axis=1)).ravel()]

    def _nudge(self, name: str, place: Place, tensor: torch.Tensor, size: float) -> None:
        """Move each value as rounding might. Reordered sequences leave the sums within one as they were."""
        factors = 1 + size * self._random(name, self._rerun).uniform(-1, 1, math.prod(place.shape))
        place.overwrite(tensor, whole([place.piece(tensor)]) * factors)

    def _random(self, name: str, stream: int) -> np.random.Generator:
        return np.random.default_rng([zlib.crc32(name.encode()), self._step.number, stream])

    def _of_baseline(self, section: Section) -> dict[str, np.ndarray]:
        return (
            {name: whole(pieces) for name, pieces in self._baseline.read(section).items()}
            if self._baseline
            else {}
        )

    def _overwrite(
        self, tensors: Iterable[tuple[str, Place, torch.Tensor]], given: dict[str, np.ndarray]
    ) -> None:
        for name, place, tensor in tensors:
            if name in given:
                place.overwrite(tensor, given[name])

    def _record(self, stage: Stage, pieces: Pieces) -> None:
        self._write(Section(self._step.number, stage), pieces)

    def _write(self, section: Section, pieces: Pieces) -> None:
        self._trace.write(section, dist.get_rank(), pieces)


def _gradient_nudge(optimizer: torch.optim.Optimizer, values: int) -> float:
    """Newton-Schulz in bf16 ignores a change until some value rounds the other way, and then amplifies it.

    A nudge must therefore be sure to tip several values, or a rerun would show no noise where there is much.
    """
    if getattr(optimizer, "fp32_matmul_prec", "highest") == "highest":
        return _FP32_SUM_ROUNDING
    return torch.finfo(torch.bfloat16).eps * min(1, max(_LEAST_TIPPED_SHARE, _LEAST_TIPPED_VALUES / values))


def _around(optimizer: Any, wrapper: Callable[[Callable[[], Any]], Any]) -> Any:
    step = optimizer.step
    return mock.patch.object(optimizer, "step", lambda: wrapper(step))


def _scalar(name: str, value: float | None) -> Pieces:
    if value is None:
        return []
    tensor = torch.tensor([float(value)])
    return [(name, Place.all_of(tensor).piece(tensor))]


def _facts(trainer: Trainer) -> dict[str, Any]:
    arguments = trainer.arguments
    return {
        "qkv_rows": qkv_rows(vars(arguments)),
        "degrees": {
            "the GTP degree": arguments.gtp_weight_remat_size,
            "the tensor-parallel degree": arguments.tensor_model_parallel_size,
            "the expert-parallel degree": arguments.expert_model_parallel_size,
            "the pipeline-parallel degree": arguments.pipeline_model_parallel_size,
            "the data-parallel degree": arguments.data_parallel_size,
            "the number of micro-batches": arguments.global_batch_size
            // (arguments.micro_batch_size * arguments.data_parallel_size * arguments.gtp_weight_remat_size),
        },
        # Megatron draws the weights in turn from one stream for each pipeline stage, so these move the draws.
        "draws": {
            "pipeline-parallel degree": arguments.pipeline_model_parallel_size,
            "number of virtual stages": arguments.virtual_pipeline_model_parallel_size,
            "expert-parallel degree": arguments.expert_model_parallel_size,
            "padded vocabulary": trainer.padded_vocabulary,
        },
    }
