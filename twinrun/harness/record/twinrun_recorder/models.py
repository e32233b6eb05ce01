"""Find the job's models, and their own names for their modules and parameters."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_WRAPPERS = {
    "DistributedDataParallel",
    "DataParallel",
    "Float16Module",
    "_BaseDataParallel",
    "DeepSpeedEngine",
}
_FABRIC_WRAPPED = ("_forward_module", "_original_module")


def models(called: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """Return the modules that are part of no other, the largest first.

    A hook misses a model whose `forward` is called by name, or compiled. The collector misses frozen objects.
    """
    alive = (item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module))
    modules = {id(module): module for module in [*called, *alive] if "_modules" in vars(module)}
    children = {id(child) for module in modules.values() for child in module._modules.values()}
    outermost = [module for key, module in modules.items() if key not in children]
    return sorted(outermost, key=lambda model: -sum(1 for _ in named_parameters(model)))


def named_modules(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each module with the prefix of its tensors' names, less what wrappers such as DDP add."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            is_wrapped = (
                name in _WRAPPED or name in _FABRIC_WRAPPED or (name == "module" and _is_wrapper(module))
            )
            yield from named_modules(child, prefix if is_wrapped else f"{prefix}{name}.")


def named_parameters(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, module in named_modules(model):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield f"{prefix}{name}", parameter


def unwrapped(module: Any) -> Any:
    return unwrapped(module.module) if _is_wrapper(module) else module


def is_megatron_chunk(module: Any) -> bool:
    return "pre_process" in vars(module) and "config" in vars(module)


def data_parallel_rank(model: Any) -> int | None:
    """Return this rank's number among those that should read other data, if a wrapper says so."""
    if is_megatron_chunk(unwrapped(model)) and (state := sys.modules.get("megatron.core.parallel_state")):
        return int(state.get_data_parallel_rank())
    for module in model.modules():
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return int(module.process_group.rank())
        if "_fsdp_wrapped_module" in module._modules:
            return int(module.rank)
        group = module._get_fsdp_state()._fsdp_param_group if hasattr(module, "_get_fsdp_state") else None
        if group:
            mesh, rank = group.mesh_info.mesh, 0
            for axis, coordinate in enumerate(mesh.get_coordinate()):
                rank = rank * mesh.size(axis) + coordinate
            return rank
    return None


def _is_wrapper(module: torch.nn.Module) -> bool:
    return any(kind.__name__ in _WRAPPERS for kind in type(module).__mro__)
