"""Read whole tensors from a Megatron `torch_dist` checkpoint, with no Megatron and no ranks."""

import contextlib
import hashlib
import io
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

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


class _Filler(dcp.DefaultLoadPlanner):
    """Has torch's reader copy the saved chunks into one tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        self._tensor = tensor

    def lookup_tensor(self, index: Any) -> torch.Tensor:
        return self._tensor


class SavedTensors(dcp.FileSystemReader):
    """One `iter_*` folder. Layers are stacked on a tensor's first axis, and GTP's padding rows are saved."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.folder = folder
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
        """The whole tensor, or one entry of its first axis."""
        entry = self.described[key]
        with self._readable():
            offsets, sizes = [0] * len(entry.size), list(entry.size)
            if layer is not None:
                offsets[0], sizes[0] = layer, 1
            wanted = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            tensor = torch.zeros(sizes, dtype=entry.properties.dtype)
            plan = dcp.LoadPlan(create_read_items_for_chunk_list(key, entry, [wanted]))
            self.read_data(plan, _Filler(tensor)).wait()
        return tensor if layer is None else tensor[0]

    def arguments(self) -> dict[str, Any]:
        """Megatron's arguments and `iteration`, as far as they were saved. Only plain values are whole."""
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


def fingerprint(folder: str) -> str:
    """A hash of the model's whole weights that does not depend on the layout that saved them."""
    saved = SavedTensors(Path(folder))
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
