"""Record a few steps of one rank, stage by stage, for `diff`.

A run that follows a baseline is handed the baseline's tensors at the start of each stage. A difference
therefore shows in the stage that makes it, and is not carried into the later ones.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from twinrun.errors import RunFailedError
from twinrun.formats.spec import Flags, RunSpec
from twinrun.formats.trace import GRADIENT_NORM, LOSS, REPORTED, Piece, Section, Stage, Trace, whole
from twinrun.harness.data import Text
from twinrun.harness.handover import Handover
from twinrun.harness.megatron import attach, cpu_pretrain, cpu_torch, holdings, reductions
from twinrun.harness.megatron.facts import facts
from twinrun.harness.megatron.forward_watch import ForwardWatch, Pieces
from twinrun.harness.megatron.holdings import Holding, Place
from twinrun.harness.megatron.ranks import build_trainer, join_ranks
from twinrun.harness.megatron.trainer import RankTrainer
from twinrun.harness.megatron.training_state import TrainingState
from twinrun.harness.rerun_noise import RerunNoise, random_stream


@dataclass(frozen=True, kw_only=True)
class Step:
    number: int
    skipped_samples: int
    """How far ahead the learning-rate schedule is, for this step alone."""
    random_gradient_sd: float | None
    """If set, a random gradient replaces the real one, and Newton-Schulz runs in fp32."""


def record(
    spec: dict[str, Any],
    rendezvous: str,
    *,
    steps: list[dict[str, Any]],
    trace: str,
    cache: str,
    baseline: str | None = None,
    rerun: int = 0,
    checkpoints: str | None = None,
    save: bool = False,
    fused_names: bool = False,
) -> dict[str, Any]:
    """Take `steps`, from `checkpoints` if they start after the first. Returns facts about the model."""
    run, planned = RunSpec.from_json(spec), [Step(**step) for step in steps]
    storage: Flags = {"save": checkpoints, "load": checkpoints, "save-interval": 10**9} if checkpoints else {}
    if run.device == "cpu":
        cpu_torch.sum_gradients_in_fp32()
    followed = Trace(Path(baseline)) if baseline else None
    start = functools.partial(_Probe, Trace(Path(trace)), followed, rerun, fused_names)
    if run.ranks == "emulated":
        return _record_in_builtin_loop(
            run, build_trainer(run, rendezvous, storage), planned, start, save=save
        )
    join_ranks(run, rendezvous)
    if run.device == "cpu":
        cpu_pretrain.supply_dataset_helpers(Path(cache))
    # The index of the data is kept beside the traces, for all the runs that are compared.
    flags = {**run.flags, **storage, "data-cache-path": str(Path(trace).with_name("data"))}
    return _record_in_megatrons_loop(
        run, {**flags, "exit-interval": planned[-1].number}, planned, start, save=save
    )


def _record_in_megatrons_loop(
    run: RunSpec, flags: Flags, planned: list[Step], start: "_Start", *, save: bool
) -> dict[str, Any]:
    probes: list[_Probe] = []
    waiting = list(planned)

    def each_step(state: TrainingState, done: int, take: attach.TakeStep) -> None:
        if not probes:
            probes.append(start(state, done, planned[0].number - 1))
        probes[0].take(waiting.pop(0), *state.dealt_rows(), take)

    def each_log(losses: dict[str, float]) -> None:
        probes[0].record_auxiliary_losses(losses)
        if not waiting and not save:
            dist.barrier()
            raise attach.Enough

    attach.train(run, flags, each_step, each_log)
    if waiting:
        raise RunFailedError(f"its script ended before step {waiting[0].number}")
    return probes[0].facts


def _record_in_builtin_loop(
    run: RunSpec, trainer: RankTrainer, planned: list[Step], start: "_Start", *, save: bool
) -> dict[str, Any]:
    """Record the steps in the built-in trainer's loop. Emulated ranks cannot go through `pretrain()`."""
    assert run.data
    arguments, text = trainer.arguments, Text.open(run.data)
    probe, size = start(trainer, trainer.steps_done, planned[0].number - 1), arguments.global_batch_size
    for step in planned:
        number = trainer.samples_done // size + 1
        batch = text.batch(
            seed=arguments.seed, step=number, sequences=size, length=arguments.seq_length, order=0
        )
        rows = np.arange(size).reshape(-1, arguments.micro_batch_size)
        probe.take(step, rows, size, functools.partial(trainer.step, batch % arguments.vocab_size))
    if save:
        trainer.save()
    return probe.facts


