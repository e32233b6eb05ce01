"""Batches of bytes from a text file, as a function of the seed and the step alone."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from twinrun.errors import InputError
from twinrun.formats.spec import Source, file_digest

BYTE_VALUES = 256
_HASH_BYTES = 4


@dataclass(frozen=True)
class Text:
    content: np.ndarray

    @classmethod
    def open(cls, source: Source) -> "Text":
        if file_digest(Path(source.path)) != source.digest:
            raise InputError(f"{source.path} has changed since the launch. Launch again.")
        return cls(np.memmap(source.path, dtype=np.uint8, mode="r"))

    def batch(self, *, seed: int, step: int, sequences: int, length: int, order: int) -> torch.Tensor:
        """Return one global batch, of shape (sequences, length + 1): the labels are the tokens moved by one.

        `order` shuffles the rows and nothing else. That changes the order of the gradient's sum, and so its
        rounding, as a rerun on a cluster does.
        """
        starts = np.random.default_rng([seed, step]).integers(self.content.size - length, size=sequences)
        return self._rows(np.random.default_rng([order, step]).permutation(starts), length)

    def batch_in_turn(self, *, seed: int, step: int, sequences: int, length: int, order: int) -> torch.Tensor:
        """Return the next sequences of the seed's one stream, which runs of any batch size read alike."""
        stream = np.random.PCG64(seed).advance((step - 1) * sequences)
        starts = (np.random.Generator(stream).random(sequences) * (self.content.size - length)).astype(int)
        return self._rows(np.random.default_rng([order, step]).permutation(starts), length)

    def spread(self, *, sequences: int, length: int) -> torch.Tensor:
        """Return sequences at even distances from the start of the text to its end."""
        return self._rows(np.linspace(0, self.content.size - length - 1, sequences).astype(int), length)

    def _rows(self, starts: np.ndarray, length: int) -> torch.Tensor:
        return torch.from_numpy(
            np.asarray(self.content[starts[:, None] + np.arange(length + 1)], dtype=np.int64)
        )


def rows_hash(rows: torch.Tensor) -> int:
    """Return a hash of some sequences that ignores their order, and adds up across ranks."""
    digests = (hashlib.blake2b(row.tobytes(), digest_size=_HASH_BYTES).digest() for row in rows.numpy())
    return sum(map(int.from_bytes, digests))
