"""Read whole tensors from a Megatron `torch_dist` checkpoint, with no Megatron and no ranks.

`python -m twinrun.harness.saved_tensors DIR` prints the fingerprint of the model's weights.
"""

import hashlib
import pickle
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from twinrun.errors import InputError
from twinrun.spec import digest_of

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
_NOT_WEIGHTS = ("optimizer.", "chained_", "rng_state", "rerun_state")


class _Ignored:
    """Stands for any other class that an index names, such as the save plans that Megatron appends."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _IndexUnpickler(pickle.Unpickler):
    """The index is a pickle, which could otherwise call any function."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if name in _DESCRIPTIONS.get(module, ()) else _Ignored


class SavedTensors(dcp.FileSystemReader):
    """One `iter_*` folder. Layers are stacked on a tensor's first axis, and GTP's padding rows are saved."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            with (folder / ".metadata").open("rb") as file:
                self._index: Metadata = _IndexUnpickler(file).load()
            self.described = {
                key: entry
                for key, entry in sorted(self._index.state_dict_metadata.items())
                if isinstance(entry, TensorStorageMetadata)
            }
        except Exception as error:
            raise InputError(f"{folder} is not a readable torch_dist checkpoint: {error}") from None

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._index

    def weight_keys(self) -> list[str]:
        return [
            key for key in self.described if not key.startswith(_NOT_WEIGHTS) and "_extra_state" not in key
        ]

    def tensor(self, key: str) -> torch.Tensor:
        entry = self.described[key]
        loaded = {key: torch.zeros(entry.size, dtype=entry.properties.dtype)}
        with warnings.catch_warnings(action="ignore"):
            dcp.load(loaded, storage_reader=self, no_dist=True)
        return loaded[key]


def fingerprint(folder: Path) -> str:
    """A hash of the model's whole weights that does not depend on the layout that saved them."""
    saved = SavedTensors(folder)
    digests = {}
    for key in saved.weight_keys():
        numbers = _without_padding(saved.tensor(key).float()).contiguous().numpy()
        digests[key] = hashlib.sha256(numbers.tobytes()).hexdigest()
    if not digests:
        raise InputError(f"{folder} holds no weights.")
    return digest_of(digests)


def _without_padding(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() < 2:
        return tensor
    used = tensor.movedim(-2, 0).flatten(1).any(1).nonzero()
    return tensor[..., : int(used.max()) + 1 if used.numel() else 0, :]


if __name__ == "__main__":
    print(fingerprint(Path(sys.argv[1])))
