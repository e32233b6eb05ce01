"""Where each rank's shard of a Megatron parameter lies in the whole tensor, and the tensor's global name.

The recorder, the audit and the live diff all use this map. Nothing here communicates or imports Megatron.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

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


class Cut(NamedTuple):
    """Tensor parallelism cuts the whole tensor first. GTP then pads each piece and cuts its rows."""

    shape: tuple[int, ...]
    """Of the whole tensor, without GTP's padding."""
    axes: tuple[Ranges, ...]
    """This rank's indices along each axis. Any further rows of its shard are padding."""
    number: int
    """Which of the tensor's shards this is."""
    padding_rows: int
    """In all the shards together."""


def cuts(chunk: Any, known_shapes: Mapping[Any, tuple[int, ...]] | None = None) -> dict[Any, Cut]:
    """Return the cut of each parameter of one unwrapped model chunk.

    A model's own description for its checkpoints says how it is cut, which the tags do not always. The tags
    are taken where only they give a known whole shape: the description is then at fault, and a resume will
    show it.
    """
    found, described = {}, _description(chunk)
    for name, parameter in named_parameters(chunk):
        tagged = _as_tagged(name, parameter, chunk.config)
        cut = _cut(name, parameter, *(_as_saved(described[name]) if name in described else tagged))
        known = (known_shapes or {}).get(parameter, cut.shape)
        if known != cut.shape and _cut(name, parameter, *tagged).shape == known:
            cut = _cut(name, parameter, *tagged)
        found[parameter] = cut
    return found


def placed(chunk: Any) -> Iterator[tuple[str, Any, Shard]]:
    """Yield each trained parameter of one unwrapped model chunk, with its global name and its shard."""
    trained = [(name, parameter) for name, parameter in named_parameters(chunk) if parameter.requires_grad]
    for own_name, parameter in trained:
        if hasattr(parameter, "device_mesh") or hasattr(parameter, "__fsdp_param__"):
            raise UnplacedError(f"{own_name}: Megatron's FSDP shards it")
    config, cut_of = chunk.config, cuts(chunk)
    for own_name, parameter in trained:
        name = global_name(chunk, own_name)
        if config.expert_model_parallel_size > 1 and ".experts." in name and not _EXPERT.search(name):
            raise UnplacedError(f"{name}: it holds several experts")
        shape, axes = list(cut_of[parameter].shape), list(cut_of[parameter].axes)
        copy = 0
        if name in (_EMBEDDING, _OUTPUT):
            # The padding of a vocabulary grows with the tensor-parallel degree.
            shape[0] = min(shape[0], _vocabulary_size(chunk) or shape[0])
            axes[0] = tuple(range(rows.start, min(rows.stop, shape[0])) for rows in axes[0])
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
    sharded = (parameter.group.size() for parameter in chunk.parameters() if _is_gtp(parameter))
    return {**found, "the GTP degree": next(sharded, 1)}


def _state() -> Any:
    return sys.modules["megatron.core.parallel_state"]


def _vocabulary_size(chunk: Any) -> int | None:
    """Return the size before padding. Megatron-Bridge keeps it in the model's config, if anywhere."""
    tokenizer = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_TOKENIZER", None)
    of_bridge = getattr(chunk, "unpadded_vocab_size", None) or getattr(chunk.config, "vocab_size", None)
    return getattr(tokenizer, "vocab_size", of_bridge)


def global_name(chunk: Any, name: str) -> str:
    """Number the layers and experts in a name across all ranks."""
    name = _LAYER.sub(lambda index: str(chunk.decoder.layers[int(index[0])].layer_number - 1), name)
    if (ranks := chunk.config.expert_model_parallel_size) == 1:
        return name
    first = chunk.config.num_moe_experts // ranks * _state().get_expert_model_parallel_rank()
    return _EXPERT.sub(lambda index: f"{index[1]}{first + int(index[2])}", name)


def _is_gtp(parameter: Any) -> bool:
    return bool(getattr(parameter, "is_gtp_weight_remat", False))


def _description(chunk: Any) -> dict[str, Any]:
    config = chunk.config
    is_cut = config.tensor_model_parallel_size > 1 or (config.expert_tensor_parallel_size or 1) > 1
    # Under GTP, describing the weights would gather them.
    if not is_cut or any(map(_is_gtp, chunk.parameters())):
        return {}
    group = _state().get_data_parallel_group(with_context_parallel=True)
    return dict(chunk.sharded_state_dict(metadata={"dp_cp_group": group}))


