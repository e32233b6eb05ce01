"""Find out, before any run starts, whether Megatron and the trainer accept an arm."""

import dataclasses
from argparse import Namespace
from pathlib import Path
from typing import Any

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.harness.data import BYTE_VALUES
from twinrun.harness.megatron import arguments, elsewhere, script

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
    if "use-megatron-fsdp" in run.flags:
        raise InputError(
            "--use-megatron-fsdp saves only in the format fsdp_dtensor, in which twinrun cannot give two "
            "arms one init. Add +flags.use-megatron-fsdp=null to ask about the rest of the recipe."
        )
    if run.device == "cuda":
        elsewhere.assume_gpu_requirements_met()
    if run.script:
        deferred = run.flags.keys() & (elsewhere.flags_of_absent_packages() if run.device == "cuda" else ())
        judged = {name: value for name, value in run.flags.items() if name not in deferred}
        as_given = {name.replace("-", "_"): str(run.flags[name]) for name in deferred}
        return arguments.settings(_parse_as_its_script(dataclasses.replace(run, flags=judged))) | as_given
    if not arguments.has_typed_models():
        raise InputError(
            f"The built-in trainer needs megatron-core 0.19.2 or later, and {run.code.name} is older. "
            "Add shrink=true or trainer=megatron, which train through a script."
        )
    resolved = arguments.parse(run.flags, run.world_size)
    settings = arguments.settings(resolved)
    # Which kernels there are decides some of these checks.
    if run.device == "cpu":
        arguments.configure(resolved)
    _check_built_in(run, resolved)
    if run.ranks == "emulated":
        from twinrun.harness.megatron import emulation

        emulation.check(resolved)
    return settings


def _parse_as_its_script(run: RunSpec) -> Namespace:
    path = run.script.path if run.script and run.check_script else None
    try:
        return script.parse(path, run.flags, run.world_size)
    except script.NotImportableError:
        if run.device == "cpu":
            raise
    # The preflight runs it where its packages are, and judges the flags that it adds.
    return script.parse(None, run.flags, run.world_size, ignore_unknown=True)


def _check_built_in(run: RunSpec, resolved: Namespace) -> None:
    for flag in _NOT_BUILT_IN:
        if flag in run.flags:
            raise InputError(
                f"The built-in trainer cannot honour --{flag}. Remove it, or use trainer=megatron."
            )
    if (resolved.vocab_size or 0) < BYTE_VALUES:
        raise InputError(f"The built-in trainer reads bytes, so vocab-size must be at least {BYTE_VALUES}.")
    assert run.data
    if (
        size := (run.held_out and run.held_out.training_bytes) or Path(run.data.path).stat().st_size
    ) <= resolved.seq_length:
        raise InputError(
            f"{run.data.path} has {size} bytes, and one sequence needs {resolved.seq_length + 1}. "
            "Use a longer text."
        )
