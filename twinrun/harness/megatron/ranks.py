"""Build this process's trainer, as one of real ranks or as all emulated ones."""

import datetime
import os

import torch
import torch.distributed as dist

from twinrun.formats.spec import Flags, RunSpec
from twinrun.harness.megatron.trainer import RankTrainer

_COLLECTIVE_TIMEOUT = datetime.timedelta(minutes=10)


def build_trainer(spec: RunSpec, rendezvous: str, more_flags: Flags) -> RankTrainer:
    """Build this rank's trainer.

    `rendezvous` is torch's `init_method`. Real ranks read RANK and LOCAL_RANK from the environment.
    """
    flags = {**spec.flags, **more_flags}
    if spec.ranks == "emulated":
        # It needs emerging-optimizers, which an image for Adam need not have.
        from twinrun.harness.megatron import emulation

        return emulation.build(flags, spec.world_size, pad_for_alignment=spec.pad_for_alignment)
    join_ranks(spec, rendezvous)
    return RankTrainer(flags, pad_for_alignment=spec.pad_for_alignment)


def join_ranks(spec: RunSpec, rendezvous: str) -> None:
    if spec.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(
        "nccl" if spec.device == "cuda" else "gloo",
        init_method=rendezvous,
        rank=int(os.environ["RANK"]),
        world_size=spec.world_size,
        timeout=_COLLECTIVE_TIMEOUT,
    )
