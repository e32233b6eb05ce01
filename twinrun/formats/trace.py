"""The tensors that `diff` records. The harness writes them to a scratch folder for the analysis."""

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinrun.formats.diff import STAGES as STAGES
from twinrun.formats.diff import Stage as Stage

PART = "#"
"""Joins a parameter's name to that of a tensor which the optimizer keeps for it."""
LOSS, TOKEN_LOSSES, GRADIENT_NORM, MASTER = "reported loss", "token losses", "gradient norm", "master"
LOSS_MASK, CHOICES = "loss mask", "choices"
REPORTED = "reported "
"""Starts the name of each loss as Megatron's log has it."""


class Section(NamedTuple):
    """The tensors of one stage of one step. Step 0 is before training."""

    step: int
    stage: Stage
    resumed: bool = False
    """The step's state as it came back from a checkpoint."""
    backward: bool = False
    """The gradients of the forward stage's tensors. They are handed from run to run, and not compared."""


@dataclass(frozen=True, kw_only=True)
class Piece:
    """What one rank holds of a tensor. Pieces that cover the same positions are replicas."""

    shape: tuple[int, ...]
    """Of the whole tensor."""
    positions: np.ndarray
    """Where each value lies in the flattened whole."""
    values: np.ndarray
    dtype: str
    """As the rank held it. The values are widened."""
    shard: int = 0
    start: int | None = None
    """The first position, if the others are known to follow it without a gap."""

    @property
    def index(self) -> np.ndarray | slice:
        """Picks the same values as `positions`, and if it can without a copy."""
        return self.positions if self.start is None else slice(self.start, self.start + self.values.size)


def whole(pieces: list[Piece]) -> np.ndarray:
    """Return the flattened tensor, with zeros where no rank has a piece. The last replica wins."""
    tensor = np.zeros(math.prod(pieces[0].shape), pieces[0].values.dtype)
    for piece in pieces:
        tensor[piece.index] = piece.values
    return tensor


def qkv_rows(arguments: Mapping[str, Any]) -> dict[str, int]:
    """Return the rows of each block in one query group of a fused QKV weight, from Megatron's arguments."""
    heads, channels = arguments["num_attention_heads"], arguments["kv_channels"]
    query = (
        heads // (arguments["num_query_groups"] if arguments["group_query_attention"] else heads) * channels
    )
    gate = {"gate": query} if arguments.get("attention_output_gate") else {}
    return {"q": query, **gate, "k": channels, "v": channels}


@dataclass(frozen=True)
class Trace:
    """One run's sections, in three files for each rank."""

    folder: Path

    def write(self, section: Section, rank: int, pieces: list[tuple[str, Piece]]) -> None:
        """Store one rank's pieces of a section. A rank may add to a section that it has written."""
        folder = self._folder(section)
        folder.mkdir(parents=True, exist_ok=True)
        index, scattered = [], [np.zeros(0, np.int64)]
        for name, piece in pieces:
            # Most pieces are one run of positions, which its start describes.
            size, start = piece.values.size, int(piece.positions[:1].sum())
            is_run = np.array_equal(piece.positions, np.arange(start, start + size))
            index.append([name, piece.shape, piece.dtype, piece.shard, size, start if is_run else None])
            scattered += [] if is_run else [piece.positions]
        values = np.concatenate([np.zeros(0, np.float32), *(piece.values for _, piece in pieces)])
        file = folder / f"{rank:06}-{len(list(folder.glob(f'{rank:06}-*.json')))}"
        values.astype(np.float32, copy=False).tofile(file.with_suffix(".values"))
        np.concatenate(scattered).tofile(file.with_suffix(".positions"))
        file.with_suffix(".json").write_text(json.dumps(index), encoding="utf-8")

    def has(self, section: Section) -> bool:
        return self._folder(section).exists()

    def read(self, section: Section) -> Mapping[str, list[Piece]]:
        """Return each tensor's pieces, in the order in which the ranks recorded them."""
        pieces: dict[str, list[Piece]] = {}
        for index in sorted(self._folder(section).glob("*.json")):
            values = np.fromfile(index.with_suffix(".values"), np.float32)
            scattered = np.fromfile(index.with_suffix(".positions"), np.int64)
            for name, shape, dtype, shard, size, start in json.loads(index.read_bytes()):
                piece_values, values = values[:size], values[size:]
                if start is None:
                    positions, scattered = scattered[:size], scattered[size:]
                else:
                    positions = _shared_arange((start + size).bit_length())[start : start + size]
                piece = Piece(
                    shape=tuple(shape),
                    positions=positions,
                    values=piece_values,
                    dtype=dtype,
                    shard=shard,
                    start=start,
                )
                pieces.setdefault(name, []).append(piece)
        return pieces

    def _folder(self, section: Section) -> Path:
        kind = "-resumed" * section.resumed + "-backward" * section.backward
        return self.folder / f"{section.step}-{section.stage}{kind}"


@functools.cache
def _shared_arange(bits: int) -> np.ndarray:
    """Return the numbers below 2**bits.

    Pieces share these numbers, which would otherwise take twice the memory of their values.
    """
    return np.arange(1 << bits)
