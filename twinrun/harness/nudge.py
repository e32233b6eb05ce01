"""Copy a saved init with its weights moved as rounding would move them."""

import io
import shutil
import zipfile
from pathlib import Path

import numpy as np
import torch

from twinrun.harness.saved_tensors import SavedTensors

# With this share moved by a whole last bit, the root mean square is about that of rounding them all.
_MOVED_SHARE = 1 / 16
_BITS: dict[torch.dtype, tuple[type[np.unsignedinteger], int]] = {
    torch.float32: (np.uint32, 23),
    torch.float16: (np.uint16, 10),
    torch.bfloat16: (np.uint16, 7),
}
"""For each type, the integer of its size and the length of its mantissa."""


def nudged_copy(init: str, copy: str, seed: int) -> None:
    """Both are folders that hold `iter_*`. The copy appears whole or not at all."""
    partial = Path(f"{copy}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(init, partial)
    random = np.random.default_rng(seed)
    for folder in partial.glob("iter_*"):
        saved = SavedTensors(folder)
        weights = set(saved.weight_keys())
        for index, place in saved.storage_data.items():
            if index.fqn in weights and (bits := _BITS.get(saved.described[index.fqn].properties.dtype)):
                with (folder / place.relative_path).open("r+b") as file:
                    file.seek(place.offset)
                    chunk = _nudged(file.read(place.length), *bits, random)
                    file.seek(place.offset)
                    file.write(chunk)
    partial.rename(copy)


def _nudged(
    chunk: bytes, integer: type[np.unsignedinteger], mantissa_bits: int, random: np.random.Generator
) -> bytes:
    """A chunk is a tensor as `torch.save` stores it: an uncompressed zip, so its length stays the same."""
    changed = io.BytesIO(chunk)
    with zipfile.ZipFile(io.BytesIO(chunk)) as archive:
        (entry,) = (each for each in archive.infolist() if each.filename.endswith("/data/0"))
        old = archive.read(entry)
    values = np.frombuffer(old, integer).copy()
    # Zeros and ones, such as padding and the gains of norms, are exact in any precision.
    is_inexact = values & ((1 << mantissa_bits) - 1) != 0
    values ^= (is_inexact & (random.random(values.size, np.float32) < _MOVED_SHARE)).astype(integer)
    start = chunk.index(old, entry.header_offset)
    changed.getbuffer()[start : start + len(old)] = values.tobytes()
    return changed.getvalue()
