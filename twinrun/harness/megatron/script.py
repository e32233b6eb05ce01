"""Run a Megatron training script, unchanged, inside this process."""

import contextlib
import os
import runpy
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any
from unittest import mock

from megatron.training import arguments as megatron_arguments

from twinrun.errors import InputError, RunFailedError
from twinrun.formats.spec import Flags, command_line
from twinrun.harness.megatron.arguments import refusals_as_errors
from twinrun.harness.megatron.padding import gtp_padding


class _Validated(BaseException):
    """Stops a script once Megatron has accepted its arguments. Its own handlers must not catch this."""


class NotImportableError(InputError):
    """A script needs a package or a library that this machine lacks."""


def run(script: str, flags: Flags) -> None:
    sys.argv = [script, *command_line(flags)]
    sys.path.insert(0, str(Path(script).parent))
    # The script's folder is the user's.
    sys.dont_write_bytecode = True
    runpy.run_path(script, run_name="__main__")


def train(script: str, flags: Flags, *, pad_for_alignment: int | None) -> None:
    try:
        with gtp_padding(pad_for_alignment):
            run(script, flags)
    except SystemExit as ending:
        if ending.code:
            raise RunFailedError(f"the script exited with {ending.code}") from None


def parse(script: str | None, flags: Flags, world_size: int, *, ignore_unknown: bool = False) -> Namespace:
    """Resolve flags as `script` does, with its own added flags and defaults; as plain Megatron if None."""
    os.environ["WORLD_SIZE"] = str(world_size)
    validate = megatron_arguments.validate_args
    validated: list[Namespace] = []

    def stop(arguments: Namespace, *more: Any, **options: Any) -> None:
        validate(arguments, *more, **options)
        validated.append(arguments)
        raise _Validated

    with contextlib.suppress(_Validated), refusals_as_errors():
        if script is None:
            with mock.patch.object(sys, "argv", ["megatron", *command_line(flags)]):
                stop(megatron_arguments.parse_args(ignore_unknown_args=ignore_unknown))
        else:
            with (
                mock.patch.object(megatron_arguments, "validate_args", stop),
                # Older releases import the function by name.
                mock.patch("megatron.training.initialize.validate_args", stop, create=True),
            ):
                _run_to_its_arguments(script, flags)
    if not validated:
        raise InputError(
            f"{script} ended without handing its arguments to Megatron. Is it a training script?"
        )
    return validated[0]


def _run_to_its_arguments(script: str, flags: Flags) -> None:
    try:
        run(script, flags)
    except ImportError as error:
        raise NotImportableError(
            f"{script} cannot be imported here: {error}. If it only runs on the cluster, add "
            "trainer.check_script=false, and Megatron's own parser checks the flags alone."
        ) from None
