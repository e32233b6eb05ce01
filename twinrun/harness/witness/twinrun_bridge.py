"""Let Megatron start beside the packages that PyPI offers for it, and save when it is preempted.

Each mend acts only where Megatron would otherwise fail, or the witness would miss a write. This runs in
users' images, so it needs only the standard library.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

_SOAP = "emerging_optimizers.legacy_soap"
_SAVES_ON_SIGTERM = "TWINRUN_SAVES_ON_SIGTERM"


def install() -> None:
    if not any(type(finder).__name__ == _Mender.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, _Mender())
        # Last, so that it is asked only for what is missing.
        sys.meta_path.append(_SoapAlias())


def shield_the_saver() -> None:
    """Keep the process that saves a checkpoint alive through SIGTERM.

    SLURM's notice of preemption reaches every process of a step. It would end the one that saves in the
    background, and the rank would wait for that through all its grace time. Call before any thread starts.
    """
    if "--exit-signal-handler" in sys.argv:
        os.environ[_SAVES_ON_SIGTERM] = "1"
    elif "--multiprocessing-fork" in sys.argv and _SAVES_ON_SIGTERM in os.environ:
        signal.signal(signal.SIGUSR2, lambda *_: sys.exit(128 + signal.SIGTERM))
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_end_when_the_rank_says, args=[threading.get_ident()], daemon=True).start()


def _end_when_the_rank_says(main_thread: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    signal.pthread_kill(main_thread, signal.SIGUSR2)


class _SoapAlias:
    """Without it, 0.21.0 takes emerging-optimizers 0.3.0, which calls that module `soap`, for absent."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        return importlib.machinery.ModuleSpec(name, self) if name == _SOAP else None  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[_SOAP] = importlib.import_module("emerging_optimizers.soap")


def _skip_make(utils: ModuleType) -> None:
    """Keep Megatron from running `make` where there is no Makefile.

    A release holds the dataset index builder compiled, and no Makefile.
    """
    if not Path(str(utils.__file__)).with_name("Makefile").exists():
        vars(utils)["compile_helpers"] = lambda: None


def _allow_jit_script(jit: ModuleType) -> None:
    """Supply a `torch.jit.script` that does nothing, if there is none.

    Releases before 0.21 decorate functions with this, and torch 2.16 no longer has it.
    """
    vars(jit).setdefault("script", lambda function: function)


def _count_scheduled_steps(container: ModuleType) -> None:
    """Give `update_train_iters` the batch-size calculator that it needs.

    0.21.0 turns `train-samples` into steps with a batch-size calculator that it has not made yet.
    """
    if (count := vars(container).get("update_train_iters")) is None:
        return

    def count_with_a_calculator(train: Any) -> None:
        calculator = importlib.import_module("megatron.core.num_microbatches_calculator")
        if train.step_batch_size_schedule is None or calculator._GLOBAL_NUM_MICROBATCHES_CALCULATOR:
            return count(train)
        calculator.init_num_microbatches_calculator(
            rank=1,
            rampup_batch_size=None,
            global_batch_size=None,
            micro_batch_size=1,
            data_parallel_size=1,
            step_batch_size_schedule=train.step_batch_size_schedule,
            seq_length=importlib.import_module("megatron.training.global_vars").get_args().seq_length,
        )
        try:
            return count(train)
        finally:
            calculator.unset_num_microbatches_calculator()

    vars(container)["update_train_iters"] = count_with_a_calculator


def _announce_writes(module: ModuleType, function: str, position: int, keyword: str) -> None:
    """Raise Python's audit event before compiled code writes a file, as `open` would."""
    if (write := vars(module).get(function)) is None:
        return

    @functools.wraps(write)
    def announced(*arguments: Any, **options: Any) -> Any:
        file = arguments[position] if len(arguments) > position else options.get(keyword)
        if isinstance(file, (str, os.PathLike)):
            sys.audit("open", os.fspath(file), "w", os.O_WRONLY | os.O_TRUNC)
        return write(*arguments, **options)

    vars(module)[function] = announced


_MENDS: dict[str, Callable[[ModuleType], None]] = {
    "megatron.core.datasets.utils": _skip_make,
    "megatron.training.config.container": _count_scheduled_steps,
    "torch.jit": _allow_jit_script,
    "torch.serialization": lambda module: _announce_writes(
        module, "_open_zipfile_writer", 0, "name_or_buffer"
    ),
    "safetensors.torch": lambda module: _announce_writes(module, "save_file", 1, "filename"),
}


class _Mender:
    """Applies a mend as soon as its module has been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _MENDS else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_mend(module: ModuleType) -> None:
                execute(module)
                _MENDS[name](module)

            vars(spec.loader)["exec_module"] = execute_and_mend
        return spec
