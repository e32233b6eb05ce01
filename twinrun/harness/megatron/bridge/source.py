"""Import one Megatron-Bridge over one Megatron, adapted to the CPU where that is the device."""

import functools
import importlib
import importlib.util
import logging
import re
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twinrun.formats.spec import Device
from twinrun.harness.megatron import source
from twinrun.harness.patching import replace, returning, wrap

RECIPES = "megatron.bridge.recipes"


def load(code: str, device: Device, folders: Sequence[str]) -> None:
    """Import Bridge. `folders` are the one that holds `megatron/bridge`, and any with its dependencies."""
    bridge, *dependencies = folders
    sys.path[:0] = dependencies
    source.load(code, device, stand_in=True)
    sys.modules["megatron"].__path__.append(str(Path(bridge, "megatron")))
    if device == "cpu" or importlib.util.find_spec("modelopt") is None:
        _stand_in_for_modelopt()
    # Bridge logs a traceback for each optional package that it does not find.
    logging.getLogger("megatron.bridge.utils.import_utils").setLevel(logging.WARNING)
    importlib.import_module("megatron.bridge")
    _import_recipes_lazily(Path(bridge, *RECIPES.split(".")))
    for module in ("pretrain", "gpt_step"):
        importlib.import_module(f"megatron.bridge.training.{module}")
    if device == "cpu":
        _adapt_to_the_cpu()


def _stand_in_for_modelopt() -> None:
    """Supply the names that Bridge imports for quantization and distillation, which pre-training skips."""
    from twinrun.harness.cpu.lacking import placeholder

    no_state = ("restore_modelopt_state", "save_modelopt_state", "save_sharded_modelopt_state")
    members: dict[str, dict[str, Any]] = {
        "modelopt": {},
        "modelopt.torch": {},
        "modelopt.torch.distill": {"DistillationModel": placeholder("modelopt's distillation")},
        "modelopt.torch.distill.plugins": {},
        "modelopt.torch.distill.plugins.megatron": {
            "DistillationConfig": placeholder("modelopt's distillation"),
            "get_tensor_shapes_adjust_fn_for_distillation": returning(),
        },
        "modelopt.torch.opt": {},
        "modelopt.torch.opt.plugins": dict.fromkeys(no_state, returning()),
    }
    for name, module_members in members.items():
        vars(_empty_package(name, [])).update(module_members)


def _import_recipes_lazily(folder: Path) -> None:
    """Import only the family of a recipe that is asked for. Some families need packages for images."""

    def recipe_named(name: str) -> Any:
        exported = re.compile(rf"^def {re.escape(name)}\(| as {re.escape(name)}\b", re.MULTILINE)
        for file in sorted(folder.rglob("*.py")) if name.endswith("_config") else ():
            if exported.search(file.read_text(encoding="utf-8")):
                parts = file.relative_to(folder).with_suffix("").parts
                module = ".".join([RECIPES, *parts]).removesuffix(".__init__")
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module {RECIPES!r} has no attribute {name!r}")

    vars(_empty_package(RECIPES, [str(folder)]))["__getattr__"] = recipe_named


def _empty_package(name: str, path: list[str]) -> types.ModuleType:
    spec = importlib.util.spec_from_loader(name, None, is_package=True)
    assert spec
    package = sys.modules[name] = importlib.util.module_from_spec(spec)
    package.__path__ = path
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, package)
    return package


def _adapt_to_the_cpu() -> None:
    from twinrun.harness.megatron import cpu_pretrain, cpu_torch

    cpu_pretrain.stand_in_for_the_device()
    cpu_torch.sum_gradients_in_fp32()
    setup = "megatron.bridge.training.setup"
    wrap(setup, "initialize_megatron", lambda initialize: functools.partial(initialize, allow_no_cuda=True))
    # It compiles fused kernels, by running them on random tensors.
    replace(setup, "set_jit_fusion_options", returning())
    # It would run make in the user's tree.
    replace("megatron.bridge.training.initialize", "compile_helpers", returning())
