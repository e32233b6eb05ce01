"""Fingerprint and nudge a model's weights, alike in every layout."""

import random
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from twinrun.formats.spec import digest_of


@torch.no_grad()
def fingerprint(parts: Sequence[torch.nn.Module]) -> str:
    """Every rank calls this. It is of the weights in bf16, which is all that an arm may hold of them."""
    own = {}
    for name, tensor in (item for part in parts for item in part.state_dict().items()):
        rounded = tensor.bfloat16()
        whole = rounded.full_tensor() if isinstance(rounded, DTensor) else rounded
        bits = torch.atleast_2d(whole).flatten(1).view(torch.int16)
        # Sums of integers are exact, and spare copying a large model to the host.
        own[name] = digest_of([bits.sum(axis).tolist() for axis in (0, 1)])
    of_each_rank: list[dict[str, str]] = [{}] * dist.get_world_size()
    dist.all_gather_object(of_each_rank, own)
    return digest_of(sorted({item for each in of_each_rank for item in each.items()}))


@torch.no_grad()
def nudge(parts: Sequence[torch.nn.Module], seed: int, *, as_bf16: bool) -> None:
    """Flip the last bit of one weight in 16. Its own value decides which, so that replicas agree."""
    multiplier = random.Random(seed).getrandbits(31) | 1
    for parameter in (each for part in parts for each in part.parameters()):
        local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        bits = local.float().view(torch.int32)
        # Zeros and ones, such as the gains of norms, are exact in any precision.
        is_chosen = ((bits.long() * multiplier >> 28) & 15 == 0) & (bits & 0x7FFFFF != 0)
        local.copy_((bits ^ (is_chosen.int() << 16 * as_bf16)).view(torch.float32))
