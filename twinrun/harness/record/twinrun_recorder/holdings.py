"""Name and place what an optimizer of plain PyTorch trains on this rank."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .models import models, named_modules, named_parameters
from .shards import Shard, UnplacedError, local, shard_of

_FUSED_QKV = re.compile(r"(^|\.)((c_attn|w?qkv|qkv_proj)\.|in_proj_)(weight|bias)$")
_LARGEST_BUFFER = 1 << 22
_COMPARED_VALUES = 256
# A weight is its master rounded, and perhaps nudged.
_ROUNDED = 2.0**-5
_UNKNOWN = "the optimizer steps on tensors that no module has, as DeepSpeed's ZeRO does"


class Located(NamedTuple):
    """Local values of the parameter `name`, or of its gradient. None stands for zeros."""

    name: str
    values: torch.Tensor | None
    place: Shard
    factor: float = 1.0


class Holding:
    """One of the model's parameters, or this rank's part of it, within a tensor that is stepped on."""

    def __init__(self, name: str, tensor: torch.Tensor, shard: Shard | None = None, offset: int = 0) -> None:
        """Give `shard` and `offset` for a flat tensor, which does not itself say what it holds."""
        self.name, self.shard, self.offset = name, shard, offset
        # A script that drops one model for the next has to get its memory back.
        self._reference = weakref.ref(tensor)

    @property
    def tensor(self) -> Any:
        return self._reference()

    def weights(self) -> Located:
        return self.located(self.tensor)

    def gradient(self) -> Located:
        gradient = self.tensor.grad
        return self.weights()._replace(values=None) if gradient is None else self.located(gradient)

    def located(self, tensor: torch.Tensor) -> Located:
        """Place a tensor that is laid out as this one is, such as its gradient or its momentum."""
        if self.shard is not None:
            place, factor = self.shard, 1.0
            tensor = tensor.data.view(-1)[self.offset : self.offset + len(place.span or ())]
        else:
            try:
                place, factor = shard_of(tensor)
            except UnplacedError as error:
                raise UnplacedError(f"{self.name}: {error}") from None
        rows, *columns = place.shape
        if _FUSED_QKV.search(self.name) and rows % 3 == 0 and columns in ([], [rows // 3]):
            place = dataclasses.replace(place, blocks=tuple((block, rows // 3) for block in "qkv"))
        return Located(self.name, tensor, place, factor)


class Holdings:
    """Gives each trained tensor one name, which no other on this rank has."""

    def __init__(self, called: Callable[[], list[torch.nn.Module]]) -> None:
        self._called = called
        self._known: dict[int, list[Holding]] = {}
        self._unplaced: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._models: list[tuple[str, weakref.ref[torch.nn.Module]]] = []
        self._names: set[str] = set()
        self._mastered: set[str] = set()

    def of(self, tensors: Iterable[torch.Tensor]) -> list[Holding]:
        """Return the trained ones in the model's order, less those that cannot be placed."""
        self._forget_the_dead()
        wanted = {id(tensor): tensor for tensor in tensors}
        if wanted.keys() - self._known.keys() - set(self._unplaced):
            self._find(wanted)
        return [
            holding
            for key, holdings in self._known.items()
            if key in wanted
            for holding in holdings
            if holding.tensor.requires_grad or holding.name in self._mastered
        ]

    def check_placed(self, tensors: Iterable[torch.Tensor]) -> None:
        if any(id(tensor) in self._unplaced for tensor in tensors):
            raise UnplacedError(_UNKNOWN)

    def others(self, stepped: set[str]) -> list[Holding]:
        """Return the models' parameters that no optimizer has stepped on."""
        self._forget_the_dead()
        holdings = (holding for holdings in self._known.values() for holding in holdings)
        return [
            holding
            for holding in holdings
            if holding.name not in stepped and holding.tensor.is_floating_point()
        ]

    def placeable_weights(self) -> Iterator[Located]:
        for holding in self.others(set()):
            with contextlib.suppress(UnplacedError):
                if holding.tensor.requires_grad:
                    yield holding.weights()

    def module_names(self) -> dict[int, str]:
        """Name the modules by their ids. A wrapper has the name of what it wraps."""
        found = (
            pair for prefix, model in reversed(self._live_models()) for pair in named_modules(model, prefix)
        )
        return {id(module): prefix.rstrip(".") for prefix, module in found}

    def models(self) -> list[torch.nn.Module]:
        return [model for _, model in self._live_models()]

    def buffers(self) -> Iterator[Located]:
        for prefix, model in self._live_models():
            yield from saved_buffers(model, prefix)

    def _live_models(self) -> list[tuple[str, torch.nn.Module]]:
        return [(prefix, model) for prefix, reference in self._models if (model := reference()) is not None]

    def _forget_the_dead(self) -> None:
        self._known = {
            key: holdings for key, holdings in self._known.items() if holdings[0].tensor is not None
        }

    def _find(self, wanted: dict[int, torch.Tensor]) -> None:
        called = self._called()
        found = models(called)
        for model in found:
            if any(id(held.tensor) in wanted and id(held.tensor) not in self._known for held in _held(model)):
                self._add(model)
        loose = [tensor for key, tensor in wanted.items() if key not in self._known]
        if not loose:
            return
        ids = set(map(id, called))
        for model in found:
            if not self._models and any(id(module) in ids for module in model.modules()):
                self._add(model)
        holdings = (holding for holdings in self._known.values() for holding in holdings)
        unstepped = [held for held in holdings if held.tensor.requires_grad and id(held.tensor) not in wanted]
        is_model_stepped = len(loose) < len(wanted) or not unstepped
        for tensor in loose:
            if masters := self._as_master(tensor, unstepped):
                self._known[id(tensor)] = masters
                self._mastered |= {master.name for master in masters}
            elif is_model_stepped and (isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad):
                self._known[id(tensor)] = [Holding(f"parameter.{len(self._known)}", tensor)]
            else:
                self._unplaced[id(tensor)] = tensor
        self._give_up_doubtful_masters(loose, unstepped)

    def _give_up_doubtful_masters(self, loose: list[torch.Tensor], unstepped: list[Holding]) -> None:
        """A rank may have only a share of the masters. Those of norms could then be any layer's."""
        weights = {held.name: held.tensor for held in unstepped}
        spare = [weight for name, weight in weights.items() if name not in self._mastered]
        for tensor in loose:
            names = weights.keys() & {held.name for held in self._known.get(id(tensor), ())}
            if any(_is_copy(local(weights[name]).reshape(-1), other) for name in names for other in spare):
                del self._known[id(tensor)]
                self._mastered -= names
                self._unplaced[id(tensor)] = tensor

    def _as_master(self, tensor: torch.Tensor, unstepped: list[Holding]) -> list[Holding]:
        """Find by value the parameter that a master weight copies, or those in a flat one."""
        free = [held for held in unstepped if held.name not in self._mastered and held.shard is None]
        values = local(tensor).reshape(-1)
        for held in free:
            if held.tensor.shape == tensor.shape and _is_copy(values, held.tensor):
                return [Holding(held.name, tensor)]
        masters, offset = [], 0
        for held in free if tensor.ndim == 1 else ():
            size = held.tensor.numel()
            if not hasattr(held.tensor, "device_mesh") and _is_copy(
                values[offset : offset + size], held.tensor
            ):
                shard = dataclasses.replace(Shard.all_of(held.tensor.shape), span=range(size))
                masters.append(Holding(held.name, tensor, shard, offset))
                offset += size
        return masters if offset == len(values) else []

    def _add(self, model: torch.nn.Module) -> None:
        new = [holding for holding in _held(model) if id(holding.tensor) not in self._known]
        prefix, count = "", 1
        while any(f"{prefix}{holding.name}" in self._names for holding in new):
            count += 1
            prefix = f"{type(model).__name__}({count})."
        self._models.append((prefix, weakref.ref(model)))
        for holding in new:
            held = self._known.setdefault(id(holding.tensor), [])
            # A tied weight keeps its first name. A flat one has several.
            if not held or (holding.shard is not None and f"{prefix}{holding.name}" not in self._names):
                holding.name = f"{prefix}{holding.name}"
                held.append(holding)
                self._names.add(holding.name)


