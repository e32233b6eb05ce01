"""Find out, before any run starts, whether Megatron and the trainer accept an arm."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from twinrun.errors import InputError
from twinrun.harness.data import BYTE_VALUES
from twinrun.harness.megatron import arguments, emulation, script
from twinrun.spec import RunSpec

# The built-in trainer has its own data and a constant batch, so it would ignore these.
_NOT_BUILT_IN = (
    "data-path",
    "train-data-path",
    "data-args-path",
    "per-split-data-args-path",
    "mock-data",
    "rampup-batch-size",
    "step-batch-size-schedule",
    "overlap-param-gather",
    "async-save",
)


def resolve(spec: dict[str, Any]) -> dict[str, str]:
    """Return the arm's resolved settings, or raise the reason why it cannot run."""
    run = RunSpec.from_json(spec)
    if run.script:
        return arguments.settings(
            script.parse(run.script.path if run.check_script else None, run.flags, run.world_size)
        )
    if not arguments.has_typed_models():
        raise InputError(
            f"The built-in trainer needs megatron-core 0.19.2 or later, and {run.code.name} is older. "
            "Add shrink=true or trainer=megatron, which train through a script."
        )
    resolved = arguments.parse(run.flags, run.world_size)
    settings = arguments.settings(resolved)
    arguments.configure(resolved)
    _check_built_in(run, resolved)
    if run.ranks == "emulated":
        emulation.check(resolved)
    return settings


def _check_built_in(run: RunSpec, resolved: Namespace) -> None:
    for flag in _NOT_BUILT_IN:
        if flag in run.flags:
            raise InputError(
                f"The built-in trainer cannot honour --{flag}. Remove it, or use trainer=megatron."
            )
    if (resolved.vocab_size or 0) < BYTE_VALUES:
        raise InputError(f"The built-in trainer reads bytes, so vocab-size must be at least {BYTE_VALUES}.")
    assert run.data
    if (size := Path(run.data.path).stat().st_size) <= resolved.seq_length:
        raise InputError(
            f"{run.data.path} has {size} bytes, and one sequence needs {resolved.seq_length + 1}. "
            "Use a longer text."
        )
