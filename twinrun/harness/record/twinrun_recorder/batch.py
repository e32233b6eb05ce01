"""A fingerprint for each sequence that a model is given. It does not hold the sequence."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .shards import local

_FINGERPRINT_BYTES = 4
_FIRST = "inputs"


class Batch:
    """Of all the micro-batches since the last step."""

    def __init__(self) -> None:
        self._inputs: dict[str, dict[str, Any]] = {}

    def add(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        given = {f"argument {index + 1}": each for index, each in enumerate(arguments)}
        for index, (name, tensor) in enumerate(_leaves({**given, **keywords})):
            if not isinstance(tensor, torch.Tensor) or not _is_data(tensor, is_first=index == 0):
                continue
            values = local(tensor).to("cpu")
            # Tokens are the same in any integer type.
            values = values if values.is_floating_point() else values.long()
            rows = (values.flatten(1) if values.ndim > 1 else values[None]).contiguous()
            entry = self._inputs.setdefault(
                name if index else _FIRST,
                {"length": rows.shape[1], "is_exact": not values.is_floating_point(), "fingerprints": []},
            )
            entry["fingerprints"] += map(_fingerprint, rows)

    def take(self) -> dict[str, dict[str, Any]]:
        inputs, self._inputs = self._inputs, {}
        return inputs


def _leaves(given: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, each in given.items():
        if isinstance(each, Mapping):
            yield from _leaves(each)
        elif isinstance(each, (list, tuple)):
            yield from _leaves({f"{name}[{index}]": item for index, item in enumerate(each)})
        else:
            yield str(name), each


def _is_data(tensor: torch.Tensor, *, is_first: bool) -> bool:
    """Not an earlier pipeline stage's output, nor a mask, whose form depends on the kernel."""
    if tensor.requires_grad or tensor.is_nested or tensor.is_meta or tensor.layout != torch.strided:
        return False
    if tensor.dtype == torch.bool or tensor.is_complex() or not tensor.ndim or not tensor.numel():
        return False
    # A copy to the host would spoil the capture of a CUDA graph.
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return is_first or (tensor.ndim > 1 and not tensor.is_floating_point())


def as_bytes(tensor: torch.Tensor) -> bytes:
    """Of a contiguous tensor on the CPU. An image need not have NumPy."""
    return ctypes.string_at(tensor.data_ptr(), tensor.numel() * tensor.element_size())


def _fingerprint(row: torch.Tensor) -> int:
    return int.from_bytes(hashlib.blake2b(as_bytes(row), digest_size=_FINGERPRINT_BYTES).digest(), "little")
