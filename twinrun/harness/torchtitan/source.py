"""Import one torchtitan. `load` must run before any other module here that imports it."""

import gc
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

from twinrun.errors import InputError
from twinrun.formats.spec import Device


def load(code: str | None, device: Device) -> None:
    """Import torchtitan. `code` is the folder that holds `torchtitan/`. None leaves that to Python's path."""
    if device == "cpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1")
    # `datasets` would otherwise call a server to count each load, even of a local folder.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    # The imports make objects that nearly all stay, and collecting among them only costs time.
    gc.disable()
    if code:
        _pin(code)
    import torch

    if device == "cpu":
        from twinrun.harness.torchtitan import cpu

        cpu.adapt()
    elif not torch.cuda.is_available():
        raise InputError("device=cuda, but torch sees no GPU here. Use device=cpu, or a machine with a GPU.")
    importlib.import_module("torchtitan.train")
    importlib.import_module("torchtitan.hf_datasets.text_datasets")
    gc.freeze()
    gc.enable()
    # As under `python -m torchtitan.train`, `--module` may name a module of the working folder.
    sys.path.append(str(Path.cwd()))


def _pin(code: str) -> None:
    """Import torchtitan from this folder, and nothing else.

    Putting the folder on the path would also let its other packages replace an image's.
    """
    for name in ("torchtitan", "torchtitan_recipes"):
        if (spec := importlib.machinery.PathFinder.find_spec(name, [code])) and spec.loader:
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
    if "torchtitan" not in sys.modules:
        raise InputError(f"{code} holds no torchtitan.")
