"""Follow a job's forward passes, clipping and optimizer steps, and never get in its way."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import megatron_steps
from .batch import Batch
from .holdings import Holdings
from .precision import computing_bits, nudge
from .shards import UnplacedError
from .sketch import forget_signs
from .steps import Step
from .writer import Sketched, Writer

_CLIPPERS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")
_FLOAT64_BITS = 52


class Hooks:
    def __init__(self, out: str, steps: int, nudge: int) -> None:
        self._out, self._steps, self._nudge = out, steps, nudge
        self._is_on = True
        self._called: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._inner: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._nudged: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._holdings = Holdings(lambda: list(self._called.values()))
        self._batch = Batch()
        self._unclipped: dict[str, Sketched] = {}
        self._taken: dict[int, int] = {}
        self._bits = self._nudged_bits = _FLOAT64_BITS
        self._step: Any = None
        self._depth = 0

    def attach(self) -> None:
        warnings.filterwarnings(
            "ignore", message=r"Using `torch\.compile\(module\)` when there are global hooks"
        )
        self._forward_hook = torch.nn.modules.module.register_module_forward_pre_hook(self._on_forward)
        register_optimizer_step_pre_hook(functools.partial(self._safely, self._before_step))
        register_optimizer_step_post_hook(functools.partial(self._safely, self._after_step))
        for name in _CLIPPERS:
            if hasattr(torch.nn.utils, name):
                setattr(torch.nn.utils, name, self._watched_clipper(getattr(torch.nn.utils, name)))

    def _safely(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        # Traced by torch.compile, a hook has to add nothing to the graph.
        if torch.compiler.is_compiling() or not self._is_on:
            return None
        try:
            return hook(*arguments)
        except FileExistsError as error:
            self._stop(f"{error.filename} is already there, from an earlier process")
        except Exception as error:
            reason = f"cannot place {error}" if isinstance(error, UnplacedError) else repr(error)
            with contextlib.suppress(Exception):
                self._writer.failure(reason)
            self._stop(reason)
        return None

    def _stop(self, reason: str | None = None) -> None:
        """The optimizer's hooks stay, idle: torch is in a loop over them."""
        self._is_on, self._step = False, None
        self._leave_forward_passes()
        self._holdings = Holdings(list)
        forget_signs()
        if reason:
            with contextlib.suppress(OSError):
                os.write(2, f"twinrun: the recorder stopped, and the job goes on: {reason}\n".encode())

    def _leave_forward_passes(self) -> None:
        """Without the hook, torch.compile would build its graphs again, perhaps with other kernels."""
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        if not counters.get("stats", {}).get("unique_graphs"):
            self._forward_hook.remove()

    @functools.cached_property
    def _writer(self) -> Writer:
        """Made late, since launchers and data loaders import torch too."""
        return Writer(self._out, self._steps, self._nudge)

    def _on_forward(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        if not torch.compiler.is_compiling() and self._is_on:
            # torch does not hand a global hook the keyword arguments.
            self._safely(self._see_call, module, arguments, sys._getframe(1))

    def _see_call(self, module: torch.nn.Module, arguments: tuple[Any, ...], caller: Any) -> None:
        is_training = torch.is_grad_enabled()
        if is_training and not self._taken:
            self._bits = min(self._bits, computing_bits(module, [*module._parameters.values()]))
        if id(module) in self._inner or next(module.parameters(), None) is None:
            return
        if id(module) not in self._called:
            self._called[id(module)] = module
            self._inner.update({id(each): each for each in module.modules() if each is not module})
            megatron_steps.watch(self._watched_megatron_step)
        if is_training:
            if self._nudge and not self._taken:
                self._nudge_once(module)
            self._unclipped.clear()
            self._batch.add(arguments, caller.f_locals.get("kwargs", {}))

    def _nudge_once(self, module: Any) -> None:
        if id(module) in self._nudged:
            return
        self._nudged[id(module)] = module
        # After an evaluation, FSDP's root still holds gathered copies, which the optimizer does not know.
        if hasattr(module, "_get_fsdp_state"):
            module.reshard()
        new = [each for each in module.parameters() if each.requires_grad and id(each) not in self._nudged]
        bits = computing_bits(module, new)
        self._nudged_bits = min(self._nudged_bits, bits)
        for each in new:
            self._nudged[id(each)] = each
            nudge(each, self._nudge, bits)

    def _watched_clipper(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(clip)
        def watched(parameters: Any, *arguments: Any, **options: Any) -> Any:
            if self._is_on:
                parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
                self._safely(self._before_clipping, parameters)
            return clip(parameters, *arguments, **options)

        return watched

    def _before_clipping(self, parameters: list[torch.Tensor]) -> None:
        if self._taken and min(self._taken.values()) >= self._steps and self._step is None:
            return
        unseen = (each for each in self._holdings.of(parameters) if each.name not in self._unclipped)
        self._unclipped.update(
            {each.name: each for each in self._writer.sketched(e.gradient() for e in unseen)}
        )

    def _begins_a_step(self, optimizer: Any) -> bool:
        """An optimizer may step others, or its own base class. The outermost call is the step."""
        self._depth += 1
        if self._depth == 1 and self._taken.get(_key(optimizer), 0) == self._steps:
            self._stop()
        return self._depth == 1 and self._is_on

    def _before_step(self, optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not self._begins_a_step(optimizer):
            if isinstance(self._step, megatron_steps.Step):
                self._step.see_clipped(optimizer)
            return None
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        self._step = step = Step(self._writer, optimizer, self._holdings.of(parameters))
        closure = arguments[1] if len(arguments) > 1 else options.get("closure")
        if not callable(closure):
            step.see_gradients()
            return None

        def watched() -> Any:
            loss = closure()
            self._safely(step.see_gradients)
            return loss

        if len(arguments) > 1:
            return (arguments[0], watched, *arguments[2:]), options
        return arguments, {**options, "closure": watched}

    def _watched_megatron_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def watched(optimizer: Any, *arguments: Any, **options: Any) -> Any:
            self._safely(self._before_megatron_step, optimizer)
            result = step(optimizer, *arguments, **options)
            self._safely(self._after_step, optimizer)
            return result

        return watched

    def _before_megatron_step(self, optimizer: Any) -> None:
        if self._begins_a_step(optimizer):
            if self._nudge and not self._taken:
                megatron_steps.nudge_masters(optimizer)
            self._step = megatron_steps.Step(self._writer, optimizer, list(self._called.values()))

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        step, self._step = self._step, None
        number = self._taken[_key(optimizer)] = self._taken.get(_key(optimizer), 0) + 1
        sections = step.sections(self._unclipped)
        for each in sections["gradient"]:
            self._unclipped.pop(each.name, None)
        facts = {"batch": self._batch.take(), "bits": self._bits, "nudged_bits": self._nudged_bits}
        self._writer.step(sections, step=number, **{**facts, **step.facts()})
        if min(self._taken.values()) == self._steps:
            self._leave_forward_passes()


def _key(optimizer: Any) -> int:
    """A script may make a new optimizer for the same parameters, whose steps go on with the count."""
    groups = optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else ()
    return id(next((each for group in groups for each in group["params"]), optimizer))
