"""Put the stand-ins under the names of the packages that Megatron imports.

Every name is listed. A mock that answered to anything would be true everywhere, and would turn on paths in
silence; a name that is left out makes Megatron take the path that it has for a machine without that kernel.
"""

import enum
import functools
import importlib.machinery
import sys
import types
from typing import Any, NoReturn

import torch

from twinrun.harness.cpu import (
    attention,
    collectives,
    fused_adam,
    gloo,
    linear,
    matmul,
    module,
    norms,
    recompute,
    recurrences,
)
from twinrun.harness.cpu.lacking import placeholder

TRANSFORMER_ENGINE_VERSION = "2.19.0"
"""The first with GTP."""

_NEED_A_GPU = (
    *("transformer_engine", "transformer_engine_torch", "apex", "amp_C", "fused_weight_gradient_mlp_cuda"),
    *("flash_attn", "flash_attn_3", "grouped_gemm", "deep_ep", "flashinfer"),
    *("mamba_ssm", "causal_conv1d", "fla", "fast_hadamard_transform"),
)


def hide_gpu_packages() -> None:
    """Make the packages that need a GPU fail to import.

    Where they are installed, Megatron would import them and hand them CPU tensors.
    """
    for name in _NEED_A_GPU:
        sys.modules[name] = None  # type: ignore[assignment]


def install_stand_ins() -> None:
    gloo.fill_gaps()
    for name, members in {**_transformer_engine(), **_others()}.items():
        vars(_package(name)).update(members)
    for name, listed in _NEVER_RUN.items():
        vars(_package(name)).update({symbol: placeholder(f"{name}.{symbol}") for symbol in listed.split()})


def _never(*_: object) -> bool:
    return False


def _transformer_engine() -> dict[str, dict[str, Any]]:
    layers = (linear.Linear, linear.LayerNormLinear, linear.GroupedLinear, norms.LayerNorm, norms.RMSNorm)
    return {
        "transformer_engine": {"__version__": TRANSFORMER_ENGINE_VERSION},
        "transformer_engine.pytorch": {
            layer.__name__: layer for layer in (*layers, attention.DotProductAttention)
        },
        "transformer_engine.pytorch.constants": {
            "MXFP8_BLOCK_SCALING_SIZE": 32,
            "NVFP4_BLOCK_SCALING_SIZE": 16,
        },
        "transformer_engine.pytorch.distributed": {
            "gather_along_first_dim": collectives.gather_along_first_dim,
            "reduce_scatter_along_first_dim": collectives.reduce_scatter_along_first_dim,
            "activation_recompute_forward": recompute.activation_recompute_forward,
            "in_fp8_activation_recompute_phase": recompute.in_fp8_activation_recompute_phase,
            "is_fp8_activation_recompute_enabled": _never,
        },
        "transformer_engine.pytorch.fp8": {
            "FP8GlobalStateManager": recompute.FP8GlobalStateManager,
            "fp8_autocast": recompute.fp8_autocast,
        },
        "transformer_engine.pytorch.module.base": {
            "TransformerEngineBaseModule": module.Module,
            "get_dummy_wgrad": matmul.get_dummy_wgrad,
        },
        "transformer_engine.pytorch.optimizers": {
            "FusedAdam": fused_adam.FusedAdam,
            "FusedSGD": torch.optim.SGD,
        },
        "transformer_engine.pytorch.utils": {
            "nvtx_range_push": _never,
            "nvtx_range_pop": _never,
            "round_up_to_nearest_multiple": lambda value, multiple: -(-value // multiple) * multiple,
        },
        "transformer_engine_torch": {
            "thd_get_partitioned_indices": attention.thd_get_partitioned_indices,
            "DType": enum.Enum("DType", "kFloat8E4M3 kFloat8E5M2 kFloat4E2M1"),
        },
    }


def _others() -> dict[str, dict[str, Any]]:
    return {
        "apex.normalization.fused_layer_norm": {
            "FusedLayerNormAffineFunction": norms.FusedLayerNormAffineFunction
        },
        "fused_weight_gradient_mlp_cuda": {
            "wgrad_gemm_accum_fp32": matmul.accumulate,
            "wgrad_gemm_accum_fp16": matmul.accumulate,
        },
        "causal_conv1d": {"__version__": "1.6.0", "causal_conv1d_fn": recurrences.causal_conv1d_fn},
        "mamba_ssm": {"__version__": "2.3.0"},
        "mamba_ssm.ops.triton.layernorm_gated": {"RMSNorm": recurrences.GatedRMSNorm},
        "mamba_ssm.ops.triton.ssd_combined": {
            "mamba_chunk_scan_combined": recurrences.mamba_chunk_scan_combined,
            "mamba_split_conv1d_scan_combined": recurrences.mamba_split_conv1d_scan_combined,
        },
        "fla.modules.convolution": {"causal_conv1d": recurrences.causal_conv1d},
        "fla.modules.l2norm": {"l2norm": recurrences.l2norm},
        "fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": recurrences.chunk_gated_delta_rule},
        "fast_hadamard_transform": {"hadamard_transform": _hadamard_transform},
    }


_NEVER_RUN = {
    "causal_conv1d": "causal_conv1d_update",
    "transformer_engine.common.recipe": "DelayedScaling Format",
    "transformer_engine.pytorch": "fp8_model_init quantized_model_init",
    "transformer_engine.pytorch.distributed": "CudaRNGStatesTracker _NVFP4AllGatherAsyncHandle checkpoint",
    "transformer_engine.pytorch.fp8": "fp8_model_init",
    "transformer_engine.pytorch.ops": "FusibleOperation Sequential",
    "transformer_engine.pytorch.quantized_tensor": "QuantizedTensor",
    "transformer_engine.pytorch.router": "fused_compute_score_for_moe_aux_loss fused_moe_aux_loss "
    "fused_topk_with_score_function",
    "transformer_engine.pytorch.tensor": "QuantizedTensor MXFP8TensorStorage NVFP4TensorStorage",
    "transformer_engine.pytorch.tensor.mxfp8_tensor": "MXFP8Quantizer MXFP8Tensor",
}


def _hadamard_transform(x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    # Imported here, so that every launch does not wait for it.
    import scipy.linalg

    matrix = torch.from_numpy(scipy.linalg.hadamard(x.size(-1))).float()
    return (x.float() @ matrix * scale).to(x.dtype)


def _absent(package: str, name: str) -> NoReturn:
    raise AttributeError(f"This needs {package}.{name}, for which twinrun has no stand-in on the CPU.")


def _package(name: str) -> types.ModuleType:
    if (package := sys.modules.get(name)) is None:
        package = sys.modules[name] = types.ModuleType(name)
        # With no folder to search, a part that is not listed cannot come from an installed copy.
        package.__path__ = []
        package.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        vars(package)["__getattr__"] = functools.partial(_absent, name)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(_package(parent), child, package)
    return package
