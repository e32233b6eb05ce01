"""Which layers the arms get on a CPU, and which of their flags only a GPU can honour."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any

import yaml

from twinrun.configs.schema import Config
from twinrun.errors import InputError
from twinrun.formats.spec import Device, Flags, RunSpec
from twinrun.frameworks.megatron.arms import flags, parallelism
from twinrun.processes.variables import GPU_VARIABLE

STOOD_IN = (
    "Transformer Engine's layers, and any other GPU library, ran as twinrun's stand-ins in plain torch: "
    "their kernels and fp8 were not exercised."
)

_OWN_LAYERS: Flags = yaml.safe_load((files("twinrun.configs") / "own_layers.yaml").read_bytes())
_BEYOND_OWN_LAYERS = (
    *("sequence-parallel", "multi-latent-attention", "mtp-num-layers", "moe-grouped-gemm", "window-size"),
    *("apply-layernorm-1p", "experimental-attention-variant", "delay-wgrad-compute", "spec"),
    *("fp8-format", "fp4-format", *parallelism.PATTERNS),
)
# Each chooses a kernel, a narrower number or a way to save time or memory, and leaves the model as it is.
_ONLY_ON_A_GPU = re.compile(
    r"(no-)?fp[48]-.*|first-last-layers-bf16|num-layers-at-(start|end)-in-bf16|.*mxfp8.*"
    r"|moe-router-padding-for-.*|te-precision-config-file"
    r"|use-precision-aware-optimizer|(main-(grads|params)|exp-avg(-sq)?)-dtype"
    r"|attention-backend|use-flash-attn|moe-(permute|router)-fusion|use-transformer-engine-op-fuser"
    r"|(disable-|no-)?tp-comm-.*|.*cuda-graph.*|te-rng-tracker|use-nccl-ub|high-priority-stream-groups"
    r"|moe-(enable-deepep|flex-dispatcher-.*|hybridep-.*|deepep-.*)"
    r"|fine-grained-activation-offloading|offload-modules|cpu-offloading-.*|log-energy"
)
_ON_A_CPU = {
    "moe-token-dispatcher-type": {"flex": "alltoall"},
    "cross-entropy-fusion-impl": {"te": "native"},
}
_DRAWN_WHOLE = "use-cpu-initialization"
_UNFUSED: Flags = {"no-rope-fusion": True, "no-masked-softmax-fusion": True, "no-persist-layer-norm": True}


def with_fitting_layers(config: Config, device: Device) -> Config:
    """Use Megatron's own layers if the trainer or the model asks for them, unless an arm needs more."""
    trainer, wanted = config.trainer, {}
    if not exceeds_own_layers(config):
        if trainer.name == "builtin" or not (config.model.own_layers and device == "cpu"):
            return config
        wanted = _OWN_LAYERS
    kept = {name: value for name, value in trainer.flags.items() if name not in _OWN_LAYERS}
    return dataclasses.replace(config, trainer=dataclasses.replace(trainer, flags=kept | wanted))


def exceeds_own_layers(config: Config) -> bool:
    arms = [flags.layered(config, arm) for arm in (config.baseline, config.arm)]
    if config.baseline.hybrid or config.arm.hybrid:
        return True
    return any(
        arm_flags.keys() & _BEYOND_OWN_LAYERS or arm_flags.get(parallelism.CONTEXT, 1) != 1
        for arm_flags in arms
    )


def are_needed(config: Config, arms: Iterable[Flags]) -> bool:
    """Tell whether either arm needs the stand-ins. A recipe does, since a real job has those libraries."""
    is_recipe = config.trainer.name == "megatron" and not config.model.own_layers
    return is_recipe or any(
        arm_flags.get("transformer-impl") != "local"
        or "no-gradient-accumulation-fusion" not in arm_flags
        # Without FusedAdam, the distributed optimizer cannot resume.
        or arm_flags.keys() & {"use-distributed-optimizer", "sequence-parallel"}
        for arm_flags in arms
    )


def still_forced(forced: Mapping[str, Any], run: RunSpec) -> dict[str, Any]:
    """Drop the forced flag that the stand-ins make needless.

    Under the stand-ins each rank has random streams of its own, and draws its weights as on a GPU.
    """
    return {name: value for name, value in forced.items() if not (run.stand_in and name == _DRAWN_WHOLE)}


def for_a_cpu(arm_flags: Flags) -> Flags:
    """Drop or replace the flags that only a GPU can follow, and refuse FSDP."""
    for name in arm_flags.keys() & {"use-megatron-fsdp", "use-torch-fsdp2"}:
        raise InputError(
            f"--{name} needs FSDP, for which twinrun has no stand-in on the CPU. Launch it with device=cuda, "
            f"or add +flags.{name}=null to ask about the rest of the recipe."
        )
    kept = {
        name: _ON_A_CPU[name].get(str(value), value) if name in _ON_A_CPU else value
        for name, value in arm_flags.items()
        if not _ONLY_ON_A_GPU.fullmatch(name)
    }
    return kept | _UNFUSED


def environment_on_a_cpu(env: Mapping[str, str]) -> dict[str, str]:
    """Drop the variables that Megatron would hold to a generation of GPUs or to a choice of kernel."""
    held = ("CUDA_DEVICE_MAX_CONNECTIONS", "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN")
    return {name: value for name, value in env.items() if name not in held}


def erased(asked: Sequence[Mapping[str, Any]], given: Sequence[Flags], *, has_single: bool) -> list[str]:
    """Return the flags in which two arms were to differ, and on a CPU do not.

    Against one rank, the question is the parallelism, and not which kernels carry it.
    """
    names = _differing_names(*asked) - _differing_names(*given)
    # The stand-in gathers keys and values in one way.
    if all(parallelism.CONTEXT in arm_flags for arm_flags in given):
        names |= _differing_names(*asked) & {"cp-comm-type", "hierarchical-context-parallel-sizes"}
    return sorted(f"--{name}" for name in names if not (has_single and parallelism.goes_with_any(name)))


def differing_gpu_variables(baseline: RunSpec, candidate: RunSpec) -> list[str]:
    return sorted(filter(GPU_VARIABLE.fullmatch, _differing_names(baseline.variables, candidate.variables)))


def idle_variables(baseline: RunSpec, candidate: RunSpec) -> list[str]:
    """Return the GPU libraries' variables in which the arms differ, if they differ in nothing else."""
    names = differing_gpu_variables(baseline, candidate)
    is_all = len(names) == len(_differing_names(baseline.variables, candidate.variables))
    return (
        names
        if is_all and dataclasses.replace(candidate, env=baseline.env, unset=baseline.unset).id == baseline.id
        else []
    )


def left_out(asked: Sequence[Flags], given: Sequence[Flags]) -> list[str]:
    """Return the flags that were dropped or given another value, as a user would type them."""
    return sorted(
        {
            f"--{name}" if name not in new else f"--{name} {value}"
            for old, new in zip(asked, given, strict=True)
            for name, value in old.items()
            if new.get(name) != value
        }
    )


def caveat(dropped: Sequence[str]) -> str:
    return f"{STOOD_IN} Left out: {', '.join(dropped)}." if dropped else STOOD_IN


def _differing_names(baseline: Mapping[str, Any], candidate: Mapping[str, Any]) -> set[str]:
    return {name for name in {*baseline, *candidate} if baseline.get(name) != candidate.get(name)}
