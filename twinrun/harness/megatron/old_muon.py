"""Let the Muon of megatron-core 0.16 call a later emerging-optimizers, which renamed two arguments."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from twinrun.harness.patching import wrap


def bridge() -> None:
    """Call after Megatron is imported."""
    muon = sys.modules.get("megatron.core.optimizer.muon")
    optimizer, base = (
        getattr(muon, name, None) for name in ("TensorParallelMuon", "OrthogonalizedOptimizer")
    )
    if optimizer and base and _takes(optimizer, "use_nesterov") and _takes(base, "nesterov"):
        wrap(base, "__init__", _renaming("use_nesterov", "nesterov"))
        wrap(muon, "newton_schulz_tp", _renaming("mode", "tp_mode"))


def _takes(kind: type, name: str) -> bool:
    return name in inspect.signature(kind).parameters


def _renaming(old: str, new: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def renamed(*arguments: Any, **options: Any) -> Any:
            return function(
                *arguments, **{new if name == old else name: value for name, value in options.items()}
            )

        return renamed

    return wrapper
