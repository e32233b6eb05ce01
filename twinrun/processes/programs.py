"""What a process is to execute: a function of the harness, or a command."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from twinrun.formats.spec import RunSpec

PACKAGES = Path(__file__).parents[2]
"""The folder that holds this twinrun."""

_Arguments = ParamSpec("_Arguments")


class _DottedName(str):
    def __getattr__(self, name: str) -> "_DottedName":
        return _DottedName(f"{self}.{name}")


# The launcher must not import torch. So `harness.megatron.train.train` is the function itself to a type
# checker, which then checks each call's arguments, and only its name when the launcher runs.
if TYPE_CHECKING:
    import twinrun.harness.megatron.bridge.rank
    import twinrun.harness.megatron.bridge.recipe
    import twinrun.harness.megatron.dump
    import twinrun.harness.megatron.effective_flags
    import twinrun.harness.megatron.model_size
    import twinrun.harness.megatron.newton_schulz
    import twinrun.harness.megatron.preflight
    import twinrun.harness.megatron.probe
    import twinrun.harness.megatron.script_rank
    import twinrun.harness.megatron.train
    import twinrun.harness.megatron.update_rules
    import twinrun.harness.saved_weights
    import twinrun.harness.torchtitan.rank
    import twinrun.harness.torchtitan.settings  # noqa: F401
    from twinrun import harness as harness
else:
    harness = _DottedName("twinrun.harness")


@dataclass(frozen=True)
class Call:
    """A function's dotted name, and arguments that JSON can hold."""

    target: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Command:
    """A program that reads torch.distributed's usual variables, to which `env` adds."""

    words: list[str]
    env: dict[str, str] = field(default_factory=dict)
    import_folders: list[str] = field(default_factory=list)
    """What must come first on Python's path, on a cluster."""
    forked: Call | None = None
    """The same as a call, which spares a rank on this machine's CPU its imports."""


Program = Call | Command


def call(function: Callable[_Arguments, object], *_: _Arguments.args, **arguments: _Arguments.kwargs) -> Call:
    """Describe a call of a harness function, whose arguments must all be given by name."""
    return Call(str(function), arguments)


def call_in_ranks(
    function: Callable[Concatenate[dict[str, Any], str, _Arguments], object],
    *_: _Arguments.args,
    **arguments: _Arguments.kwargs,
) -> Call:
    """Describe a call in every rank. Whoever starts the ranks supplies `spec` and `rendezvous`."""
    return Call(str(function), arguments)


def as_command(program: Program, run: RunSpec, call_file: Path) -> Command:
    """Turn a program into a command for ranks that a scheduler starts. A call is read from `call_file`."""
    if isinstance(program, Command):
        return program
    words = [sys.executable, "-P", "-u", "-m", "twinrun.harness.rank", str(call_file)]
    return Command(words, run.env, [str(PACKAGES)])
