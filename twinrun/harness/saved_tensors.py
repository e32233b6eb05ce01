"""Read tensors from a Megatron `torch_dist` checkpoint, with no Megatron and no ranks."""

import contextlib
import functools
import io
import pickle
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)

from twinrun.errors import InputError

_DESCRIPTIONS = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}
_LONGEST_REASON = 200
_NOT_WEIGHTS = ("optimizer.", "chained_", "rng_state", "rerun_state")


class _Ignored:
    """Stands for any other class that a pickle names, such as the save plans that Megatron appends."""

    state: Any = None

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setitem__(self, *_: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    """A checkpoint's index and arguments are pickles, which could otherwise call any function."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if name in _DESCRIPTIONS.get(module, ()) else _Ignored

    def persistent_load(self, _: Any) -> None: ...


class SavedTensors(dcp.FileSystemReader):
    """One `iter_*` folder. Layers are stacked on a tensor's first axis, and GTP's padding rows are saved."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.folder = folder
        self._extents = functools.cache(self._find_extents)
        with self._readable():
            with (folder / ".metadata").open("rb") as file:
                index: Metadata = _InertUnpickler(file).load()
            self.described = {
                key: entry
                for key, entry in sorted(index.state_dict_metadata.items())
                if isinstance(entry, TensorStorageMetadata)
            }
            self.set_up_storage_reader(index, is_coordinator=True)

    def weight_keys(self) -> list[str]:
        return [
            key for key in self.described if not key.startswith(_NOT_WEIGHTS) and "_extra_state" not in key
        ]

    def tensor(self, key: str, layer: int | None = None) -> torch.Tensor:
        """Return the whole tensor, or one entry of its first axis."""
        box = [range(size) for size in self.described[key].size]
        return (
            self.part(key, box) if layer is None else self.part(key, [range(layer, layer + 1), *box[1:]])[0]
        )

    def part(self, key: str, box: Sequence[range]) -> torch.Tensor:
        """Read one box of a tensor. torch's own reader would load each saved chunk whole."""
        entry = self.described[key]
        with self._readable():
            tensor = torch.zeros([len(span) for span in box], dtype=entry.properties.dtype)
            starts, ends = self._extents(key)
            corner = np.array([span.start for span in box], dtype=int)
            first, last = np.maximum(starts, corner), np.minimum(ends, [span.stop for span in box])
            for index in np.flatnonzero((first < last).all(axis=1)):
                wanted, saved = (
                    tuple(map(slice, first[index] - origin, last[index].astype(int) - origin))
                    for origin in (corner, starts[index])
                )
                tensor[wanted] = self._mapped(key, entry.chunks[index])[saved]
        return tensor

    def _find_extents(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        chunks = self.described[key].chunks
        starts = np.array([list(chunk.offsets) for chunk in chunks], dtype=int)
        return starts, starts + np.array([list(chunk.sizes) for chunk in chunks], dtype=int)

    def _mapped(self, key: str, chunk: ChunkStorageMetadata) -> torch.Tensor:
        """Map a saved chunk into memory. A chunk is a file of `torch.save` within a larger one."""
        place = self.storage_data[MetadataIndex(key, chunk.offsets)]
        with (self.folder / place.relative_path).open("rb") as file:
            layout = torch.load(self._slice_file(file, place), map_location="meta", weights_only=True)
            archive: Any = torch._C.PyTorchFileReader(self._slice_file(file, place))
            start = archive.get_record_offset("data/0")
            size = layout.untyped_storage().nbytes()
            numbers = np.memmap(file, mode="c", offset=place.offset + start, shape=size)
        flat = torch.from_numpy(numbers).view(layout.dtype)
        return flat.as_strided(layout.size(), layout.stride(), layout.storage_offset())

    def arguments(self) -> dict[str, Any]:
        """Return Megatron's arguments and `iteration`, as far as they were saved.

        Only plain values are whole.
        """
        try:
            with zipfile.ZipFile(io.BytesIO(self._common_state())) as archive:
                (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
                common = _InertUnpickler(archive.open(name)).load()
            common = common[0] if isinstance(common, list) else common
            return {**common["args"].state, "iteration": common.get("iteration")}
        except Exception:
            return {}

    def _common_state(self) -> bytes:
        for index, place in self.storage_data.items():
            if index.fqn.startswith("common_state/"):
                with (self.folder / place.relative_path).open("rb") as file:
                    file.seek(place.offset)
                    return file.read(place.length)
        return (self.folder / "common.pt").read_bytes()

    @contextlib.contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error).partition("\n")[0][:_LONGEST_REASON]
            raise InputError(f"{self.folder} is not a readable torch_dist checkpoint: {reason}") from None
