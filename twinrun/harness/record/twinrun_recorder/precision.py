"""The precision in which a job computes, and a nudge of its weights by that much."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from .shards import local
from .sketch import mixed

_MANTISSA_BITS = {torch.float64: 52, torch.float32: 23, torch.float16: 10, torch.bfloat16: 7}
_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16}
_TF32_BITS = 10
_FP8_BITS = 3
# With one in so many moved by a whole last bit, the root mean square is about that of rounding them all.
_ONE_IN = 16
_VALUES_AT_ONCE = 1 << 20


def stored_bits(tensor: torch.Tensor) -> int:
    return _MANTISSA_BITS.get(tensor.dtype, _FP8_BITS)


def computing_bits(module: Any, tensors: Iterable[Any]) -> int:
    """The shortest mantissa in sight as `module` is called."""
    floats = [each for each in tensors if isinstance(each, torch.Tensor) and each.is_floating_point()]
    bits = [_MANTISSA_BITS[torch.float64], *map(stored_bits, floats)]
    for device in {each.device.type for each in floats} & {"cpu", "cuda"}:
        if torch.is_autocast_enabled(device):
            bits.append(_MANTISSA_BITS[torch.get_autocast_dtype(device)])
        if device == "cuda" and _uses_tf32():
            bits.append(_TF32_BITS)
    if hasattr(module, "_get_fsdp_state"):
        bits.append(_MANTISSA_BITS.get(module._get_fsdp_state()._mp_policy.param_dtype, bits[0]))
    return min(bits)


def _uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def nudge(parameter: torch.Tensor, seed: int, bits: int) -> None:
    """A value alone decides whether it moves, so replicas and tied copies stay equal in any layout."""
    values = local(parameter)
    if values.dtype not in _MANTISSA_BITS or not values.numel():
        return
    own_bits = stored_bits(values)
    integers = torch.atleast_1d(values).view(_INTEGERS[values.element_size()])
    for part in integers.split(max(_VALUES_AT_ONCE * len(integers) // integers.numel(), 1)):
        # Zeros and ones, such as padding and the gains of norms, are exact in any precision.
        is_inexact = part & ((1 << own_bits) - 1) != 0
        is_moved = is_inexact & (mixed(part.long(), seed) % _ONE_IN == 0)
        part.bitwise_xor_(is_moved.to(part.dtype) << max(own_bits - bits, 0))
