"""Import one Megatron, and no other. `load` must run before any other module here is imported."""

import importlib
import os
import sys
import types
from pathlib import Path

from twinrun.errors import InputError
from twinrun.formats.spec import Device
from twinrun.harness.witness import twinrun_bridge


def load(code: str, device: Device, *, stand_in: bool = False) -> None:
    """Import the Megatron in the folder `code`, adapted to the CPU where that is the device."""
    _choose(Path(code), has_gpu=device == "cuda")
    import torch

    if device == "cpu":
        from twinrun.harness.megatron import cpu

        # Megatron asserts this for tensor parallelism on GPUs before Blackwell; it changes no result.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        cpu.adapt(stand_in=stand_in)
    elif not torch.cuda.is_available():
        raise InputError("device=cuda, but torch sees no GPU here. Use device=cpu, or a machine with a GPU.")
    importlib.import_module("megatron.training.training")


def load_unadapted(code: str) -> None:
    """Import Megatron without the CPU adaptations, which may not fit it, to read flags and checkpoints."""
    _choose(Path(code), has_gpu=False)
    from twinrun.harness.cpu import packages

    packages.hide_gpu_packages()
    importlib.import_module("megatron.training.training")


def _choose(code: Path, *, has_gpu: bool) -> None:
    if not has_gpu:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1")
    _pin_namespace(code)
    twinrun_bridge.install()
    # A checkout is the user's: leave no bytecode in it. An installed release has its own.
    sys.dont_write_bytecode |= not any(code.glob("megatron_core-*.dist-info"))


def _pin_namespace(code: Path) -> None:
    # `megatron` is a namespace package: left to the import system, an installed copy would silently
    # supply whatever `code` lacks.
    package = types.ModuleType("megatron")
    package.__path__ = [str(code / "megatron")]
    if sys.modules.setdefault("megatron", package) is not package:
        raise RuntimeError("Megatron was imported before its source was chosen.")
