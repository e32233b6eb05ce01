"""Transformer Engine's record of what kind of pass is running. Here that is never one in fp8."""

import contextlib
import types
from collections.abc import Iterator

from twinrun.harness.cpu.lacking import lacks

_pass = types.SimpleNamespace(is_recomputing=False)


class FP8GlobalStateManager:
    quantization_state = types.SimpleNamespace(autocast_depth=0)

    @staticmethod
    def is_fp8_enabled() -> bool:
        return False

    @staticmethod
    def reset() -> None:
        """Do nothing, since there is no state to forget."""


@contextlib.contextmanager
def fp8_autocast(enabled: bool = True, **_: object) -> Iterator[None]:
    if enabled:
        lacks("fp8")
    yield


@contextlib.contextmanager
def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> Iterator[None]:
    _pass.is_recomputing = recompute_phase
    try:
        yield
    finally:
        _pass.is_recomputing = False


def in_fp8_activation_recompute_phase() -> bool:
    """Tell whether activations are being recomputed.

    In any precision, despite its name. GTP prefetches its weights in another order there.
    """
    return bool(_pass.is_recomputing)
