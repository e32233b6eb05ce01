"""A checkpoint's tensors one layer and one expert at a time, under the names that a model gives them."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinrun.errors import InputError
from twinrun.formats.trace import MASTER, PART
from twinrun.harness.saved_tensors import SavedTensors

_STATE = re.compile(r"(?:chained_\d+\.)*optimizer\.state\.(\w+)\.(.+)")
_STACKED_LAYERS = re.compile(r"(?<=\blayers\.)(?!\d)")
_STACKED_EXPERTS = ".experts.experts."


@dataclass(frozen=True)
class _Entry:
    key: str
    layer: int | None
    expert: int | None
    shape: tuple[int, ...]


class SavedModel:
    def __init__(self, path: Path) -> None:
        """`path` is an `iter_*` folder, the folder that holds those, or a run's folder."""
        self._saved = SavedTensors(_iteration_folder(path))
        self.arguments = self._saved.arguments()
        self.unread: list[str] = []
        self._load = functools.lru_cache(maxsize=1)(self._saved.tensor)
        names = {key: key for key in self._saved.weight_keys()}
        if not names:
            raise InputError(f"{path} holds no weights.")
        for key in self._saved.described:
            if state := _STATE.fullmatch(key):
                names[key] = f"{state[2]}{PART}{MASTER if state[1] == 'fp32_param' else state[1]}"
        self._entries = {
            name: entry for key in names for name, entry in self._unstacked_entries(key, names[key])
        }
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}
        self.has_flat_optimizer_state = any("optimizer.distributed." in key for key in self._saved.described)

    def read(self, name: str) -> np.ndarray:
        entry = self._entries[name]
        tensor = self._load(entry.key, entry.layer)
        return (tensor if entry.expert is None else tensor[entry.expert]).float().numpy()

    def _unstacked_entries(self, key: str, name: str) -> Iterator[tuple[str, _Entry]]:
        shape = list(self._saved.described[key].size)
        layers = range(shape.pop(0)) if _STACKED_LAYERS.search(name) and len(shape) > 1 else [None]
        experts = range(shape.pop(0)) if _STACKED_EXPERTS in name and len(shape) > 1 else [None]
        for layer in layers:
            in_layer = name if layer is None else _STACKED_LAYERS.sub(f"{layer}.", name, count=1)
            for expert in experts:
                unstacked_name = (
                    in_layer
                    if expert is None
                    else in_layer.replace(_STACKED_EXPERTS, f".experts.local_experts.{expert}.")
                )
                yield unstacked_name, _Entry(key, layer, expert, tuple(shape))


def _iteration_folder(path: Path) -> Path:
    for folder in (path, path / "checkpoints"):
        if (folder / ".metadata").is_file():
            return folder
        if (tracker := folder / "latest_checkpointed_iteration.txt").is_file():
            latest = tracker.read_text(encoding="utf-8", errors="replace").strip()
            return folder / (f"iter_{latest:0>7}" if latest.isdecimal() else "release")
    raise InputError(
        f"{path} is not a checkpoint in Megatron's torch_dist format. Give an iter_* folder, which holds "
        "`.metadata`, the folder above it, a run's folder, or a .pt or safetensors file."
    )
