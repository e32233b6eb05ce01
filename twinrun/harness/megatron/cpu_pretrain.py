"""What `megatron.training.pretrain()` needs on a CPU, beyond what the model and optimizer do."""

import functools
import importlib.machinery
import importlib.util
import os
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pybind11
import torch
from filelock import FileLock
from megatron.core import datasets
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace

from twinrun.errors import InputError
from twinrun.formats.spec import file_digest
from twinrun.harness.patching import replace, returning, wrap

_HELPERS = "megatron.core.datasets.helpers_cpp"
_COMPILE_SECONDS = 600


@functools.cache
def adapt() -> None:
    wrap(
        "megatron.training.training",
        "initialize_megatron",
        lambda initialize: functools.partial(initialize, allow_no_cuda=True),
    )
    # Megatron's own runs make in the user's tree, and before 0.18 it asks for nvcc.
    replace("megatron.training.initialize", "_compile_dependencies", returning())
    stand_in_for_the_device()


def stand_in_for_the_device() -> None:
    # It compiles fused kernels, by running them on random tensors.
    replace("megatron.training.training", "set_jit_fusion_options", returning())
    wrap("megatron.core.dist_checkpointing.validation", "_validate_common_state_dict", _comparing_lists)


def supply_dataset_helpers(cache: Path) -> None:
    """Compile and import Megatron's index builder, if it is missing.

    A release holds the index builder compiled. A checkout holds only its source.
    """
    if importlib.util.find_spec(_HELPERS) is None:
        _import_helpers(_compiled_helpers(cache))


def _comparing_lists(validate: Callable[[Any], None]) -> Callable[[Any], None]:
    # It compares each rank's state with rank 0's, and `==` on two tensors is no truth value.
    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, torch.Tensor) else value

    return lambda state: validate(dict_list_map_outplace(plain, state))


def _compiled_helpers(cache: Path) -> Path:
    source = Path(datasets.__file__).with_name("helpers.cpp")
    library = cache / f"helpers-{file_digest(source)}{importlib.machinery.EXTENSION_SUFFIXES[0]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "helpers.lock"):
        if not library.exists():
            partial = library.with_name("helpers.partial")
            includes = [f"-I{folder}" for folder in (pybind11.get_include(), sysconfig.get_path("include"))]
            compiler = os.environ.get("CXX", "c++")
            command = [compiler, "-O1", "-shared", "-std=c++17", "-fPIC", *includes, source, "-o", partial]
            try:
                subprocess.run(list(map(str, command)), check=True, timeout=_COMPILE_SECONDS)
            except (OSError, subprocess.SubprocessError) as error:
                raise InputError(f"Compiling {source} needs a C++ compiler, named by CXX: {error}") from None
            partial.replace(library)
    return library


def _import_helpers(library: Path) -> None:
    loader = importlib.machinery.ExtensionFileLoader(_HELPERS, str(library))
    sys.modules[_HELPERS] = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(_HELPERS, loader, origin=str(library))
    )
    loader.exec_module(sys.modules[_HELPERS])
