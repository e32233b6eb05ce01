"""How far one tensor lies from the baseline's, as a whole and block by block."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from twinrun.formats.trace import Piece

EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_QKV = re.compile(r"\.linear_qkv\.(weight|bias)")


@dataclass(frozen=True)
class Pair:
    """The candidate's values from all its ranks, replicas included, beside the baseline's."""

    baseline: np.ndarray
    candidate: np.ndarray
    positions: np.ndarray
    shards: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def of(cls, whole: np.ndarray, pieces: list[Piece]) -> "Pair":
        """Pair the pieces with the whole, less the rows that only the candidate's vocabulary has."""
        positions = np.concatenate([piece.positions for piece in pieces])
        values = np.concatenate([piece.values for piece in pieces], dtype=np.float64)
        shards = np.repeat([piece.shard for piece in pieces], [piece.values.size for piece in pieces])
        if math.prod(pieces[0].shape) > whole.size:
            known = positions < whole.size
            positions, values, shards = positions[known], values[known], shards[known]
        return cls(whole[positions].astype(np.float64), values, positions, shards, pieces[0].shape)

    @classmethod
    def of_wholes(cls, baseline: np.ndarray, candidate: np.ndarray, shape: tuple[int, ...]) -> "Pair":
        old, new = (np.asarray(values, np.float64).ravel() for values in (baseline, candidate))
        return cls(old, new, np.arange(old.size), np.zeros(old.size, np.int8), shape)

    @property
    def is_bitwise_equal(self) -> bool:
        return np.array_equal(self.baseline, self.candidate)

    def distance(self, among: np.ndarray | slice = slice(None)) -> float:
        return relative_difference(self.baseline[among], self.candidate[among])

    def by_block(self, name: str, qkv_rows: Mapping[str, int]) -> dict[str, float]:
        """Return the distance in each block of a fused QKV tensor. Empty for another tensor."""
        if not _QKV.search(name):
            return {}
        blocks = block_of_rows(name, self.positions // math.prod(self.shape[1:]), qkv_rows)
        return {block: self.distance(among) for block, among in blocks.items()}

    def by_shard(self) -> dict[str, float]:
        """Return the distance in each shard."""
        return {f"shard {shard}": self.distance(self.shards == shard) for shard in np.unique(self.shards)}


def block_of_rows(name: str, rows: np.ndarray, qkv_rows: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Mask `rows` for each block of a fused QKV tensor, which has q, k and v for each group in turn."""
    if not (qkv_rows and _QKV.search(name)):
        return {}
    blocks = np.repeat(np.arange(len(qkv_rows)), list(qkv_rows.values()))
    block_of = blocks[rows % blocks.size]
    return {block: block_of == index for index, block in enumerate(qkv_rows)}


def relative_difference(baseline: np.ndarray, candidate: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return ratio_of_norms(norm(candidate - baseline), norm(baseline))


def ratio_of_norms(difference: float, baseline: float) -> float:
    """Divide two norms. The result is infinite against a baseline of zeros, or with a NaN."""
    if difference == 0:
        return 0.0
    return float(difference / baseline) if baseline > 0 and math.isfinite(difference) else math.inf


def norm(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).sum())


def are_equal(whole: np.ndarray, pieces: list[Piece]) -> bool:
    """Tell, without a copy, whether the pieces equal the whole. Most do."""
    is_as_large = math.prod(pieces[0].shape) <= whole.size
    return is_as_large and all(np.array_equal(whole[piece.index], piece.values) for piece in pieces)


def replica_spread(pieces: list[Piece], whole: np.ndarray) -> float:
    """Return how far the ranks' copies of the same values lie apart. `whole` is made of these pieces."""
    return Pair.of(whole, pieces).distance()
