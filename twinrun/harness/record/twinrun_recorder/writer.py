"""Append to one rank's two files. `twinrun/formats/recording.py` reads and describes them."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .batch import as_bytes
from .holdings import Located
from .precision import stored_bits
from .shards import Shard
from .sketch import sketch

FORMAT_VERSION = 1
# Every rank may hold a shard of every tensor, so a large job keeps sketches of a quarter the size.
_SIZE, _SMALLER_SIZE, _MANY_RANKS = 32, 16, 32


class Sketched(NamedTuple):
    name: str
    place: Shard
    bits: int
    numbers: torch.Tensor


class Writer:
    def __init__(self, out: str, steps: int, nudge: int) -> None:
        if dist.is_available() and dist.is_initialized():
            rank, ranks = dist.get_rank(), dist.get_world_size()
        else:
            rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self._size = _SIZE if ranks <= _MANY_RANKS else _SMALLER_SIZE
        self._index = Path(out) / f"rank-{rank:06}.jsonl"
        self._tables: list[dict[str, Any]] = []
        Path(out).mkdir(parents=True, exist_ok=True)
        # A restarted rank is at another step, and must not add to the first one's files.
        self._index.touch(exist_ok=False)
        self._line(
            format_version=FORMAT_VERSION, rank=rank, ranks=ranks, size=self._size, steps=steps, nudge=nudge
        )

    def sketched(self, tensors: Iterable[Located]) -> list[Sketched]:
        return [
            Sketched(
                name,
                place,
                stored_bits(torch.empty(0) if values is None else values),
                factor * sketch(values, place, self._size),
            )
            for name, values, place, factor in tensors
        ]

    def step(self, sections: Mapping[str, list[Sketched]], **facts: Any) -> None:
        """The line comes last, so that all it points to is there."""
        known, written = len(self._tables), {}
        with self._index.with_suffix(".f32").open("ab") as file:
            for kind, tensors in sections.items():
                if tensors:
                    content = as_bytes(torch.cat([each.numbers for each in tensors]).float())
                    table = self._table(tensors)
                    written[kind] = {"table": table, "offset": file.tell(), "crc32": zlib.crc32(content)}
                    file.write(content)
        self._line(**facts, tables=self._tables[known:], sections=written)

    def failure(self, reason: str) -> None:
        self._line(failure=reason)

    def _table(self, tensors: list[Sketched]) -> int:
        places: dict[tuple[Shard, int], int] = {}
        indices = [places.setdefault((each.place, each.bits), len(places)) for each in tensors]
        table = {
            "names": [each.name for each in tensors],
            "place_of": indices,
            "places": [{**place.to_json(), "bits": bits} for place, bits in places],
        }
        if table not in self._tables:
            self._tables.append(table)
        return self._tables.index(table)

    def _line(self, **content: Any) -> None:
        with self._index.open("a", encoding="utf-8") as file:
            file.write(json.dumps(content, separators=(",", ":")) + "\n")