def saved_buffers(model: torch.nn.Module, prefix: str = "") -> Iterator[Located]:
    """Yield the buffers that a checkpoint would hold, less masks and large tables."""
    for path, module in named_modules(model, prefix):
        for name, buffer in module._buffers.items():
            is_saved = buffer is not None and name not in module._non_persistent_buffers_set
            if is_saved and buffer.dtype != torch.bool and 0 < buffer.numel() <= _LARGEST_BUFFER:
                with contextlib.suppress(UnplacedError):
                    yield Holding(f"{path}{name}", buffer).weights()


def _held(model: torch.nn.Module) -> Iterator[Holding]:
    modules = list(named_modules(model))
    prefixes = {id(module): prefix for prefix, module in modules}
    for _, module in modules:
        if handle := vars(module).get("_handle") if "_fsdp_wrapped_module" in module._modules else None:
            yield from _flattened(handle.flat_param, prefixes)
    for name, parameter in named_parameters(model):
        if not getattr(parameter, "_fsdp_flattened", False) and not hasattr(parameter, "_is_flat_param"):
            yield Holding(name, parameter)


def _flattened(flat: Any, prefixes: dict[int, str]) -> Iterator[Holding]:
    """Yield the parameters that FSDP1 has strung together and cut. The optimizer has either form of them."""
    for index, (info, part) in enumerate(zip(flat._param_infos, flat._shard_param_infos)):  # noqa: B905
        span = range(part.intra_param_start_idx, part.intra_param_end_idx + 1) if part.in_shard else range(0)
        shard = dataclasses.replace(Shard.all_of(flat._shapes[index]), span=span)
        name = f"{prefixes[id(info.module)]}{info.param_name}"
        if flat._params is None:
            yield Holding(name, flat, shard, part.offset_in_shard or 0)
        else:
            yield Holding(name, flat._params[index], shard)


def _is_copy(master: torch.Tensor, parameter: torch.Tensor) -> bool:
    values = local(parameter).reshape(-1)
    if len(master) != len(values) or not len(values):
        return False
    stride = len(values) // _COMPARED_VALUES + 1
    wide, narrow = (sample[::stride].to("cpu", torch.float32) for sample in (master, values))
    return bool((wide - narrow).norm() <= _ROUNDED * wide.norm())
