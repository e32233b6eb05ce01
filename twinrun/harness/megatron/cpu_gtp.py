"""Stand-ins for the parts of Transformer Engine that GTP calls, on torch.distributed."""

import importlib
from typing import Any

import torch
import torch.distributed as dist

from twinrun.harness.megatron.patching import replace, returning

_GTP = "megatron.core.tensor_parallel.generalized_tensor_parallelism"


def adapt() -> None:
    replace(_GTP, "gather_along_first_dim", _gather)
    replace(_GTP, "reduce_scatter_along_first_dim", _reduce_scatter)
    # The real gradient has gone to `main_grad`; autograd only needs something of the right shape.
    replace(_GTP, "get_dummy_wgrad", lambda shape, dtype, zero=False: torch.zeros(shape, dtype=dtype))
    replace(_GTP, "QuantizedTensor", type("QuantizedTensor", (), {}))
    for name in ("nvtx_range_push", "nvtx_range_pop"):
        replace(_GTP, name, returning())
    # Megatron's placeholder for this flag is a mock, hence true. Releases import it under two names.
    replace(_GTP, "in_fp8_activation_recompute_phase", returning(False))
    vars(importlib.import_module(_GTP))["in_activation_recompute_phase"] = returning(False)
    # Process groups and checkpoints ignore GTP unless this says that Transformer Engine is there.
    replace("megatron.core.tensor_parallel.gtp_api", "HAVE_GTP", True)


def _gather(
    shard: torch.Tensor, group: dist.ProcessGroup, output_tensor: torch.Tensor | None = None, **_: Any
) -> tuple[torch.Tensor, None]:
    if output_tensor is None:
        output_tensor = shard.new_empty(shard.size(0) * group.size(), *shard.shape[1:])
    dist.all_gather(list(output_tensor.data.chunk(group.size())), shard.detach().contiguous(), group)
    return output_tensor, None


def _reduce_scatter(
    whole: torch.Tensor, group: dist.ProcessGroup, async_op: bool = False, output: torch.Tensor | None = None
) -> tuple[torch.Tensor, Any]:
    total = whole.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    shard = total.chunk(group.size())[group.rank()]
    return (shard if output is None else output.copy_(shard)), (_Finished() if async_op else None)


class _Finished:
    wait = returning(True)
