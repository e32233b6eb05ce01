"""Judge flags that are meant for GPUs elsewhere. What depends on those GPUs or their packages is let through.

`scripts/preflight.py` judges the rest there.
"""

import copy
import importlib.util
import re
import sys
import types
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

import torch

from twinrun.harness.patching import replace, returning, wrap

_GENERATIONS = (10, 9)
"""Blackwell and Hopper. Megatron asks each for something that it does not ask of the other."""


def assume_gpu_requirements_met() -> None:
    """Patch Megatron's checks of package versions and GPU generations so that they pass."""
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron."):
            checks = [
                attribute for attribute in vars(module) if re.fullmatch(r"is_\w+_min_version", attribute)
            ]
            vars(module).update(dict.fromkeys(checks, returning(True)))
    _describe_a_gpu(_GENERATIONS[0])
    wrap("megatron.training.arguments", "validate_args", _on_any_gpu)


def flags_of_absent_packages() -> set[str]:
    """Return the flags that Megatron-LM's scripts would take if ModelOpt were installed."""
    if importlib.util.find_spec("modelopt"):
        return set()
    try:
        from megatron.post_training.arguments import add_modelopt_args
    except ImportError:
        return set()
    add_modelopt_args(parser := ArgumentParser(add_help=False))
    return {name.removeprefix("--") for name in parser._option_string_actions}


def _on_any_gpu(validate: Callable[..., Any]) -> Callable[..., Namespace]:
    def validated(arguments: Namespace, *more: Any, **options: Any) -> Namespace:
        refusals = []
        for generation in _GENERATIONS:
            _describe_a_gpu(generation)
            tried = copy.deepcopy(arguments)
            try:
                validate(tried, *more, **options)
            except ImportError:
                pass
            except (AssertionError, ValueError) as refusal:
                refusals.append(refusal)
                continue
            vars(arguments).update(vars(tried))
            return arguments
        raise refusals[0]

    return validated


def _describe_a_gpu(generation: int) -> None:
    properties = types.SimpleNamespace(name="unknown", major=generation, minor=0, total_memory=0)
    replace(torch.cuda, "get_device_properties", returning(properties))
    replace(torch.cuda, "get_device_capability", returning((generation, 0)))