def _as_saved(entry: Any) -> tuple[int | None, list[int]]:
    """Return the axis along which the ranks cut a tensor, if any, and the proportions of its fused parts."""
    pieces = list(_leaves(entry.build() if hasattr(entry, "build_fn") else entry))
    first = pieces[0]
    for axis, whole in enumerate(first.global_shape[first.prepend_axis_num :]):
        # Parts that are saved under one key lie side by side in its rows.
        side_by_side = sum(piece.key == first.key for piece in pieces) if axis == 0 else 1
        if whole > first.local_shape[axis] * side_by_side:
            return axis, [piece.local_shape[axis] for piece in pieces]
    return None, [1]


def _leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, (dict, list)):
        for inner in nested.values() if isinstance(nested, dict) else nested:
            yield from _leaves(inner)
    else:
        yield nested


def _as_tagged(name: str, parameter: Any, config: Any) -> tuple[int | None, list[int]]:
    """Return the same as `_as_saved`, from the parameter's attributes."""
    if _EXPERT.search(name):
        # Transformer Engine's experts are cut by Megatron, and tagged as if they were whole.
        axis = 0 if ".linear_fc1." in name else 1 if parameter.ndim > 1 else None
    else:
        axis = max(parameter.partition_dim, 0) if getattr(parameter, "tensor_model_parallel", False) else None
    # An expert's gate and value are not tagged as two parts.
    is_gated = ".linear_fc1." in name and config.gated_linear_unit
    parts = 2 if is_gated else max(getattr(parameter, "partition_stride", 1), 1)
    return axis, list(getattr(parameter, "partition_sizes", None) or [1] * parts)


def _cut(name: str, parameter: Any, axis: int | None, proportions: list[int]) -> Cut:
    shape = list(parameter.shape) or [1]
    gtp_rank, gtp_ranks, padding = 0, 1, 0
    if _is_gtp(parameter):
        gtp_rank, gtp_ranks, padding = parameter.group.rank(), parameter.group.size(), parameter.pad_length
    rows = shape[0]
    shape[0] = rows * gtp_ranks - padding
    axes: list[Ranges] = [(range(size),) for size in shape]
    rank, ranks = (0, 1) if axis is None else _tensor_parallel_place(name)
    if axis is not None and ranks > 1:
        # Each rank holds a slice of every fused part, such as SwiGLU's gate and value.
        start, ranges = 0, []
        for part in proportions:
            size = shape[axis] * part // sum(proportions)
            ranges.append(range(start + rank * size, start + (rank + 1) * size))
            start += size * ranks
        if length(tuple(ranges)) != shape[axis]:
            raise UnplacedError(f"{name}: its fused parts {proportions} do not divide its shard")
        shape[axis], axes[axis] = start, tuple(ranges)
    if gtp_ranks > 1:
        axes[0] = sliced(axes[0], gtp_rank * rows, (gtp_rank + 1) * rows)
    return Cut(tuple(shape), tuple(axes), rank * gtp_ranks + gtp_rank, padding * (ranks if axis == 0 else 1))


def _tensor_parallel_place(name: str) -> tuple[int, int]:
    state = _state()
    is_expert = ".experts." in name
    group = state.get_expert_tensor_parallel_group() if is_expert else state.get_tensor_model_parallel_group()
    return group.rank(), group.size()


def _blocks(name: str, shape: list[int], config: Any) -> tuple[tuple[str, int], ...]:
    if re.search(r"\.linear_fc1\.(weight|bias)", name) and config.gated_linear_unit:
        return ("gate", shape[0] // 2), ("up", shape[0] // 2)
    if not re.search(r"\.linear_qkv\.(weight|bias)", name):
        return ()
    query = config.num_attention_heads // config.num_query_groups * config.kv_channels
    gate = [("gate", query)] if getattr(config, "attention_output_gate", False) else []
    blocks = (("q", query), *gate, ("k", config.kv_channels), ("v", config.kv_channels))
    return () if shape[0] % sum(rows for _, rows in blocks) else blocks
