"""Sketch one step of Megatron's optimizer, which unscales, clips and steps on masters or their slices."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from . import megatron_shards
from .holdings import Located
from .models import models, unwrapped
from .shards import UnplacedError, local
from .steps import moved
from .writer import Sketched, Writer


def watch(wrap: Callable[[Any], Any]) -> None:
    """Wrap `step` in every optimizer class of Megatron, if the job has imported it."""
    module = sys.modules.get("megatron.core.optimizer.optimizer")
    kinds = [module.MegatronOptimizer] if module else []
    while kinds:
        kind = kinds.pop()
        kinds += kind.__subclasses__()
        if "step" in vars(kind) and not hasattr(kind.step, "is_recorded"):
            kind.step = wrap(kind.step)
            kind.step.is_recorded = True


def nudge_masters(optimizer: Any) -> None:
    """Move them as the weights were moved, or the first step would copy the old values back."""
    for wrapper in _leaves(optimizer):
        for parameter, held, span in _owned(wrapper):
            if held.dtype != parameter.dtype:
                own = local(parameter) if span is None else local(parameter).view(-1)[span.start : span.stop]
                local(held).add_(own.to(held.dtype) - local(held).to(own.dtype))


class Step:
    """Made as the outermost `step` begins."""

    def __init__(self, writer: Writer, optimizer: Any, called: Sequence[Any]) -> None:
        self._writer, self._wrappers = writer, list(_leaves(optimizer))
        owned = {id(each): (held, span) for wrapper in self._wrappers for each, held, span in _owned(wrapper)}
        self._chunks = _chunks(called) or _chunks(models(called))
        weights, gradients, self._held = [], [], []
        unscale = 1 / float(optimizer.get_loss_scale()) if self._wrappers else 1.0
        for chunk in self._chunks:
            for name, parameter, place in megatron_shards.placed(chunk):
                weights.append(Located(name, parameter, place))
                if id(parameter) not in owned:
                    continue
                # Under a distributed optimizer, only the part that this rank updates has been reduced.
                held, span = owned[id(parameter)]
                place, gradient = dataclasses.replace(place, span=span), _gradient(parameter, span)
                gradients.append(Located(name, gradient, place, unscale))
                self._held.append(Located(name, held, place))
        if not weights:
            raise UnplacedError("the parameters of Megatron's optimizer: no model of Megatron's has them")
        self._weights, self._gradients = writer.sketched(weights), writer.sketched(gradients)
        self._before = writer.sketched(self._held)
        self._clipped: dict[int, Sketched] = {}

    def see_clipped(self, optimizer: Any) -> None:
        """As one of the torch optimizers inside begins its own step."""
        own = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for index, each in enumerate(self._held):
            if id(each.values) in own and index not in self._clipped:
                gradient = getattr(each.values, "decoupled_grad", getattr(each.values, "grad", None))
                (self._clipped[index],) = self._writer.sketched([each._replace(values=gradient)])

    def sections(self, _: Mapping[str, Sketched]) -> dict[str, list[Sketched]]:
        return {
            "weights": self._weights,
            "gradient": self._gradients,
            "clip": [self._clipped.get(index, each) for index, each in enumerate(self._gradients)],
            "update": moved(self._before, self._writer.sketched(self._held)),
        }

    def facts(self) -> dict[str, Any]:
        degrees = megatron_shards.degrees(self._chunks[0])
        facts = {
            "optimizers": sorted({type(each.optimizer).__name__ for each in self._wrappers}),
            "degrees": degrees,
        }
        # There a rank is given pieces of sequences, whose fingerprints say nothing of the whole.
        return {**facts, "batch": {}} if degrees["the context-parallel degree"] > 1 else facts


def _chunks(modules: Sequence[Any]) -> list[Any]:
    inner = {id(each): each for each in map(unwrapped, modules)}
    return [each for each in inner.values() if hasattr(each, "config") and hasattr(each, "pre_process")]


def _leaves(optimizer: Any) -> Iterator[Any]:
    if hasattr(optimizer, "chained_optimizers"):
        for chained in optimizer.chained_optimizers:
            yield from _leaves(chained)
    elif optimizer.optimizer is not None:
        yield optimizer


def _owned(wrapper: Any) -> Iterator[tuple[Any, Any, range | None]]:
    """Each parameter that `wrapper` updates, the tensor that it steps on, and that one's span if a slice."""
    if hasattr(wrapper, "shard_fp32_groups"):
        if getattr(wrapper.config, "use_precision_aware_optimizer", False):
            raise UnplacedError("the master weights: --use-precision-aware-optimizer keeps them out of sight")
        parameters = [*wrapper.model_float16_groups, *wrapper.model_fp32_groups]
        slices = [*wrapper.shard_fp32_from_float16_groups, *wrapper.shard_fp32_groups]
        for group, members in enumerate(parameters):
            for index, parameter in enumerate(members):
                span = wrapper._get_model_param_range_map(parameter)["param"]
                yield parameter, slices[group][index], range(span.start, span.end)
        return
    halves = (each for group in getattr(wrapper, "float16_groups", ()) for each in group)
    yield from ((each, each.main_param, None) for each in halves)
    yield from ((each, each, None) for group in wrapper.optimizer.param_groups for each in group["params"])


def _gradient(parameter: Any, span: range | None) -> Any:
    gradient = getattr(parameter, "main_grad", parameter.grad)
    return gradient if gradient is None or span is None else gradient.view(-1)[span.start : span.stop]
