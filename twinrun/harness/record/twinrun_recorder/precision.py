"""The precision in which a job computes, and a nudge of its weights by that much."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch

from .shards import is_quantized, local
from .sketch import mixed

FLOAT64_BITS = 52
_MANTISSA_BITS = {torch.float64: FLOAT64_BITS, torch.float32: 23, torch.float16: 10, torch.bfloat16: 7}
_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16}
_TF32_BITS = 10
_FP8_BITS = 3
# With one in so many moved by a whole last bit, the root mean square is about that of rounding them all.
_ONE_IN = 16
_VALUES_AT_ONCE = 1 << 20


def stored_bits(tensor: torch.Tensor) -> int:
    """Return the length of a tensor's mantissa. Integers count as exact."""
    if is_quantized(tensor):
        return _FP8_BITS
    return _MANTISSA_BITS.get(tensor.dtype, _FP8_BITS if tensor.is_floating_point() else FLOAT64_BITS)


def autocast_bits(devices: Iterable[str] = ("cpu", "cuda")) -> int:
    enabled = (torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device))
    return min((_MANTISSA_BITS.get(kind, FLOAT64_BITS) for kind in enabled), default=FLOAT64_BITS)


def computing_bits(modules: Iterable[Any]) -> int:
    """Return the shortest mantissa that these modules would compute with, if they were called now."""
    bits, devices = [FLOAT64_BITS], set()
    for module in modules:
        weights = [weight for weight in module._parameters.values() if weight is not None]
        bits += map(stored_bits, weights)
        devices |= {weight.device.type for weight in weights}
        if hasattr(module, "_get_fsdp_state"):
            bits.append(_MANTISSA_BITS.get(module._get_fsdp_state()._mp_policy.param_dtype, FLOAT64_BITS))
        elif "_fsdp_wrapped_module" in module._modules:
            bits.append(_MANTISSA_BITS.get(module.mixed_precision.param_dtype, FLOAT64_BITS))
        if type(module).__module__.startswith("transformer_engine"):
            # Its products of fp32 run in TF32, whatever torch's own setting is.
            bits += [_TF32_BITS for weight in weights if weight.is_cuda]
            bits += [_FP8_BITS] * _is_fp8_enabled()
    if "cuda" in devices and _uses_tf32():
        bits.append(_TF32_BITS)
    if (
        "cpu" in devices
        and getattr(getattr(torch.backends.mkldnn, "matmul", None), "fp32_precision", "") == "bf16"
    ):
        bits.append(_MANTISSA_BITS[torch.bfloat16])
    return min(*bits, autocast_bits(devices & {"cpu", "cuda"}))


def _uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def _is_fp8_enabled() -> bool:
    homes = (sys.modules.get(f"transformer_engine.pytorch.{name}") for name in ("quantization", "fp8"))
    managers = (getattr(home, "FP8GlobalStateManager", None) for home in homes)
    return any(manager and manager.is_fp8_enabled() for manager in managers)


def nudge(parameter: Any, seed: int, bits: int) -> None:
    """Flip the last of `bits` bits in some values of a tensor, in place.

    A value alone decides whether it moves, so replicas and tied copies stay equal in any layout.
    """
    values = local(parameter)
    if values.dtype not in _MANTISSA_BITS or not values.numel():
        return
    own_bits, bits = stored_bits(values), min(bits, stored_bits(parameter))
    integers = torch.atleast_1d(values).view(_INTEGERS[values.element_size()])
    for part in integers.split(max(_VALUES_AT_ONCE * len(integers) // integers.numel(), 1)):
        # Zeros and ones, such as padding and the gains of norms, are exact in any precision.
        is_inexact = part & ((1 << own_bits) - 1) != 0
        is_moved = is_inexact & (mixed(part.long(), seed) % _ONE_IN == 0)
        part.bitwise_xor_(is_moved.to(part.dtype) << max(own_bits - bits, 0))
    if is_quantized(parameter):
        with torch.no_grad():
            getattr(parameter, "_local_tensor", parameter).quantize_(values)
