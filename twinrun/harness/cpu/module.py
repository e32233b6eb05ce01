"""What all of Transformer Engine's layers have in common."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from twinrun.harness.cpu.lacking import lacks


class Module(torch.nn.Module):
    """In a checkpoint each layer has an `_extra_state`, which is empty unless it trained in fp8."""

    fp8 = fp8_calibration = primary_weights_in_fp8 = False

    def __init__(self) -> None:
        super().__init__()
        self.fp8_meta = {"fp8_checkpoint": False}

    def get_extra_state(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        if torch.is_tensor(state) and state.numel():
            lacks("the fp8 scales that this checkpoint holds")

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Do nothing. Megatron calls this on every load, with or without fp8."""


def forked(get_tracker: Callable[[], Any] | None, name: str | None = None) -> Any:
    """Draw from one of Megatron's named random streams, by default the tensor-parallel rank's own."""
    if get_tracker is None:
        return contextlib.nullcontext()
    return get_tracker().fork(name) if name else get_tracker().fork()
