"""Append to one rank's files. `twinrun/formats/recording.py` and `facts.py` read and describe them."""

from __future__ import annotations

import contextlib
import importlib.metadata
import itertools
import json
import os
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .batch import as_bytes
from .holdings import Located
from .precision import FLOAT64_BITS, stored_bits
from .shards import Shard
from .sketch import sketch, summary_rows

FORMAT_VERSION = 2
# Every rank may hold a shard of every tensor, so a large job keeps sketches of a quarter the size.
_SIZE, _SMALLER_SIZE, _MANY_RANKS = 32, 16, 32


@dataclass(frozen=True)
class Request:
    """`recording_variables` in `twinrun/processes/recording.py` explains the fields."""

    out: str
    steps: int
    nudge: int = 0
    start: int = 1
    stop_after: int = 0
    resumed_at: int = 0
    without_dropout: bool = False


class Sketched(NamedTuple):
    name: str
    place: Shard
    bits: int
    numbers: torch.Tensor


class Writer:
    def __init__(self, request: Request) -> None:
        if dist.is_available() and dist.is_initialized():
            self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        else:
            self.rank, self.ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self._request, self._folder = request, Path(request.out)
        self._size = _SIZE if self.ranks <= _MANY_RANKS else _SMALLER_SIZE
        self._index = self._folder / f"rank-{self.rank:06}.jsonl"
        self._facts: Path | None = None
        self._tables: list[dict[str, Any]] = []
        self._has_header = False
        self.is_restarted = self._index.exists()
        """A restarted rank is at another step. It adds only facts, in a file of its own."""

    def sketched(self, tensors: Iterable[Located]) -> list[Sketched]:
        return [
            Sketched(
                name,
                place,
                FLOAT64_BITS if values is None else stored_bits(values),
                factor * sketch(values, place, self._size),
            )
            for name, values, place, factor in tensors
        ]

    def sketched_where_possible(self, tensors: Iterable[Located]) -> list[Sketched]:
        """Leave out what cannot be read, such as frozen weights that are quantized or offloaded."""
        found = []
        for tensor in tensors:
            with contextlib.suppress(Exception):
                found += self.sketched([tensor])
        return found

    def fact(self, fact: Mapping[str, Any]) -> None:
        if self._facts is None:
            self._begin()
            paths = (self._folder / f"facts-{self.rank:06}-{attempt}.jsonl" for attempt in itertools.count(1))
            self._facts = next(path for path in paths if not path.exists())
            _append(self._facts, {**self._header(), "resumed_at": self._request.resumed_at})
        _append(self._facts, fact)

    def step(
        self, sections: Mapping[str, list[Sketched]], outputs: Sequence[torch.Tensor], line: dict[str, Any]
    ) -> None:
        """Write a recorded step. Its line comes last, so that all it points to is there."""
        self._begin()
        known, written = len(self._tables), {}
        with self._index.with_suffix(".f32").open("ab") as file:

            def stored(numbers: Sequence[torch.Tensor]) -> dict[str, int]:
                content, offset = as_bytes(torch.cat(list(numbers)).to("cpu", torch.float32)), file.tell()
                file.write(content)
                return {"offset": offset, "crc32": zlib.crc32(content)}

            for kind, tensors in sections.items():
                if tensors:
                    written[kind] = {
                        "table": self._table(tensors),
                        **stored([tensor.numbers for tensor in tensors]),
                    }
            if outputs:
                line = {**line, "output_sketches": stored(outputs)}
        _append(self._index, {**line, "tables": self._tables[known:], "sections": written})

    def failure(self, reason: str, *, spoils_sketches: bool) -> None:
        self.fact({"failure": reason})
        if spoils_sketches and not self.is_restarted:
            _append(self._index, {"failure": reason})

    def _header(self) -> dict[str, int]:
        return {"format_version": FORMAT_VERSION, "rank": self.rank, "ranks": self.ranks}

    def _begin(self) -> None:
        if self._has_header or self.is_restarted:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        self._index.touch(exist_ok=False)
        request, self._has_header = self._request, True
        asked = {"steps": request.steps, "start": request.start, "nudge": request.nudge}
        _append(self._index, {**self._header(), "size": self._size, **asked, "packages": _packages()})

    def _table(self, tensors: list[Sketched]) -> int:
        places: dict[tuple[Shard, int], int] = {}
        indices = [places.setdefault((tensor.place, tensor.bits), len(places)) for tensor in tensors]
        table = {
            "names": [tensor.name for tensor in tensors],
            "place_of": indices,
            "places": [
                {**place.to_json(), "bits": bits, "summary_rows": summary_rows(place)}
                for place, bits in places
            ],
        }
        if table not in self._tables:
            self._tables.append(table)
        return self._tables.index(table)


def _packages() -> dict[str, str]:
    """Return the versions that the imported packages state. `vars` wakes no module that loads lazily."""
    found: dict[str, str] = {}
    for name, module in sorted(sys.modules.copy().items()):
        is_package = name == "megatron.core" or not (
            "." in name or name in getattr(sys, "stdlib_module_names", ())
        )
        if is_package and issubclass(type(module), type(sys)):
            version = object.__getattribute__(module, "__dict__").get("__version__")
            # transformers replaces its module with a lazy one, which keeps the version elsewhere.
            if version is None and type(module) is not type(sys):
                with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                    version = importlib.metadata.version(name)
            found |= {name: str(version)} if isinstance(version, str) else {}
    return found


def _append(path: Path, content: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(content, separators=(",", ":")) + "\n")
