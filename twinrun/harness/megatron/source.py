"""Import one Megatron, and no other. `load` must run before any other module here is imported."""

import importlib
import importlib.util
import os
import sys
import types
from pathlib import Path

from twinrun.errors import InputError
from twinrun.harness.megatron import old_muon
from twinrun.spec import Device


def load(code: str, device: Device, *, stand_in: bool = False) -> None:
    """Import the Megatron in the folder `code`, adapted to the CPU where that is the device."""
    if device == "cpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1")
        # Megatron asserts this for tensor parallelism on GPUs before Blackwell; it changes no result.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    _pin_namespace(Path(code))
    _bridge_dependencies()
    # A checkout is the user's: leave no bytecode in it. An installed release has its own.
    sys.dont_write_bytecode |= not any(Path(code).glob("megatron_core-*.dist-info"))
    if device == "cpu":
        from twinrun.harness.megatron import cpu

        cpu.adapt(stand_in=stand_in)
    elif not importlib.import_module("torch").cuda.is_available():
        raise InputError("device=cuda, but torch sees no GPU here. Use device=cpu, or a machine with a GPU.")
    importlib.import_module("megatron.training.training")
    old_muon.bridge()


def _pin_namespace(code: Path) -> None:
    # `megatron` is a namespace package: left to the import system, an installed copy would silently
    # supply whatever `code` lacks.
    package = types.ModuleType("megatron")
    package.__path__ = [str(code / "megatron")]
    if sys.modules.setdefault("megatron", package) is not package:
        raise RuntimeError("Megatron was imported before its source was chosen.")


def _bridge_dependencies() -> None:
    """Supply names that a supported release imports and that newer or older dependencies lack."""
    import torch

    # Releases before 0.21 decorate functions with this, and torch 2.16 no longer has it.
    vars(torch.jit).setdefault("script", lambda function: function)
    # Without this alias, 0.21.0 reports that emerging-optimizers 0.3.0 is not installed.
    if importlib.util.find_spec("emerging_optimizers.legacy_soap") is None:
        sys.modules["emerging_optimizers.legacy_soap"] = importlib.import_module("emerging_optimizers.soap")
