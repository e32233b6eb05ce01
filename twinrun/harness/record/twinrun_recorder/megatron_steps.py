"""Read and sketch the steps of Megatron's optimizer, which unscales, clips and steps on masters or slices."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from . import megatron_shards
from .holdings import Located, saved_buffers
from .models import is_megatron_chunk, models, named_modules, unwrapped
from .shards import UnplacedError, local
from .steps import kept_for, moved
from .writer import Sketched, Writer


def optimizer_classes() -> Iterator[type]:
    """Yield every optimizer class of Megatron, if the job has imported it."""
    module = sys.modules.get("megatron.core.optimizer.optimizer")
    kinds = [module.MegatronOptimizer] if hasattr(module, "MegatronOptimizer") and module else []
    while kinds:
        yield (kind := kinds.pop())
        kinds += kind.__subclasses__()


def graph_class() -> type | None:
    """Return the class that stands in for `step` under --optimizer-cuda-graph, and replays it."""
    module = sys.modules.get("megatron.core.optimizer.optimizer_cuda_graph")
    return getattr(module, "OptimizerCudaGraphWrapper", None)


class MegatronOptimizer:
    """Answers what `TorchOptimizer` does."""

    def __init__(self, optimizer: Any, called: Callable[[], list[Any]]) -> None:
        self.optimizer, self._called = optimizer, called
        self.wrappers = list(_leaves(optimizer))

    def inner(self) -> list[Any]:
        return [wrapper.optimizer for wrapper in self.wrappers]

    def key(self) -> int:
        return id(self.optimizer)

    def groups(self) -> list[dict[str, Any]]:
        return [group for inner in self.inner() for group in inner.param_groups if group["params"]]

    def names(self, group: Mapping[str, Any]) -> list[str]:
        with contextlib.suppress(UnplacedError):
            named = {
                id(parameter): name
                for chunk in self.models()
                for name, parameter, _ in megatron_shards.placed(chunk)
            }
            masters = {id(held): named.get(key) for key, (held, _) in self.owned().items()}
            return list(filter(None, (masters.get(id(tensor)) for tensor in group["params"])))
        return []

    def models(self) -> list[Any]:
        return _chunks(self._called()) or _chunks(models(self._called()))

    def has_gradient(self) -> bool:
        return True

    def module_names(self) -> dict[int, str]:
        roots = [*self._called(), *self.models()]
        return {id(module): prefix.rstrip(".") for root in roots for prefix, module in named_modules(root)}

    def owned(self) -> dict[int, tuple[Any, range | None]]:
        """Map each parameter's id to the tensor that is stepped on for it, and that one's span if a slice."""
        return {
            id(parameter): (held, span)
            for wrapper in self.wrappers
            for parameter, held, span in _owned(wrapper)
        }

    def begin(self, writer: Writer) -> MegatronStep:
        return MegatronStep(writer, self)

    def nudge_masters(self) -> None:
        """Move them as the weights were moved, or the first step would copy the old values back."""
        for wrapper in self.wrappers:
            for parameter, held, span in _owned(wrapper):
                if held is not parameter and held.dtype != parameter.dtype:
                    weights = (
                        local(parameter)
                        if span is None
                        else local(parameter).view(-1)[span.start : span.stop]
                    )
                    local(held).add_(weights.to(held.dtype) - local(held).to(weights.dtype))


class MegatronStep:
    """Made as the outermost `step` begins."""

    def __init__(self, writer: Writer, optimizer: MegatronOptimizer) -> None:
        self._writer, self._chunks, owned = writer, optimizer.models(), optimizer.owned()
        weights, gradients, self._held = [], [], []
        unscale = 1 / float(optimizer.optimizer.get_loss_scale()) if optimizer.wrappers else 1.0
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
            raise UnplacedError("no model of Megatron's has the parameters of Megatron's optimizer")
        self._weights, self._gradients = writer.sketched(weights), writer.sketched(gradients)
        self._before = writer.sketched(self._held)
        states = [inner.state for inner in optimizer.inner()]
        self._state = writer.sketched_where_possible(
            located
            for held in self._held
            if held.values is not None
            for located in kept_for(held.values, states, functools.partial(_with_values, held))
        )
        self._clipped: dict[int, Sketched] = {}

    def see_clipped(self, optimizer: Any) -> None:
        """Sketch the gradients of one of the torch optimizers inside, as it begins its own step."""
        stepped = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        for index, held in enumerate(self._held):
            if id(held.values) in stepped and index not in self._clipped:
                self._clipped[index] = self._stepped_gradient(held)

    def sections(self, *_: Any, **__: Any) -> dict[str, list[Sketched]]:
        # A CUDA graph steps the inner optimizers unseen, and leaves their gradients behind.
        clipped = [
            self._clipped.get(index) or self._stepped_gradient(held) for index, held in enumerate(self._held)
        ]
        # Only a whole model numbers its layers as one rank would.
        whole = [chunk for chunk in self._chunks if chunk.pre_process and chunk.post_process]
        return {
            "weights": self._weights,
            "gradient": self._gradients,
            "clip": clipped,
            "update": moved(self._before, self._writer.sketched(self._held)),
            "state": self._state,
            "buffers": self._writer.sketched_where_possible(
                buffer for chunk in whole for buffer in saved_buffers(chunk)
            ),
        }

    def degrees(self) -> dict[str, int]:
        return megatron_shards.degrees(self._chunks[0])

    def _stepped_gradient(self, held: Located) -> Sketched:
        gradient = getattr(held.values, "decoupled_grad", getattr(held.values, "grad", None))
        return self._writer.sketched([_with_values(held, gradient)])[0]


def _with_values(located: Located, values: Any) -> Located:
    return located._replace(values=values)


def _chunks(modules: Sequence[Any]) -> list[Any]:
    inner = {id(module): module for module in map(unwrapped, modules)}
    return [module for module in inner.values() if is_megatron_chunk(module)]


def _leaves(optimizer: Any) -> Iterator[Any]:
    if hasattr(optimizer, "chained_optimizers"):
        for chained in optimizer.chained_optimizers:
            yield from _leaves(chained)
    elif optimizer.optimizer is not None:
        yield optimizer


def _owned(wrapper: Any) -> Iterator[tuple[Any, Any, range | None]]:
    """Yield each parameter that `wrapper` updates, the tensor that it steps on, and that one's span."""
    if hasattr(wrapper, "shard_fp32_groups"):
        if getattr(wrapper.config, "use_precision_aware_optimizer", False):
            raise UnplacedError("--use-precision-aware-optimizer keeps the master weights out of sight")
        parameters = [*wrapper.model_float16_groups, *wrapper.model_fp32_groups]
        slices = [*wrapper.shard_fp32_from_float16_groups, *wrapper.shard_fp32_groups]
        for group, members in enumerate(parameters):
            for index, parameter in enumerate(members):
                span = wrapper._get_model_param_range_map(parameter)["param"]
                yield parameter, slices[group][index], range(span.start, span.end)
        return
    halves = (half for group in getattr(wrapper, "float16_groups", ()) for half in group)
    yield from ((half, half.main_param, None) for half in halves)
    yield from (
        (weight, weight, None) for group in wrapper.optimizer.param_groups for weight in group["params"]
    )


def _gradient(parameter: Any, span: range | None) -> Any:
    gradient = getattr(parameter, "main_grad", parameter.grad)
    return gradient if gradient is None or span is None else gradient.view(-1)[span.start : span.stop]
