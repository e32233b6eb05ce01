"""The tensors of a `torch.save` file or of safetensors files. No code in them runs."""

import contextlib
import functools
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from twinrun.errors import InputError
from twinrun.formats.trace import PART

_WEIGHT_KEYS = ("model", "state_dict", "model_state_dict", "module")
_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)(_orig_mod|_checkpoint_wrapped_module)\.")
_LONGEST_REASON = 200


class _Inert:
    """Stands for every class and function that a pickle names beyond torch's own list."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def is_saved_as_files(path: Path) -> bool:
    return path.is_file() or any(path.glob("*.safetensors"))


class SavedFiles:
    """One file, or a folder of safetensors shards with the optimizer that Trainer or Accelerate saved."""

    has_flat_optimizer_state = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._loaders: dict[str, Callable[[], torch.Tensor]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.arguments: dict[str, Any] = {}
        self.unread: list[str] = []
        """The classes and functions that the file names, and that were left alone."""
        with self._readable():
            for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
                self._open_safetensors(file) if file.suffix == ".safetensors" else self._open_pickle(file)
            for file in (path / name for name in _OPTIMIZER_FILES if (path / name).is_file()):
                self._open_pickle(file, is_optimizer=True)
        if all(PART in name for name in self.shapes):
            raise InputError(
                f"{path} holds no weights that can be read safely. Save the model's state_dict()."
            )

    def read(self, name: str) -> np.ndarray:
        with self._readable():
            tensor = self._loaders[name]().detach()
            tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            is_narrow = tensor.is_floating_point() and tensor.element_size() <= 4
            return (tensor.float() if is_narrow else tensor.double()).numpy()

    def _add(self, name: str, shape: tuple[int, ...], load: Callable[[], torch.Tensor]) -> None:
        if (name := _WRAPPERS.sub("", name)) in self.shapes:
            raise ValueError(f"it has {name} twice")
        if all(shape):
            self.shapes[name], self._loaders[name] = shape, load

    def _open_safetensors(self, file: Path) -> None:
        from safetensors import safe_open

        opened = safe_open(file, framework="pt")
        for name in opened.keys():  # noqa: SIM118
            self._add(
                name, tuple(opened.get_slice(name).get_shape()), functools.partial(opened.get_tensor, name)
            )

    def _open_pickle(self, file: Path, *, is_optimizer: bool = False) -> None:
        if is_zip := zipfile.is_zipfile(file):
            self.unread = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
        with torch.serialization.safe_globals([(_Inert, name) for name in self.unread]):
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=is_zip)
        content = content if isinstance(content, Mapping) else {"tensor": content}
        content = {"model": {}, "optimizer": content} if is_optimizer else content
        key = next((key for key in _WEIGHT_KEYS if isinstance(content.get(key), Mapping)), None)
        found = dict(_tensors(content[key] if key else content))
        # Beside the weights, integers are counters and random number states.
        others = _tensors({name: item for name, item in content.items() if key not in (None, name)})
        for name, tensor in others:
            found |= {PART.join(name.partition(".")[::2]): tensor} if tensor.is_floating_point() else {}
        for name, tensor in found.items():
            self._add(name, tuple(tensor.shape), tensor.to_dense)

    @contextlib.contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # torch's own message advises loading the file with its code.
            is_refused = "weights_only" in str(error)
            reason = (
                "it holds more than tensors and plain values" if is_refused else str(error).partition("\n")[0]
            )
            raise InputError(
                f"{self._path} cannot be read safely as a checkpoint: {reason[:_LONGEST_REASON]}. Give a "
                "state_dict() that torch.save or safetensors wrote."
            ) from None


def _tensors(content: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, torch.Tensor):
        yield name, content
    elif isinstance(content, Mapping | list | tuple):
        for key, item in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _tensors(item, f"{name}.{key}" if name else str(key))
