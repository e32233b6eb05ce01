"""`python preflight.py NEEDS SCRIPT FLAGS...`: find out on one GPU whether a script can start there.

The script runs until it would meet its other ranks, so Megatron judges the flags by this GPU and these
packages. NEEDS is JSON, with the `world_size`, the `paths` that must be there, and `reads_datasets`.
This stands alone, since it runs in the environment of the script itself.
"""

import contextlib
import importlib
import io
import json
import os
import runpy
import shutil
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, NoReturn


class UnfitError(Exception):
    """Why the run cannot start here."""


class _WouldMeetRanks(BaseException):
    """The script's own handlers must not catch this."""


def main(needs: dict[str, Any], command: list[str]) -> None:
    for path in needs["paths"]:
        if not Path(path).exists():
            raise UnfitError(
                f"the ranks cannot see {path}. It must be at that path on the nodes, and a link in it must "
                "lead to a folder that is mounted (cluster.container.mounts)"
            )
    import torch

    if not torch.cuda.is_available():
        raise UnfitError(f"torch {torch.__version__} sees no GPU there")
    os.environ["WORLD_SIZE"] = str(needs["world_size"])
    arguments = start(command)
    if arguments:
        check_packages(arguments)
    if needs["reads_datasets"]:
        check_index_builder()


def start(command: list[str]) -> Namespace | None:
    """Run the script up to its rendezvous and return its arguments, unless it has read none by then."""
    import torch
    from megatron.training import global_vars, initialize

    def stop(*_: Any, **__: Any) -> NoReturn:
        raise _WouldMeetRanks

    vars(torch.distributed).update(init_process_group=stop, TCPStore=stop)
    # It would start processes that outlive this one.
    vars(initialize)["init_persistent_async_worker"] = lambda *_, **__: None
    sys.argv, printed = command, io.StringIO()
    try:
        with contextlib.redirect_stderr(printed):
            runpy.run_path(command[0], run_name="__main__")
    except _WouldMeetRanks:
        return vars(global_vars).get("_GLOBAL_ARGS")
    except SystemExit:
        if "error: " in printed.getvalue():
            raise UnfitError(f"Megatron: {printed.getvalue().rpartition('error: ')[2].strip()}") from None
    finally:
        print(printed.getvalue(), file=sys.stderr)
    raise UnfitError(f"{command[0]} ended before it began to train")


def check_packages(arguments: Namespace) -> None:
    """Check that the packages which these arguments need are installed.

    Megatron would miss these only once all its ranks have started.
    """
    given = vars(arguments)
    if max(given.get("gtp_weight_remat_size") or 1, given.get("expert_gtp_weight_remat_size") or 1) > 1:
        engine = need("transformer_engine", "GTP")
        if not importlib.import_module("megatron.core.tensor_parallel.gtp_api").HAVE_GTP:
            raise UnfitError(f"GTP needs Transformer Engine 2.19 or later, and {engine.__version__} is there")
    if given.get("transformer_impl") == "transformer_engine":
        need("transformer_engine.pytorch", "--transformer-impl transformer_engine, Megatron's default,")
    if "muon" in given.get("optimizer", ""):
        need("emerging_optimizers", f"--optimizer {arguments.optimizer}")
        optimizers = sys.modules.get("megatron.core.optimizer.emerging_optimizers")
        if not getattr(optimizers, "HAVE_EMERGING_OPTIMIZERS", True):
            raise UnfitError("this Megatron cannot use the emerging-optimizers that is there")
    if given.get("async_save") and given.get("async_strategy") == "nvrx":
        need("nvidia_resiliency_ext.checkpointing.async_ckpt.core", "--async-save")


def check_index_builder() -> None:
    from megatron.core import datasets

    if not Path(datasets.__file__).with_name("Makefile").exists():
        need("megatron.core.datasets.helpers_cpp", "A release that was installed for another Python")
    elif shutil.which("make") is None:
        raise UnfitError("Megatron runs `make` at its start, and there is none")


def need(module: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    # Transformer Engine raises the other two where a library that it loads is missing.
    except (ImportError, OSError, RuntimeError) as error:
        raise UnfitError(f"{user} needs {module}, which cannot be imported there ({error})") from None


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])
    # Tearing torch down takes seconds.
    os._exit(0)
