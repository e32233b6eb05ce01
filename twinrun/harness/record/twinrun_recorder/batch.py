"""Fingerprints of what a model is given. None of them holds a token."""

from __future__ import annotations

import ctypes
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from .shards import local
from .sketch import mixed

_FINGERPRINT_BYTES = 4
_FIRST = "inputs"
_TOKEN_NAMES = ("input_ids", "tokens", "idx")
_NOT_DATA = re.compile("label|target|mask|position|type|length|seq")
_SAMPLED_VALUES = 16
_DIGEST, _COLUMN = 4, 5


def tensors_in(given: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the dense tensors in nested arguments or results, each with its innermost name."""
    if isinstance(given, torch.Tensor):
        if not (given.is_nested or given.is_meta or given.is_complex()) and given.layout == torch.strided:
            yield name, given
    elif isinstance(given, Mapping):
        for key, item in given.items():
            yield from tensors_in(item, str(key))
    elif isinstance(given, (list, tuple)):
        for index, item in enumerate(given):
            yield from tensors_in(item, f"{name}[{index}]")


def named_inputs(arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Name a call's tensors, less those that an earlier pipeline stage or module has computed."""
    positional = {f"argument {index + 1}": argument for index, argument in enumerate(arguments)}
    found = tensors_in({**positional, **keywords})
    inputs = {name: tensor for name, tensor in found if tensor.ndim and tensor.numel()}
    first = next(iter(inputs.values()), None)
    if first is not None and first.requires_grad:
        return {}
    return {name: local(tensor) for name, tensor in inputs.items() if not tensor.requires_grad}


def main_input(inputs: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    names = [name for name in _TOKEN_NAMES if name in inputs]
    names += [name for name in inputs if not _NOT_DATA.search(name) and inputs[name].dtype != torch.bool]
    return inputs[names[0]] if names else None


def keys_of(data: torch.Tensor) -> torch.Tensor:
    """Return an int64 for each token. A row of other data, such as an image, counts as one token."""
    if not data.is_floating_point() and data.ndim <= 2:
        return data.to(torch.int64, copy=True)
    rows = data.reshape(len(data), -1)
    # An odd stride does not keep to an image's edge, and bf16 is what any cast would keep.
    sample = rows[:, :: rows.shape[1] // _SAMPLED_VALUES | 1].to(torch.bfloat16).contiguous()
    columns = mixed(torch.arange(sample.shape[1], device=data.device), _COLUMN)
    return mixed(sample.view(torch.int16).long() + columns, _COLUMN).sum(1)


def digest(keys: torch.Tensor, is_counted: torch.Tensor | None = None) -> torch.Tensor:
    """Return the sum of the tokens' hashes and their count. Both add up over any split of a batch."""
    counted = torch.ones_like(keys) if is_counted is None else is_counted.reshape(keys.shape).long()
    return torch.stack([(mixed(keys, _DIGEST) * counted).sum(), counted.sum()])


def row_fingerprints(calls: Iterable[Mapping[str, torch.Tensor]]) -> dict[str, dict[str, Any]]:
    """Hash each row of each input. Recordings of format 1 know their batch only by these."""
    found: dict[str, dict[str, Any]] = {}
    for inputs in calls:
        for index, (name, tensor) in enumerate(inputs.items()):
            is_exact = not tensor.is_floating_point()
            if tensor.dtype == torch.bool or (index and not (is_exact and tensor.ndim > 1)):
                continue
            values = tensor.to("cpu", torch.int64 if is_exact else tensor.dtype)
            rows = (values.flatten(1) if values.ndim > 1 else values[None]).contiguous()
            entry = found.setdefault(
                name if index else _FIRST, {"length": rows.shape[1], "is_exact": is_exact, "fingerprints": []}
            )
            entry["fingerprints"] += map(_fingerprint, rows)
    return found


def as_bytes(tensor: torch.Tensor) -> bytes:
    """Copy a contiguous tensor on the CPU. An image need not have NumPy."""
    return ctypes.string_at(tensor.data_ptr(), tensor.numel() * tensor.element_size())


def _fingerprint(row: torch.Tensor) -> int:
    return int.from_bytes(hashlib.blake2b(as_bytes(row), digest_size=_FINGERPRINT_BYTES).digest(), "little")
