"""Give a run the batches of another data-parallel degree, since torchtitan's data order changes with it.

torchtitan deals its documents out to one stream for each data rank. A step's batch is the next rows of every
stream. Here each rank reads the streams of the other degree that hold its own share of those rows.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torchtitan.components.dataloader import BaseDataLoader

from twinrun.errors import InputError
from twinrun.harness.patching import wrap


def read_as_degree(config: Any, streams: int) -> None:
    """Have the trainer that is built from `config` take each step's batch as `streams` data ranks would."""

    def building(build: Callable[..., Any]) -> Callable[..., Any]:
        def built(component: Any, **options: Any) -> Any:
            # The validator's loader may be of the same class.
            if component is not config.dataloader:
                return build(component, **options)
            degree, training = options["dp_world_size"], config.training
            rows = training.global_batch_size
            rows = rows if rows > 0 else training.local_batch_size * degree
            share, per_stream = rows // degree, rows // streams
            first = options["dp_rank"] * share
            needed = range(first // per_stream, (first + share - 1) // per_stream + 1)
            whole_steps = {
                "dp_world_size": streams,
                "local_batch_size": per_stream,
                "snapshot_every_n_steps": 1,
            }
            loaders = [build(component, **{**options, **whole_steps, "dp_rank": stream}) for stream in needed]
            return _Redealt(loaders, per_stream, first % per_stream, share, options["local_batch_size"])

        return built

    wrap(type(config.dataloader), "build", building)


class _Redealt(BaseDataLoader):
    """Joins one step's rows from some streams, and yields this rank's share of them in micro-batches."""

    def __init__(
        self, loaders: list[Any], per_stream: int, skipped: int, share: int, micro_batch: int
    ) -> None:
        self._loaders, self._per_stream, self._micro_batch = loaders, per_stream, micro_batch
        self._starts = range(skipped, skipped + share, micro_batch)

    def __iter__(self) -> Iterator[Any]:
        for batches in zip(*self._loaders, strict=False):
            joined = pytree.tree_map(self._join_streams, *batches)
            for start in self._starts:
                yield self._cut(joined, start)

    def state_dict(self) -> dict[str, Any]:
        # Each stream has a key of its own, and ranks that share a stream hold equal states of it.
        return {key: state for loader in self._loaders for key, state in loader.state_dict().items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for loader in self._loaders:
            loader.load_state_dict(state_dict)

    def _join_streams(self, *parts: Any) -> torch.Tensor:
        shapes = {tuple(part.shape) if torch.is_tensor(part) else () for part in parts}
        if len(shapes) > 1 or shapes.pop()[:1] != (self._per_stream,):
            raise InputError(
                "This loader's batches are not tensors with one row for each sequence, so twinrun cannot "
                "give both arms the same ones. Give both arms one data-parallel degree."
            )
        return torch.cat(parts)

    def _cut(self, joined: Any, start: int) -> Any:
        return pytree.tree_map(lambda rows: rows[start : start + self._micro_batch], joined)
