"""The kinds of parallelism, and the flags that go with each."""

import re
from collections.abc import Mapping
from typing import Any

from twinrun.formats.spec import SHARDS

TENSOR, PIPELINE = "tensor-model-parallel-size", "pipeline-model-parallel-size"
CONTEXT, EXPERT = "context-parallel-size", "expert-model-parallel-size"
EXPERT_TENSOR, EXPERT_SHARDS = "expert-tensor-parallel-size", "expert-tensor-parallel-num-weight-shards"
INSTANCES = "num-distributed-optimizer-instances"
PATTERNS = ("hybrid-layer-pattern", "hybrid-override-pattern")

FLAGS = {
    "TP": re.compile(rf"{TENSOR}|sequence-parallel|(disable-|no-)?tp-comm-.*"),
    "GTP": re.compile(rf"{SHARDS}|(no-)?gtp-.*"),
    "CP": re.compile(rf"{CONTEXT}|cp-comm-type|(hierarchical|hybrid|dynamic)-context-parallel.*"),
    "PP": re.compile(
        rf"{PIPELINE}|pipeline-model-parallel-.*|.*virtual-(pipeline-stage|stages-per-pipeline-rank)"
        r"|decoder-(first|last)-pipeline-num-layers|account-for-.*-in-pipeline-split|.*overlap-p2p-.*"
        r"|defer-embedding-wgrad-compute|wgrad-deferral-limit|overlap-param-gather-with-optimizer-step"
    ),
    "EP": re.compile(
        rf"{EXPERT}|overlap-moe-expert-parallel-comm|delay-wgrad-compute|overlap-dispatch-backward-.*"
        r"|moe-(enable-deepep|flex-dispatcher-.*|hybridep-.*|deepep-.*)|high-priority-stream-groups"
    ),
    "expert TP": re.compile(EXPERT_TENSOR),
    "expert GTP": re.compile(EXPERT_SHARDS),
    "optimizer instances": re.compile(INSTANCES),
    "FSDP": re.compile(r"use-(megatron-fsdp|torch-fsdp2)|megatron-fsdp-.*|.*-sharding-strategy|fsdp-.*"),
}
"""For each kind, the flag that asks for it and those that Megatron refuses or ignores without it."""


def without(flags: Mapping[str, Any], *kinds: str) -> dict[str, Any]:
    kept = {name: value for name, value in flags.items() if not any(FLAGS[k].fullmatch(name) for k in kinds)}
    if "PP" in kinds:
        kept |= {name: str(kept[name]).replace("|", "") for name in PATTERNS if kept.get(name)}
    if "EP" in kinds and kept.get("moe-token-dispatcher-type") == "flex":
        kept["moe-token-dispatcher-type"] = "alltoall"
    return kept


def without_any(flags: Mapping[str, Any]) -> dict[str, Any]:
    return without(flags, *FLAGS)


def goes_with_any(name: str) -> bool:
    """Tell whether a flag belongs to some kind of parallelism."""
    return name == "moe-token-dispatcher-type" or any(names.fullmatch(name) for names in FLAGS.values())


def needs_data_ranks(flags: Mapping[str, Any]) -> bool:
    """Tell whether the flags ask for something that a single data rank would not exercise."""
    asking = ("use-distributed-optimizer", "overlap-grad-reduce", "use-megatron-fsdp", "use-torch-fsdp2")
    return any(map(flags.get, asking)) or str(flags.get("optimizer")).startswith("dist_")