class _Probe:
    def __init__(
        self,
        trace: Trace,
        baseline: Trace | None,
        rerun: int,
        fused_names: bool,
        trainer: TrainingState,
        done: int,
        due: int,
    ) -> None:
        """Megatron counts `done` steps, and `due` were taken before."""
        self._trainer, self._trace, self._baseline, self._rerun = trainer, trace, baseline, rerun
        initial = baseline.read(Section(0, "init")) if baseline else {}
        shapes = {name: pieces[0].shape for name, pieces in initial.items()}
        self._shares = holdings.holdings(trainer, shapes, fused_names=fused_names)
        self._held = [share for share in self._shares if share.optimizer is not None]
        self._watch = ForwardWatch(trainer.model, trainer.arguments.seq_length, as_gpt=fused_names)
        self._fused_names = fused_names
        self._reduced_in = reductions.watch(trainer.model)
        self.facts, self._done = facts(trainer), done
        self._record_state(Section(due, "state", resumed=True) if due else Section(0, "init"))

    def _record_state(self, section: Section) -> None:
        """Record the state, and then take the baseline's."""
        has_stepped = section.stage == "state" and not section.resumed
        tensors = list(
            holdings.state(self._trainer, self._shares, has_stepped=has_stepped, as_gpt=self._fused_names)
        )
        pieces = [(name, place.piece(tensor)) for name, place, tensor in tensors]
        self._write(section, [*pieces, *_scalar("iteration", self._done)])
        self._overwrite(tensors, self._baseline_tensors(section._replace(resumed=False)))

    def take(self, step: Step, rows: np.ndarray, batch_size: int, take_step: attach.TakeStep) -> None:
        """Take and record one step. `rows` are this rank's sequences of the global batch, by micro-batch."""
        trainer, self._step = self._trainer, step
        trainer.scheduler.step(step.skipped_samples)
        self._noise = RerunNoise(self._rerun, step.number)
        self._watch.begin(rows, batch_size, self._handover())
        self._exact = [
            (share.parameter, share.parameter.detach().clone()) for share in self._shares if self._rerun
        ]
        for share in self._shares if self._rerun else ():
            factors = self._noise.of_weight(share.name, share.place.shape, share.parameter.dtype)
            _multiply(share.place, share.parameter, factors)

        self._clipped: dict[int, Any] = {}
        self._updates = {id(share): torch.zeros_like(share.held, dtype=torch.float32) for share in self._held}
        with contextlib.ExitStack() as patches:
            patches.enter_context(_wrap_step(trainer.optimizer, self._whole_step))
            for optimizer in {share.optimizer for share in self._held if share.optimizer}:
                patches.enter_context(_wrap_step(optimizer, functools.partial(self._inner_step, optimizer)))
                if step.random_gradient_sd and hasattr(optimizer, "fp32_matmul_prec"):
                    patches.enter_context(mock.patch.object(optimizer, "fp32_matmul_prec", "highest"))
            result = take_step(self._watch.counting)
        # A checkpoint holds no jump, since a resume may work out the schedule's place anew.
        trainer.scheduler.step(-step.skipped_samples)
        self._done += 1

        self._record("batch", self._watch.batch())
        self._record("forward", [*self._watch.forward(), *_scalar(LOSS, result.loss)])
        if not self._baseline:
            self._write(Section(step.number, "forward", backward=True), self._watch.gradients)
        self._note_clipped(share for share in self._held if id(share) not in self._clipped)
        clipped = [(share.name, self._clipped[id(share)]) for share in self._held]
        self._record("clip", [*clipped, *_scalar(GRADIENT_NORM, result.grad_norm or None)])
        self._record(
            "update", [(share.name, share.held_place.piece(self._updates[id(share)])) for share in self._held]
        )
        self._record_state(Section(step.number, "state"))

    def record_auxiliary_losses(self, losses: dict[str, float]) -> None:
        """Record the auxiliary losses of the step just taken. Megatron prints those of its last rank."""
        if dist.get_rank() == dist.get_world_size() - 1:
            named = (_scalar(REPORTED + name, loss) for name, loss in losses.items() if name != "lm loss")
            self._record("forward", [piece for pieces in named for piece in pieces])

    def _whole_step(self, step: Callable[[], Any]) -> Any:
        """Wrap Megatron's step, which starts with reduced gradients and clips them."""
        for parameter, exact in self._exact:
            parameter.data.copy_(exact)
        loss_scale = float(self._trainer.optimizer.get_loss_scale())
        pieces = [
            (share.name, self._gradient(share, loss_scale))
            for share in (self._held if self._trainer.shards_its_optimizer else self._shares)
            if share.parameter.requires_grad
        ]
        self._record("gradient", pieces)
        given = self._baseline_tensors(Section(self._step.number, "gradient"))
        for share in self._shares:
            if sd := self._step.random_gradient_sd:
                given[share.name] = sd * random_stream(share.name, self._step.number, 0).standard_normal(
                    math.prod(share.place.shape)
                )
            if share.name in given and share.parameter.requires_grad:
                share.place.overwrite(share.parameter.main_grad, given[share.name] * loss_scale)
        return step()

    def _gradient(self, share: Holding, loss_scale: float) -> Piece:
        """Return this rank's piece of a gradient, with the narrowest dtype in which it was summed."""
        buffer = share.parameter.main_grad
        piece = share.held_place.piece(buffer.view(-1)[share.span] / loss_scale)
        sent = self._reduced_in.get(share.parameter, buffer.dtype)
        narrowest = min(buffer.dtype, sent, key=lambda dtype: dtype.itemsize)
        return replace(piece, dtype=str(narrowest).removeprefix("torch."))

    def _inner_step(self, optimizer: torch.optim.Optimizer, step: Callable[[], Any]) -> Any:
        """Wrap the step of one torch optimizer, which starts with clipped gradients."""
        shares = [share for share in self._held if share.optimizer is optimizer]
        self._note_clipped(shares)
        gradients = [
            (share.name, share.held_place, share.held_gradient)
            for share in shares
            if share.held_gradient is not None
        ]
        self._overwrite(gradients, self._baseline_tensors(Section(self._step.number, "clip")))
        for name, place, gradient in gradients if self._rerun else ():
            is_coarse = any(share.parameter.dtype != torch.float32 for share in shares)
            factors = self._noise.of_clipped_gradient(name, place.shape, optimizer, is_coarse=is_coarse)
            _multiply(place, gradient, factors)
        before = [share.held.detach().float().clone() for share in shares]
        result = step()
        for share, old in zip(shares, before, strict=True):
            self._updates[id(share)] += share.held.detach().float() - old
        return result

    def _note_clipped(self, shares: Iterable[Holding]) -> None:
        for share in shares:
            gradient = torch.zeros_like(share.held) if share.held_gradient is None else share.held_gradient
            self._clipped[id(share)] = share.held_place.piece(gradient)

    def _handover(self) -> Handover:
        if not self._baseline:
            return Handover()
        outputs, gradients = {}, {}
        for name, pieces in self._baseline.read(Section(self._step.number, "forward")).items():
            outputs[name] = whole(pieces).reshape(pieces[0].shape)
        for name, pieces in self._baseline.read(Section(self._step.number, "forward", backward=True)).items():
            shape, dtype = pieces[0].shape, getattr(torch, pieces[0].dtype)
            factors = self._noise.of_output_gradient(name, shape, dtype) if self._rerun else 1
            gradients[name] = (whole(pieces) * factors).reshape(shape)
        return Handover(outputs, gradients)

    def _baseline_tensors(self, section: Section) -> dict[str, np.ndarray]:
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


_Start = Callable[[TrainingState, int, int], _Probe]


def _multiply(place: Place, tensor: torch.Tensor, factors: np.ndarray) -> None:
    place.overwrite(tensor, whole([place.piece(tensor)]) * factors)


def _wrap_step(optimizer: Any, wrapper: Callable[[Callable[[], Any]], Any]) -> Any:
    step = optimizer.step
    return mock.patch.object(optimizer, "step", lambda: wrapper(step))


def _scalar(name: str, value: float | None) -> Pieces:
    if value is None:
        return []
    tensor = torch.tensor([float(value)])
    return [(name, Place.all_of(tensor).piece(tensor))]
