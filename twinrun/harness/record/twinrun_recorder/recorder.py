"""Decide what counts as a step, and what is recorded of each."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from . import batch, outputs, tokens
from .facts import OptimizerFacts, kinds, settings_of, step_count
from .holdings import Holdings
from .megatron_steps import MegatronOptimizer
from .models import data_parallel_rank
from .passes import Passes, unobserved
from .precision import FLOAT64_BITS, computing_bits, nudge
from .shards import UnplacedError
from .sketch import forget_signs
from .steps import TorchOptimizer, has_gradient
from .stopping import exit_with_the_others
from .writer import Request, Sketched, Writer

# Ranks that are waiting for an earlier pipeline stage have to see first that all have stopped.
_LINGER_SECONDS = 0.5


class Recorder:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._called: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._holdings = Holdings(self.called)
        self._optimizers: dict[int, OptimizerFacts] = {}
        self._first = OptimizerFacts(0)
        self._nudged: dict[int, tuple[Any, int]] = {}
        self._unclipped: dict[str, Sketched] = {}
        self._unplaced: str | None = None
        self._visible: list[Sketched] = []
        self._settings: list[dict[str, float]] = []
        self._rates: list[float] = []
        self._after_warm_up = 0
        self._has_gradient = self._reads_data = self._was_cleared = False
        self._nudged_bits = FLOAT64_BITS
        self.bits = FLOAT64_BITS
        self.passes = Passes()
        self.steps = 0
        """As many as the optimizer that is farthest on has taken."""
        self.step: Any = None
        """The recorded step that is under way."""
        self.is_watching_precision = True
        """Whether the coming step is recorded or nudged."""

    @functools.cached_property
    def writer(self) -> Writer:
        """Made late, since launchers and data loaders import torch too."""
        return Writer(self._request)

    def called(self) -> list[torch.nn.Module]:
        return list(self._called.values())

    def torch_optimizer(self, optimizer: Any) -> TorchOptimizer:
        return TorchOptimizer(optimizer, self._holdings)

    def has_sketches_to_take(self) -> bool:
        return self.steps + 1 < self._request.start + self._request.steps

    def see_outermost_call(
        self, module: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> None:
        # A loss belongs to the pass before it. A transform of the data belongs to none.
        if next(module.parameters(), None) is None:
            self.passes.enter_without_weights(module)
            return
        if self._request.stop_after and self._is_past_the_stop():
            self._exit(linger=_LINGER_SECONDS)
        self._called[id(module)] = module
        self._unclipped.clear()
        if self.is_watching_precision:
            self.see_precision(computing_bits(module.modules()))
            self._nudge(module)
        depth = self._is_recorded(self.steps + 1) * (1 + (self.steps + 1 == self._request.start))
        self.passes.enter(module, arguments, keywords, depth)

    def see_inner_call(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        # Accelerate, for one, turns autocast on inside the model's `forward`.
        if self.is_watching_precision and self.see_precision(computing_bits([module])):
            for model in self.called() if self.passes.is_at_its_start() else ():
                self._nudge(model, reshard=False)
        self.passes.enter_inner(module, arguments)

    def see_precision(self, bits: int) -> bool:
        """Note a length of mantissa, and tell whether it is the shortest so far."""
        is_shorter, self.bits = bits < self.bits, min(bits, self.bits)
        return is_shorter

    def see_zero_grad(self) -> None:
        self._was_cleared = True
        firsts = {id(micro_batch.first): micro_batch.first for micro_batch in self.passes.trained}
        models = [*firsts.values(), *self._holdings.models()]
        # It may have been another model's optimizer, or one of several.
        if (
            firsts
            and not self.passes.is_closed
            and not has_gradient(weight for model in models for weight in model.parameters())
        ):
            if any(trained.has_overflowed() for trained in self.passes.trained):
                self.see_skipped_step()
            else:
                self.passes.erase()

    def see_skipped_step(self) -> None:
        """Count the passes so far as a step that a script's or DeepSpeed's loss scaler did not take."""
        self._first.iterations += 1
        self.writer.fact({"optimizer": 0, **self.passes.facts(), "is_skipped": True})
        self.passes.clear()

    def before_clipping(self, parameters: list[torch.Tensor]) -> None:
        if any(
            self._is_recorded(steps + 1)
            for steps in [known.steps for known in self._optimizers.values()] or [0]
        ):
            with contextlib.suppress(UnplacedError), unobserved():
                unseen = [held for held in self._holdings.of(parameters) if held.name not in self._unclipped]
                sketches = self.writer.sketched(held.gradient() for held in unseen)
                self._unclipped.update({sketch.name: sketch for sketch in sketches})

    def before_step(self, optimizer: Any) -> None:
        # A job whose passes no hook sees has not been stopped yet.
        if self._request.stop_after and self._is_past_the_stop():
            self._exit()
        known = self._optimizers.get(optimizer.key())
        number = 1 + (known.steps if known else 0)
        self._settings = [settings_of(group) for group in optimizer.groups()]
        self.step = self._unplaced = None
        try:
            if (
                isinstance(optimizer, MegatronOptimizer)
                and self._request.nudge
                and number == self._request.start
            ):
                optimizer.nudge_masters()
            if self._is_recorded(number):
                self.step = optimizer.begin(self.writer)
        except UnplacedError as error:
            self._unplaced = str(error)
            # The model's own weights may still be whole, as under ZeRO's first two stages.
            is_first = known is self._first or not self._optimizers
            weights = self._holdings.placeable_weights() if is_first else ()
            self._visible = self.writer.sketched_where_possible(weights)

    def see_gradients(self, optimizer: Any) -> None:
        """Take the moment at which the gradients are whole: as `step` begins, or after its closure."""
        if self.passes.is_closed:
            return
        self.passes.is_closed = True
        self._has_gradient = bool(self.passes.trained) or optimizer.has_gradient()
        if self._has_gradient and not self.passes.trained:
            # They were moved before they were cleared, as to master weights.
            self.passes.trained, self.passes.erased = self.passes.erased, []
        if hasattr(self.step, "see_gradients"):
            self.step.see_gradients()

    def after_step(self, optimizer: Any, *, is_skipped: bool) -> None:
        step, self.step = self.step, None
        # Loading a checkpoint may take a step on zeros, to make the optimizer allocate its state.
        if not (is_skipped or self._has_gradient or self.passes.erased):
            self.passes.clear()
            return
        new = OptimizerFacts(len(self._optimizers)) if self._optimizers else self._first
        known = self._optimizers.setdefault(optimizer.key(), new)
        known.iterations += 1
        fact = {"optimizer": known.number, "count": step_count(optimizer), **self.passes.facts()}
        self._reads_data |= "given" in fact
        if not known.steps:
            ranks = (data_parallel_rank(model) for model in [*self.called(), *optimizer.models()])
            with contextlib.suppress(AttributeError, AssertionError):
                fact["data_rank"] = next((rank for rank in ranks if rank is not None), None)
        if is_skipped:
            self.writer.fact({**fact, "is_skipped": True})
        else:
            known.steps += 1
            self.steps = max(self.steps, known.steps)
            fact |= known.changes(optimizer, self._settings)
            if self._is_recorded(known.steps):
                self._write_step(optimizer, step, known)
            self.writer.fact(fact if self._was_cleared or known.number else {**fact, "is_cleared": False})
            self._plan_ahead(known)
        self.passes.clear()
        self._was_cleared &= known.number > 0

    def _write_step(self, optimizer: Any, step: Any, known: OptimizerFacts) -> None:
        stepped = {name for known in self._optimizers.values() for name in known.names}
        is_first = known.steps == self._request.start and not known.number
        sections = (
            step.sections(self._unclipped, stepped, is_first=is_first) if step else {"weights": self._visible}
        )
        for gradient in sections.get("gradient", ()):
            self._unclipped.pop(gradient.name, None)
        degrees = step.degrees() if step else {}
        passes = [micro_batch for micro_batch in self.passes.trained if micro_batch.given is not None]
        # Under context parallelism a rank has pieces of rows, whose hashes say nothing of the whole.
        has_rows = degrees.get("the context-parallel degree", 1) == 1
        line = {
            "step": known.steps,
            "iteration": known.iterations,
            "batch": batch.row_fingerprints(micro_batch.inputs for micro_batch in passes if has_rows),
            "bits": min([self.bits, *(weight.bits for weight in sections.get("weights", ()))]),
            "nudged_bits": self._nudged_bits,
            "optimizers": kinds(optimizer),
            "degrees": degrees,
            "unplaced": self._unplaced,
        }
        followed = [
            micro_batch.outputs
            for micro_batch in passes
            if micro_batch.outputs and micro_batch.outputs.tokens
        ]
        sketches: list[torch.Tensor] = []
        if followed and len(followed) == len(passes) and not self.passes.is_incomplete:
            line["tokens"] = tokens.summary(
                [micro_batch.tokens for micro_batch in followed if micro_batch.tokens]
            )
            line["outputs"], sketches = outputs.summed(followed, optimizer.module_names())
        self.writer.step(sections, sketches, line)

    def _plan_ahead(self, known: OptimizerFacts) -> None:
        request = self._request
        if not known.number and not self._after_warm_up:
            self._rates = [
                *self._rates[-2:],
                max((group.get("lr", 0) for group in self._settings), default=0),
            ]
            has_peaked = len(self._rates) == 3 and self._rates[0] < self._rates[1] >= self._rates[2]
            # The first steps may be too short to show a fault of the update.
            if has_peaked and known.steps >= request.start + request.steps:
                self._after_warm_up = known.steps + 1
        self.is_watching_precision = self._is_recorded(self.steps + 1) or self.steps + 1 == request.start
        if not self.is_watching_precision:
            forget_signs()
            self._nudged.clear()
        is_last = known.steps + request.resumed_at == request.stop_after
        if is_last and not self._reads_data and self.writer.ranks > 1:
            # A later pipeline stage would wait for ever for its next pass to begin.
            threading.Thread(target=self._exit, daemon=True).start()

    def _is_recorded(self, number: int) -> bool:
        request = self._request
        is_wanted = request.start <= number < request.start + request.steps or number == self._after_warm_up
        return request.steps > 0 and is_wanted and not ("writer" in vars(self) and self.writer.is_restarted)

    def _is_past_the_stop(self) -> bool:
        """Wait a step for a second optimizer that has its own pass, but not for one that has stopped."""
        last = self._request.stop_after - self._request.resumed_at
        counts = [known.steps for known in self._optimizers.values()]
        return bool(counts) and (min(counts) >= last or self.steps > last)

    def _exit(self, linger: float = 0) -> None:
        request, writer = self._request, self.writer
        exit_with_the_others(Path(request.out), request.stop_after, writer.rank, writer.ranks, linger=linger)

    def _nudge(self, module: Any, *, reshard: bool = True) -> None:
        if not self._request.nudge or self.steps + 1 != self._request.start:
            return
        # After an evaluation, FSDP's root still holds gathered copies, which the optimizer does not know.
        if reshard and hasattr(module, "_get_fsdp_state") and not self._nudged:
            module.reshard()
        if self._nudged.get(id(module), (None, FLOAT64_BITS + 1))[1] <= self.bits:
            return
        self._nudged[id(module)] = module, self.bits
        for weight in module.parameters():
            if weight.requires_grad and self._nudged.get(id(weight), (None, FLOAT64_BITS + 1))[1] > self.bits:
                self._nudged[id(weight)] = weight, self.bits
                nudge(weight, self._request.nudge, self.bits)
                self._nudged_bits = min(self._nudged_bits, self.bits)
