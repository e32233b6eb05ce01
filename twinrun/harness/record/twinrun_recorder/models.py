"""The job's models, and their own names for their parameters."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_WRAPPERS = {"DistributedDataParallel", "DataParallel", "Float16Module", "_BaseDataParallel"}


def models(called: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """The modules that are part of no other, the largest first.

    A hook misses a model whose `forward` is called by name, or compiled. The collector misses frozen objects.
    """
    alive = (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module))
    modules = {id(each): each for each in [*called, *alive] if "_modules" in vars(each)}
    children = {id(child) for each in modules.values() for child in each._modules.values()}
    outermost = [each for key, each in modules.items() if key not in children]
    return sorted(outermost, key=lambda each: -sum(1 for _ in named_parameters(each)))


def named_parameters(module: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Without what DDP, torch.compile and checkpointing add to a name."""
    yield from ((f"{prefix}{name}", each) for name, each in module._parameters.items() if each is not None)
    for name, child in module._modules.items():
        if child is not None:
            is_wrapped = name in _WRAPPED or (name == "module" and _is_wrapper(module))
            yield from named_parameters(child, prefix if is_wrapped else f"{prefix}{name}.")


def unwrapped(module: Any) -> Any:
    return unwrapped(module.module) if _is_wrapper(module) else module


def _is_wrapper(module: torch.nn.Module) -> bool:
    return any(kind.__name__ in _WRAPPERS for kind in type(module).__mro__)
