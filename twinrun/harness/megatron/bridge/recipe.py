"""Build a recipe's config with its dotted overrides, and list its settings."""

import dataclasses
import enum
import functools
import importlib
import os
import re
import runpy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.bridge.training.config import ConfigContainer, GPTDatasetConfig, runtime_config_update
from megatron.bridge.training.mixed_precision import get_mixed_precision_config
from megatron.bridge.training.utils.omegaconf_utils import OverridesError, process_config_with_overrides

from twinrun.errors import InputError
from twinrun.formats.spec import Settings
from twinrun.harness.megatron.arguments import refusals_as_errors
from twinrun.harness.megatron.bridge.source import RECIPES

# Each chooses a kernel, a narrower number or a way to save time or memory, and leaves the model as it is.
_ON_A_CPU: dict[str, dict[str, Any]] = {
    "model": {
        **dict.fromkeys(("apply_rope_fusion", "masked_softmax_fusion", "persist_layer_norm"), False),
        **dict.fromkeys(
            ("moe_permute_fusion", "moe_router_fusion", "use_transformer_engine_op_fuser"), False
        ),
        **dict.fromkeys(
            ("tp_comm_overlap", "use_te_rng_tracker", "moe_enable_deepep", "cpu_offloading"), False
        ),
        **dict.fromkeys(("moe_router_padding_for_fp8", "moe_router_padding_for_quantization"), False),
        **dict.fromkeys(("fp8", "fp4", "attention_backend", "offload_modules"), None),
        "moe_flex_dispatcher_backend": None,
        "fine_grained_activation_offloading": False,
        "cross_entropy_fusion_impl": "native",
        "cuda_graph_impl": "none",
    },
    "mixed_precision": {
        **dict.fromkeys(("fp8", "fp4"), None),
        **dict.fromkeys(("fp8_param", "fp8_param_gather", "fp4_param", "fp4_param_gather"), False),
        **dict.fromkeys(("reuse_grad_buf_for_mxfp8_param_ag", "first_last_layers_bf16"), False),
    },
    "optimizer": {
        "use_precision_aware_optimizer": False,
        **dict.fromkeys(
            ("main_params_dtype", "main_grads_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"), torch.float32
        ),
    },
    "comm_overlap": {"tp_comm_overlap": False, "tp_comm_overlap_cfg": None},
    "ddp": {"nccl_ub": False},
    "rng": {"te_rng_tracker": False},
    "dist": {"distributed_backend": "gloo"},
    "dataset": {"num_workers": 0, "persistent_workers": False, "pin_memory": False},
    "checkpoint": {"async_save": False},
}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def build(recipe: str, overrides: Sequence[str], *, on_a_cpu: bool) -> ConfigContainer:
    """Return the config that Bridge's `run_recipe.py` would train. `recipe` is a name, or FILE:FUNCTION."""
    try:
        config = _function(recipe)()
    except OSError as error:
        raise InputError(
            f"{recipe} could not read a file, such as its model's config on Hugging Face: {error}"
        ) from None
    try:
        config = process_config_with_overrides(config, cli_overrides=list(overrides))
    except OverridesError as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise InputError(f"{recipe} does not take these overrides. {reason} Check its spelling.") from None
    settings = dict(_flattened(config, ""))
    for key in (override.partition("=")[0].lstrip("+") for override in overrides if override[0] == "+"):
        # Bridge only warns of a field that `+` adds. A mapping does take new entries.
        is_an_entry = key.startswith("env_vars.") or settings.get(key.rpartition(".")[0], "").startswith("{")
        if not (is_an_entry or any(f"{known}.".startswith(f"{key}.") for known in settings)):
            raise InputError(f"{recipe} has no setting {key}. Check its spelling.")
    if config.peft is not None or not isinstance(config.dataset, GPTDatasetConfig):
        raise InputError(f"{recipe} does not pre-train on text. For any other job, use trainer=command.")
    config.model.seq_length = config.dataset.seq_length
    if config.mixed_precision is not None:
        config.mixed_precision = get_mixed_precision_config(config.mixed_precision)
    if on_a_cpu:
        _fit_to_a_cpu(config)
    return config


def resolve(
    folders: list[str], recipe: str, overrides: list[str], on_a_cpu: bool, world_size: int | None
) -> Settings:
    """Return the config's settings. With a `world_size`, Bridge also judges them, as before training."""
    config = build(recipe, overrides, on_a_cpu=on_a_cpu)
    settings = dict(_flattened(config, ""))
    if world_size:
        os.environ.update(WORLD_SIZE=str(world_size), RANK="0")
        with refusals_as_errors():
            runtime_config_update(config)
    return settings


def _function(recipe: str) -> Any:
    file, _, name = recipe.rpartition(":")
    found = runpy.run_path(file).get(name) if file else getattr(importlib.import_module(RECIPES), name, None)
    if not callable(found):
        raise InputError(
            f"{file or RECIPES} has no recipe {name}. Give the whole name of its function, such as "
            "vanilla_gpt_pretrain_config, or FILE.py:FUNCTION."
        )
    return found


def _fit_to_a_cpu(config: ConfigContainer) -> None:
    for section, values in _ON_A_CPU.items():
        for name, value in values.items():
            if hasattr(owner := getattr(config, section), name):
                setattr(owner, name, value)
    if config.model.moe_token_dispatcher_type == "flex":
        config.model.moe_token_dispatcher_type = "alltoall"


def _flattened(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yield each setting under the key that overrides it."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not hasattr(value, "model_type"):
        for field in dataclasses.fields(value):
            # Overrides reach a model's `transformer` through the model itself.
            inner = (
                key if (key, field.name) == ("model", "transformer") else f"{key}.{field.name}".lstrip(".")
            )
            if not field.name.startswith("_"):
                yield from _flattened(getattr(value, field.name, None), inner)
    elif key == "env_vars":
        yield from ((f"{key}.{name}", str(member)) for name, member in value.items())
    else:
        yield key, _spelled(value)


def _spelled(value: Any) -> str:
    if isinstance(value, functools.partial):
        return f"{_spelled(value.func)}({value.keywords})" if value.keywords else _spelled(value.func)
    if isinstance(value, enum.Enum):
        return value.name
    return getattr(value, "__qualname__", None) or _ADDRESS.sub("", str(value))
