"""Attach the recorder to a job's modules, clipping and optimizers, and never get in the job's way."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import megatron_steps
from .megatron_steps import MegatronOptimizer, MegatronStep
from .passes import is_capturing, is_in_backward, unobserved
from .precision import autocast_bits
from .recorder import Recorder
from .writer import Request

_CLIPPERS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")

_traced_bits: list[int] = []


def _note_traced_precision() -> int:
    """Note the autocast inside compiled code. torch.compile calls this as it traces, and keeps no trace."""
    _traced_bits[:] = [min([autocast_bits(), *_traced_bits])]
    return 0


# What `torch.compiler.assume_constant_result` does, without its slow import.
_note_traced_precision._dynamo_marked_constant = True  # type: ignore[attr-defined]


class Hooks:
    """The hooks stay for the whole job. Without them, torch.compile would build its graphs again."""

    def __init__(self, request: Request) -> None:
        self._recorder = Recorder(request)
        self._is_on = True
        self._optimizer: Any = None
        """The outermost that is stepping. It may step others, or its own base class."""
        self._depth = self._steps_begun = 0

    def attach(self) -> None:
        # A rank may be told both by `sitecustomize` and by a call.
        if hasattr(torch.nn.Module.zero_grad, "is_recorded"):
            return
        warnings.filterwarnings(
            "ignore", message=r"Using `torch\.compile\(module\)` when there are global hooks"
        )
        register_module_forward_pre_hook(self._before_forward)
        register_module_forward_hook(self._after_forward, always_call=True)
        register_optimizer_step_pre_hook(functools.partial(self._safely, self._before_torch_step))
        register_optimizer_step_post_hook(functools.partial(self._safely, self._after_torch_step))
        for name in _CLIPPERS:
            _patch(torch.nn.utils, name, self._watched_clipper)
        _patch(torch.nn.Module, "zero_grad", self._then(self._see_zero_grad))
        _patch(torch.optim.Optimizer, "add_param_group", self._then(self._see_new_optimizer))
        _patch(torch.amp.GradScaler, "step", self._watched_scaler)
        _patch(torch.cuda.CUDAGraph, "replay", self._then(lambda _: self._recorder.passes.see_replay()))

    def _safely(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        # Traced by torch.compile, a hook has to add nothing to the graph.
        if torch.compiler.is_compiling() or not self._is_on or is_capturing():
            return None
        try:
            return hook(*arguments)
        except Exception as error:
            self._is_on, recorder = False, self._recorder
            with contextlib.suppress(Exception):
                recorder.writer.failure(repr(error), spoils_sketches=recorder.has_sketches_to_take())
            recorder.step = None
            recorder.passes.clear()
            with contextlib.suppress(OSError):
                os.write(2, f"twinrun: the recorder stopped, and the job goes on: {error!r}\n".encode())
        return None

    def _before_forward(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            _note_traced_precision()
        elif not self._recorder.passes.is_outermost(module):
            if self._recorder.is_watching_precision and not is_in_backward():
                self._safely(self._recorder.see_inner_call, module, arguments)
        elif torch.is_grad_enabled() and not is_in_backward():
            # torch does not hand a global hook the keyword arguments.
            keywords = sys._getframe(1).f_locals.get("kwargs", {})
            self._safely(self._recorder.see_outermost_call, module, arguments, keywords)

    def _after_forward(self, module: torch.nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if not torch.compiler.is_compiling() and self._recorder.passes.wants(module):
            self._safely(self._recorder.passes.leave, module, arguments, output)

    def _then(self, see: Callable[[Any], None]) -> Callable[..., Any]:
        """Make a wrapper for a method, which calls `see` with its object afterwards."""

        def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
            def watched(owner: Any, *arguments: Any, **options: Any) -> Any:
                result = method(owner, *arguments, **options)
                self._safely(see, owner)
                return result

            return watched

        return wrap

    def _see_zero_grad(self, _: Any) -> None:
        self._recorder.see_zero_grad()

    def _see_new_optimizer(self, optimizer: Any) -> None:
        """Megatron builds its own optimizers around those of torch, so this is before it can bind `step`."""
        for kind in [*type(optimizer).__mro__, *megatron_steps.optimizer_classes()]:
            _patch(kind, "zero_grad", self._then(self._see_zero_grad))
        for kind in megatron_steps.optimizer_classes():
            _patch(kind, "step", self._watched_megatron_step)
        _patch(megatron_steps.graph_class(), "__call__", self._watched_megatron_step)
        flat = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
        _patch(flat, "clip_grad_norm_", self._watched_fsdp_clipper)
        engine = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
        _patch(engine, "_take_model_step", self._watched_deepspeed_step)

    def _watched_deepspeed_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any, **options: Any) -> Any:
            begun = self._steps_begun
            result = step(*arguments, **options)
            if self._steps_begun == begun and self._recorder.passes.trained:
                self._safely(self._recorder.see_skipped_step)
            return result

        return watched

    def _watched_clipper(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        def watched(parameters: Any, *arguments: Any, **options: Any) -> Any:
            parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            self._safely(self._recorder.before_clipping, parameters)
            return clip(parameters, *arguments, **options)

        return watched

    def _watched_fsdp_clipper(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        def watched(model: Any, *arguments: Any, **options: Any) -> Any:
            self._safely(self._recorder.before_clipping, list(model.parameters()))
            return clip(model, *arguments, **options)

        return watched

    def _watched_scaler(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def watched(scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
            begun = self._steps_begun
            result = step(scaler, optimizer, *arguments, **options)
            if self._steps_begun == begun and not self._depth:
                self._safely(self._see_skipped_step, optimizer)
            return result

        return watched

    def _see_skipped_step(self, optimizer: Any) -> None:
        self._recorder.after_step(self._recorder.torch_optimizer(optimizer), is_skipped=True)

    def _begin(self, optimizer: Any) -> None:
        self._optimizer, self._steps_begun = optimizer, self._steps_begun + 1
        self._recorder.see_precision(min(_traced_bits, default=self._recorder.bits))
        with unobserved():
            self._recorder.before_step(optimizer)

    def _see_gradients(self) -> None:
        with unobserved():
            self._recorder.see_gradients(self._optimizer)

    def _end(self, is_skipped: bool) -> None:
        self._depth -= 1
        if not self._depth:
            optimizer, self._optimizer = self._optimizer, None
            with unobserved():
                self._recorder.after_step(optimizer, is_skipped=is_skipped)

    def _before_torch_step(self, optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:
            if isinstance(self._recorder.step, MegatronStep):
                self._recorder.step.see_clipped(optimizer)
            return None
        self._begin(self._recorder.torch_optimizer(optimizer))
        closure = arguments[1] if len(arguments) > 1 else options.get("closure")
        if not callable(closure):
            return self._see_gradients()

        def watched() -> Any:
            loss = closure()
            self._safely(self._see_gradients)
            return loss

        if len(arguments) > 1:
            return (arguments[0], watched, *arguments[2:]), options
        return arguments, {**options, "closure": watched}

    def _after_torch_step(self, optimizer: Any, *_: Any) -> None:
        # A scaler steps a fused optimizer in any case, and tells it whether to do nothing.
        self._end(self._depth == 1 and bool(getattr(optimizer, "found_inf", False)))

    def _watched_megatron_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def watched(owner: Any, *arguments: Any, **options: Any) -> Any:
            self._safely(self._before_megatron_step, owner)
            result = step(owner, *arguments, **options)
            self._safely(lambda: self._end(isinstance(result, tuple) and not result[0]))
            return result

        return watched

    def _before_megatron_step(self, owner: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            bound_step = getattr(owner, "optimizer_step_func", None)
            self._begin(
                MegatronOptimizer(bound_step.__self__ if bound_step else owner, self._recorder.called)
            )
            self._see_gradients()


def _patch(owner: Any, name: str, wrap: Callable[..., Any]) -> None:
    """Wrap a function that a class or module itself defines, once."""
    original = vars(owner).get(name) if owner else None
    if callable(original) and not hasattr(original, "is_recorded"):
        watched = functools.wraps(original)(wrap(original))
        watched.is_recorded = True  # type: ignore[attr-defined]
        setattr(owner, name, watched)
