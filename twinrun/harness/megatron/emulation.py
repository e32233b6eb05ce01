"""Train a GTP layout in one process: whole weights, updated by the layout's own optimizer code.

This exercises the layout's update rule, not its communication.
"""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from twinrun.errors import InputError
from twinrun.formats.spec import SHARDS, Flags
from twinrun.harness.cpu import gloo
from twinrun.harness.megatron import weights
from twinrun.harness.megatron.shard_update import ShardedUpdate
from twinrun.harness.megatron.trainer import RankTrainer

_STORAGE = ("save", "load", "pretrained-checkpoint")


@dataclass(frozen=True)
class Assignment:
    """How an optimizer holds one parameter."""

    optimizer: torch.optim.Optimizer
    parameter: torch.Tensor
    """The tensor that it updates: in mixed precision, the fp32 master copy."""
    group: dict[str, Any]

    def rule(self) -> dict[str, Any]:
        """Return the hyperparameters, less the two that the schedule moves."""
        fixed = {
            key: value for key, value in self.group.items() if key not in ("params", "lr", "weight_decay")
        }
        return {**fixed, "optimizer": type(self.optimizer).__name__}


def check(arguments: Namespace) -> None:
    """Refuse what emulation would get wrong, or would leave out in silence."""
    for obstacle in _obstacles(arguments):
        raise InputError(f"ranks=emulated cannot do {obstacle}. Use ranks=real.")


def _obstacles(arguments: Namespace) -> Iterator[str]:
    for kind in ("tensor_model", "pipeline_model", "context", "expert_model"):
        if getattr(arguments, f"{kind}_parallel_size") > 1:
            yield f"{kind.removesuffix('_model')} parallelism"
    if arguments.use_distributed_optimizer or getattr(
        arguments, "use_layer_wise_distributed_optimizer", False
    ):
        yield "the distributed optimizer"
    if arguments.world_size == 1:
        return
    if arguments.num_experts:
        yield "a mixture of experts on several ranks, whose routing depends on each rank's batch"
    if arguments.optimizer not in ("adam", "sgd", "muon"):
        yield f"the optimizer {arguments.optimizer} on sharded weights"
    if arguments.optimizer == "muon" and arguments.muon_tp_mode not in ("duplicated", "blockwise"):
        yield f"muon-tp-mode {arguments.muon_tp_mode}, which needs an all-reduce"


def build(flags: Flags, world_size: int, *, pad_for_alignment: int | None) -> RankTrainer:
    """Build a trainer of whole weights that follows the update rule of `flags` at `world_size` ranks."""
    if world_size == 1:
        return _single_rank_trainer(flags)
    layout = one_rank_of(flags, world_size, pad_for_alignment=pad_for_alignment)
    check(layout.arguments)
    shards, sharded = weights.named_parameters(layout.model), assignments(layout)
    ranks = layout.arguments.gtp_weight_remat_size
    # As many passes as one rank makes, each over all ranks' micro-batches.
    micro_batch = layout.arguments.micro_batch_size * world_size
    layout.close()

    unsharded = {name: value for name, value in flags.items() if name != SHARDS}
    trainer = _single_rank_trainer({**unsharded, "micro-batch-size": micro_batch})
    updates: dict[torch.optim.Optimizer, dict[torch.Tensor, Any]] = {}
    for name, assignment in assignments(trainer).items():
        theirs = sharded[name]
        if assignment.rule() != theirs.rule():
            raise InputError(
                f"This layout gives {name} another optimizer or other hyperparameters ({theirs.rule()}) than "
                f"whole weights get ({assignment.rule()}), which ranks=emulated cannot do. Use ranks=real."
            )
        if hasattr(assignment.optimizer, "orthogonalize"):
            is_sharded = getattr(shards[name], "is_gtp_weight_remat", False)
            updates.setdefault(assignment.optimizer, {})[assignment.parameter] = ShardedUpdate(
                theirs.optimizer,
                theirs.parameter,
                ranks if is_sharded else 1,
                assignment.optimizer.pg_collection,  # type: ignore[attr-defined]
            )
    for muon, by_parameter in updates.items():
        _delegate(muon, by_parameter)
    return trainer


def one_rank_of(
    flags: Flags, world_size: int, *, pad_for_alignment: int | None, rank: int = 0
) -> RankTrainer:
    """Return one rank's real model and optimizer at any world size.

    Collectives do nothing, so it cannot train.
    """
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    kept = {name: value for name, value in flags.items() if name not in _STORAGE}
    # A gloo group would wait for ranks that do not exist.
    return RankTrainer({**kept, "disable-gloo-process-groups": True}, pad_for_alignment=pad_for_alignment)


def assignments(trainer: RankTrainer) -> dict[str, Assignment]:
    """Map each parameter's name to the torch optimizer that updates it."""
    held = {
        parameter: Assignment(wrapper.optimizer, parameter, group)
        for wrapper in trainer.optimizer.chained_optimizers
        for group in wrapper.optimizer.param_groups
        for parameter in group["params"]
    }
    return {
        name: held[getattr(parameter, "main_param", parameter)]
        for name, parameter in weights.named_parameters(trainer.model).items()
        if parameter.requires_grad
    }


def _single_rank_trainer(flags: Flags) -> RankTrainer:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    gloo.skip_single_rank_collectives()
    return RankTrainer(flags)


def _delegate(muon: Any, updates: dict[torch.Tensor, ShardedUpdate]) -> None:
    muon.orthogonalize = lambda parameter, momentum, /, **options: updates[parameter](momentum, **options)
