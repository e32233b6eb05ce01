"""Global names and places for Megatron's parameters, from their tags. Megatron is never imported here.

Its `sharded_state_dict` knows the places too, but under GTP it would gather the weights.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import Any

from .models import named_parameters
from .shards import Ranges, Shard, UnplacedError, length, sliced

_EMBEDDING, _OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
_EXPERT = re.compile(r"(\.experts\.(?:local_experts\.|linear_fc\d\.(?:weight|bias)))(\d+)")
_DEGREES = {
    "tensor_model_parallel_size": "the tensor-parallel degree",
    "pipeline_model_parallel_size": "the pipeline-parallel degree",
    "context_parallel_size": "the context-parallel degree",
    "expert_model_parallel_size": "the expert-parallel degree",
}


def placed(chunk: Any) -> Iterator[tuple[str, Any, Shard]]:
    """For each trained parameter of one unwrapped model chunk."""
    config = chunk.config
    for own_name, parameter in named_parameters(chunk):
        if not parameter.requires_grad:
            continue
        if hasattr(parameter, "device_mesh") or hasattr(parameter, "__fsdp_param__"):
            raise UnplacedError(f"{own_name}: Megatron's FSDP shards it")
        name = _global_name(chunk, own_name)
        shape, axes = _cut(name, parameter, config)
        copy = 0
        if name in (_EMBEDDING, _OUTPUT):
            # The padding of a vocabulary grows with the tensor-parallel degree.
            shape[0] = min(shape[0], _vocabulary_size() or shape[0])
            axes[0] = tuple(range(each.start, min(each.stop, shape[0])) for each in axes[0])
            if name == _EMBEDDING or chunk.share_embeddings_and_output_weights:
                copy = 0 if chunk.pre_process else 1 + _state().get_pipeline_model_parallel_rank()
                name = _EMBEDDING
        yield (
            name,
            parameter,
            Shard(tuple(shape), tuple(axes), blocks=_blocks(name, shape, config), copy=copy),
        )


def degrees(chunk: Any) -> dict[str, int]:
    found = {words: getattr(chunk.config, key, 1) for key, words in _DEGREES.items()}
    sharded = (each.group.size() for each in chunk.parameters() if _is_gtp(each))
    return {**found, "the GTP degree": next(sharded, 1)}


def _state() -> Any:
    return sys.modules["megatron.core.parallel_state"]


def _vocabulary_size() -> int | None:
    tokenizer = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_TOKENIZER", None)
    return getattr(tokenizer, "vocab_size", None)


def _global_name(chunk: Any, name: str) -> str:
    name = _LAYER.sub(lambda index: str(chunk.decoder.layers[int(index[0])].layer_number - 1), name)
    if (ranks := chunk.config.expert_model_parallel_size) == 1 or ".experts." not in name:
        return name
    if not _EXPERT.search(name):
        raise UnplacedError(f"{name}: it holds several experts")
    first = chunk.config.num_moe_experts // ranks * _state().get_expert_model_parallel_rank()
    return _EXPERT.sub(lambda index: f"{index[1]}{first + int(index[2])}", name)


def _is_gtp(parameter: Any) -> bool:
    return bool(getattr(parameter, "is_gtp_weight_remat", False))


def _cut(name: str, parameter: Any, config: Any) -> tuple[list[int], list[Ranges]]:
    """Tensor parallelism cuts the whole first. GTP then pads each piece and cuts its rows."""
    shape = list(parameter.shape) or [1]
    rows = shape[0]
    if _is_gtp(parameter):
        shape[0] = rows * parameter.group.size() - parameter.pad_length
    axes: list[Ranges] = [(range(size),) for size in shape]
    axis, group = _tensor_parallel_cut(name, parameter)
    if axis is not None and group.size() > 1:
        is_gated = ".linear_fc1." in name and config.gated_linear_unit
        count = 2 if is_gated else max(getattr(parameter, "partition_stride", 1), 1)
        # Each rank holds a slice of every fused part, such as SwiGLU's gate and value.
        proportions = getattr(parameter, "partition_sizes", None) or [1] * count
        start, own = 0, []
        for part in proportions:
            size = shape[axis] * part // sum(proportions)
            own.append(range(start + group.rank() * size, start + (group.rank() + 1) * size))
            start += size * group.size()
        if length(tuple(own)) != shape[axis]:
            raise UnplacedError(f"{name}: its fused parts {proportions} do not divide its shard")
        shape[axis], axes[axis] = start, tuple(own)
    if _is_gtp(parameter):
        axes[0] = sliced(axes[0], parameter.group.rank() * rows, (parameter.group.rank() + 1) * rows)
    return shape, axes


def _tensor_parallel_cut(name: str, parameter: Any) -> tuple[int | None, Any]:
    if _EXPERT.search(name):
        # Transformer Engine's experts are cut by Megatron, and tagged as if they were whole.
        axis = 0 if ".linear_fc1." in name else 1 if parameter.ndim > 1 else None
        return axis, _state().get_expert_tensor_parallel_group()
    if not getattr(parameter, "tensor_model_parallel", False):
        return None, None
    return max(parameter.partition_dim, 0), _state().get_tensor_model_parallel_group()


def _blocks(name: str, shape: list[int], config: Any) -> tuple[tuple[str, int], ...]:
    if re.search(r"\.linear_fc1\.(weight|bias)", name) and config.gated_linear_unit:
        return ("gate", shape[0] // 2), ("up", shape[0] // 2)
    if not re.search(r"\.linear_qkv\.(weight|bias)", name):
        return ()
    query = config.num_attention_heads // config.num_query_groups * config.kv_channels
    gate = [("gate", query)] if getattr(config, "attention_output_gate", False) else []
    blocks = (("q", query), *gate, ("k", config.kv_channels), ("v", config.kv_channels))
    return () if shape[0] % sum(rows for _, rows in blocks) else blocks
