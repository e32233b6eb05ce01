"""Fingerprint a model's weights, alike in every layout."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from twinrun.formats.spec import digest_of


@torch.no_grad()
def fingerprint(parts: Sequence[torch.nn.Module]) -> str:
    """Hash the weights in bf16, which is all that an arm may hold of them. Every rank must call this."""
    local_digests = {}
    for name, tensor in (item for part in parts for item in part.state_dict().items()):
        rounded = tensor.bfloat16()
        whole = rounded.full_tensor() if isinstance(rounded, DTensor) else rounded
        bits = torch.atleast_2d(whole).flatten(1).view(torch.int16)
        # Sums of integers are exact, and spare copying a large model to the host.
        local_digests[name] = digest_of([bits.sum(axis).tolist() for axis in (0, 1)])
    of_each_rank: list[dict[str, str]] = [{}] * dist.get_world_size()
    dist.all_gather_object(of_each_rank, local_digests)
    return digest_of(sorted({item for rank_digests in of_each_rank for item in rank_digests.items()}))
