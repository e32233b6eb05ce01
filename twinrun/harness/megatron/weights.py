"""Parameters as whole tensors under their global names, whatever the layout."""

import hashlib
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.utils import unwrap_model

from twinrun.formats.spec import digest_of
from twinrun.formats.tensor_names import gpt_name
from twinrun.harness.record.twinrun_recorder.megatron_shards import global_name

Model = Sequence[torch.nn.Module]
Item = TypeVar("Item")

EMBEDDING = "embedding.word_embeddings.weight"
_FUSED_NORMS = {"input_layernorm": "self_attention.linear_qkv", "pre_mlp_layernorm": "mlp.linear_fc1"}


def named_parameters(model: Model, *, fused_names: bool = False) -> dict[str, torch.nn.Parameter]:
    """Return this rank's parameters. Layers and experts are numbered across all ranks.

    With `fused_names`, Megatron's own layers and its separate experts take the names that the same weights
    have in Transformer Engine's fused layers and grouped experts, so that two such arms can be compared.
    A HybridModel likewise takes the names of the GPTModel that it stands for.
    """
    named = {
        name: parameter
        for chunk in unwrap_model(list(model))
        for name, parameter in with_global_names(chunk, chunk.named_parameters(), as_gpt=fused_names)
    }
    return (
        {_fused_name(name, named): parameter for name, parameter in named.items()} if fused_names else named
    )


def _fused_name(name: str, names: Container[str]) -> str:
    for norm, linear in _FUSED_NORMS.items():
        layer, found, part = name.partition(f".{norm}.")
        if found and f"{layer}.{linear}.weight" in names:
            return f"{layer}.{linear}.layer_norm_{part}"
    return re.sub(r"\.local_experts\.(\d+)\.(linear_fc\d\.\w+)", r".\2\g<1>", name)


def with_global_names(
    chunk: Any, named: Iterable[tuple[str, Item]], *, as_gpt: bool = False
) -> Iterator[tuple[str, Item]]:
    """Renumber the layers and experts in names that one unwrapped model chunk gave."""
    pattern = (getattr(chunk, "hybrid_layer_pattern", None) or "").replace("|", "")
    is_renamed = as_gpt and re.fullmatch(r"(\*[-E])+", pattern)
    for name, item in named:
        name = global_name(chunk, name)
        yield gpt_name(name) if is_renamed else name, item


def is_tied_copy(model: Model, name: str) -> bool:
    """Tell whether this weight is the output layer's copy of the embedding.

    A pipeline's last stage keeps its own copy of a tied embedding.
    """
    return name == "output_layer.weight" and unwrap_model(model[0]).share_embeddings_and_output_weights


def whole(parameter: torch.nn.Parameter, shard: torch.Tensor) -> torch.Tensor:
    """Join every rank's `shard`, which is laid out as `parameter` is. All ranks must call this."""
    tensor = shard.detach()
    if getattr(parameter, "is_gtp_weight_remat", False):
        tensor = torch.cat(_gather(tensor, parameter.group))  # type: ignore[attr-defined]
        tensor = tensor[: tensor.size(0) - parameter.pad_length]  # type: ignore[attr-defined]
    if getattr(parameter, "tensor_model_parallel", False):
        axis, stride = parameter.partition_dim, parameter.partition_stride  # type: ignore[attr-defined]
        # With a stride, each rank holds a slice of every fused part, such as SwiGLU's gate and value.
        parts = [piece.chunk(stride, axis) for piece in _gather(tensor, tensor_parallel_group(parameter))]
        tensor = torch.cat([piece for part in zip(*parts, strict=True) for piece in part], axis)
    return tensor


def fingerprint(model: Model, *, rounded: bool = False) -> str:
    """Return a hash of the whole weights as every rank sees them, so replicas that disagree change it too."""
    local_digests = list(_digests(model, torch.bfloat16 if rounded else torch.float32))
    everyone: list[list[tuple[str, str]]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(everyone, local_digests)
    return digest_of(sorted({entry for entries in everyone for entry in entries}))


def _digests(model: Model, precision: torch.dtype) -> Iterator[tuple[str, str]]:
    for name, parameter in named_parameters(model).items():
        numbers = whole(parameter, parameter).to(precision).float().cpu().contiguous().numpy()
        yield EMBEDDING if is_tied_copy(model, name) else name, hashlib.sha256(numbers.data).hexdigest()


def tensor_parallel_group(parameter: torch.nn.Parameter) -> dist.ProcessGroup:
    is_expert = not getattr(parameter, "allreduce", True)
    group: dist.ProcessGroup = (
        parallel_state.get_expert_tensor_parallel_group()
        if is_expert
        else parallel_state.get_tensor_model_parallel_group()
    )
    return group


def _gather(shard: torch.Tensor, group: dist.ProcessGroup) -> list[torch.Tensor]:
    shards = [torch.empty_like(shard) for _ in range(group.size())]
    dist.all_gather(shards, shard.contiguous(), group)
    return shards
