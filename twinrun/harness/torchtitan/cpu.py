"""Stand-ins for what torchtitan needs of a GPU. None touches its model's weights, optimizer or loop."""

import types
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention

from twinrun.harness.patching import replace, returning, wrap


def adapt() -> None:
    # Other modules copy these names as they are imported, so they come first.
    replace("torchtitan.tools.utils", "device_type", "cpu")
    replace("torchtitan.tools.utils", "device_module", _DEVICE)
    replace("torchtitan.tools.utils", "get_local_device", returning(torch.device("cpu")))
    replace("torchtitan.models.common.attention", "_compiled_create_block_mask", flex.create_block_mask)
    from torchtitan.models.common.attention import FlexAttention

    replace(FlexAttention, "compiled_flex_attn", staticmethod(dense_attention))
    wrap(FSDPModule, "set_gradient_divide_factor", _with_plain_sums)


_DEVICE = types.SimpleNamespace(
    current_device=returning(0),
    device_count=returning(1),
    empty_cache=returning(),
    get_device_name=returning("CPU"),
    get_device_properties=returning(types.SimpleNamespace(total_memory=1 << 30)),
    memory_stats=returning({"active_bytes.all.peak": 0, "reserved_bytes.all.peak": 0}),
    reset_peak_memory_stats=returning(),
    set_device=returning(),
    synchronize=returning(),
)


def dense_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    score_mod: Any,
    block_mask: flex.BlockMask,
    scale: float | None,
    return_aux: flex.AuxRequest,
    **_: Any,
) -> tuple[torch.Tensor, flex.AuxOutput]:
    """Stand in for FlexAttention.

    FlexAttention has no backward pass on a CPU. Shapes are (batch, heads, tokens, width).
    """
    if score_mod is not None:
        raise NotImplementedError("The stand-in for FlexAttention has no score_mod. Use device=cuda.")
    batch, heads, queries, width = q.shape
    allowed = flex.create_mask(
        block_mask.mask_mod, batch, heads if block_mask.shape[1] > 1 else 1, queries, k.shape[2], "cpu"
    )
    keys, values = (tensor.float().repeat_interleave(heads // tensor.shape[1], dim=1) for tensor in (k, v))
    attended = scaled_dot_product_attention(q.float(), keys, values, allowed, scale=scale).to(q.dtype)
    if not return_aux.lse:
        return attended, flex.AuxOutput()
    scores = q.float() @ keys.mT * (width**-0.5 if scale is None else scale)
    return attended, flex.AuxOutput(lse=scores.masked_fill(~allowed, -torch.inf).logsumexp(-1))


def _with_plain_sums(set_factor: Any) -> Any:
    """Wrap FSDP's setter of the divide factor, so that it reduces by plain sums.

    With a factor, FSDP reduces by PREMUL_SUM, which gloo lacks.
    """

    def set_both(module: FSDPModule, factor: float) -> None:
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    return set_both
