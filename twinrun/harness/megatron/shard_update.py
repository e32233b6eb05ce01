"""Ask a sharded layout's own Muon for a weight's update, playing every rank in one process."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from emerging_optimizers.orthogonalized_optimizers import muon_utils

from twinrun.errors import InputError


class _AwaitingOthersError(Exception):
    """A rank reached an all-gather to which not every rank has contributed yet."""


@dataclass
class StandInGroup:
    """A GTP process group whose ranks take turns. It can all-gather and nothing else."""

    ranks: int
    playing: int = 0
    gathers: list[list[torch.Tensor]] = field(default_factory=list)
    """What each rank sent, for each all-gather that all of them have reached."""
    _reached: int = 0

    def size(self) -> int:
        return self.ranks

    def rank(self) -> int:
        return self.playing

    def play(self, rank: int, work: Callable[[int], torch.Tensor]) -> torch.Tensor:
        self.playing, self._reached = rank, 0
        return work(rank)

    def play_all(self, work: Callable[[int], torch.Tensor]) -> list[torch.Tensor]:
        """Run every rank up to its next all-gather, again and again, until all of them finish."""
        while True:
            finished, sent = [], []
            for rank in range(self.ranks):
                try:
                    finished.append(self.play(rank, work))
                except _AwaitingOthersError as waiting:
                    sent.append(waiting.args[0])
            if not sent:
                return finished
            if finished:
                raise InputError(
                    "Some ranks of this layout all-gather more often than others, and would hang."
                )
            self.gathers.append(sent)

    def all_gather(self, received: list[torch.Tensor], sent: torch.Tensor) -> None:
        if self._reached == len(self.gathers):
            raise _AwaitingOthersError(sent.clone())
        torch._foreach_copy_(received, self.gathers[self._reached])
        self._reached += 1


class ShardedUpdate:
    """One weight's orthogonalized update, as the ranks of a GTP layout would compute it together.

    The first call plays every rank. In the usual mode each rank gathers the momentum, computes the whole
    update and returns a view of its own rows. Once that has been seen to hold, bit for bit, a later call
    plays one rank, a different one each time, and reads the whole update from behind its view.
    """

    def __init__(self, muon: Any, shard: torch.Tensor, ranks: int, process_groups: Any) -> None:
        """`muon` and `shard` are the layout's optimizer and its parameter on one rank."""
        self._muon, self._shard = muon, shard
        self._group = StandInGroup(ranks)
        self._process_groups = copy.copy(process_groups)
        self._process_groups.gtp_remat = self._group
        self._one_rank_suffices: bool | None = None

    def __call__(self, momentum: torch.Tensor, /, **options: Any) -> torch.Tensor:
        group, rows = self._group, momentum.size(0)
        padding = self._shard.size(0) * group.ranks - rows
        padded = torch.nn.functional.pad(momentum, (0, 0, 0, padding)) if padding else momentum
        shards = list(padded.chunk(group.ranks))

        def orthogonalize(rank: int) -> torch.Tensor:
            update: torch.Tensor = self._muon.orthogonalize(self._shard, shards[rank], **options)
            return update

        self._muon.pg_collection = self._process_groups
        with _ranks_in_turn():
            if self._one_rank_suffices:
                group.gathers = [shards]
                return _base_matrix(group.play((group.playing + 1) % group.ranks, orthogonalize), padded)[
                    :rows
                ]
            group.gathers = []
            updates = group.play_all(orthogonalize)
        joined = torch.cat(updates)
        # A momentum of zeros gives zeros however it is cut, which shows nothing.
        if self._one_rank_suffices is None and momentum.any():
            self._one_rank_suffices = (
                len(group.gathers) == 1
                and all(map(torch.equal, group.gathers[0], shards))
                and all(_is_view_of(update, joined) for update in updates)
            )
        return joined[:rows]


def _base_matrix(view: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return view.as_strided(like.shape, (like.size(1), 1), 0)


def _is_view_of(view: torch.Tensor, matrix: torch.Tensor) -> bool:
    return view.untyped_storage().nbytes() == matrix.nbytes and torch.equal(
        _base_matrix(view, matrix), matrix
    )


@contextlib.contextmanager
def _ranks_in_turn() -> Iterator[None]:
    all_gather, newton_schulz = dist.all_gather, muon_utils.newton_schulz
    known: list[tuple[torch.Tensor, Any, torch.Tensor]] = []

    def routed(received: list[torch.Tensor], sent: torch.Tensor, group: Any = None, **options: Any) -> Any:
        if isinstance(group, StandInGroup):
            return group.all_gather(received, sent)
        return all_gather(received, sent, group, **options)

    def remembered(matrix: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        """Cache Newton-Schulz, since every rank orthogonalizes the same gathered matrix."""
        for seen, call, result in known:
            if call == (arguments, options) and torch.equal(seen, matrix):
                return result
        result = newton_schulz(matrix, *arguments, **options).contiguous()
        known.append((matrix, (arguments, options), result))
        return result

    with (
        mock.patch.object(dist, "all_gather", routed),
        mock.patch.object(muon_utils, "newton_schulz", remembered),
    ):
        yield
