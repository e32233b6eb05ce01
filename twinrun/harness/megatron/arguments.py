"""Hand flags to Megatron's own parser and checks."""

import contextlib
import inspect
import io
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from megatron.training import argument_utils, global_vars, training
from megatron.training import arguments as megatron_arguments

from twinrun.errors import InputError
from twinrun.formats.spec import Flags, command_line
from twinrun.harness.megatron.scripts.pretrain_gpt import model_config


def has_typed_models() -> bool:
    """Tell whether Megatron builds a model from its flags alone, as the built-in trainer needs. 0.19 does."""
    return "cfg_container" in inspect.signature(training.setup_model_and_optimizer).parameters


def parse(flags: Flags, world_size: int) -> Namespace:
    """Resolve flags as Megatron would at this world size, and make them its global arguments."""
    os.environ["WORLD_SIZE"] = str(world_size)
    with mock.patch.object(sys, "argv", ["megatron", *command_line(flags)]), refusals_as_errors():
        return megatron_arguments.parse_and_validate_args()


def configure(arguments: Namespace) -> Any:
    """Build Megatron's typed configuration of a run, which holds more of its checks."""
    with refusals_as_errors():
        config = argument_utils.pretrain_cfg_container_from_args(arguments, model_config(arguments))
        # Releases from 0.21 read a global copy of it.
        if hasattr(global_vars, "set_run_config"):
            global_vars.set_run_config(config)
            config.validate()
            config.finalize()
    return config


def settings(arguments: Namespace) -> dict[str, str]:
    """Return the resolved arguments, as Megatron prints them at the top of a log."""
    return {name: str(value) for name, value in sorted(vars(arguments).items()) if not name.startswith("_")}


@contextlib.contextmanager
def refusals_as_errors() -> Iterator[None]:
    """Pass on Megatron's objection to a setting, in its own words."""
    usage = io.StringIO()
    try:
        with contextlib.redirect_stderr(usage):
            yield
    except SystemExit as ending:
        _, is_usage, reason = usage.getvalue().rpartition("error: ")
        raise InputError(f"Megatron: {reason.strip() if is_usage else f'exit {ending.code}'}") from None
    except InputError:
        raise
    except (AssertionError, ValueError, RuntimeError, ImportError) as error:
        raise InputError(f"Megatron: {str(error) or _failed_line(error)}") from error


def described(error: BaseException) -> str:
    """Describe an error that is not Megatron's objection to a setting, with its place."""
    frames = traceback.extract_tb(error.__traceback__)
    place = next((frame for frame in reversed(frames) if "/megatron/core/" in frame.filename), frames[-1])
    return f"{type(error).__name__} in {Path(place.filename).name}, at `{place.line}`: {error}"


def _failed_line(error: BaseException) -> str:
    return f"`{traceback.extract_tb(error.__traceback__)[-1].line}` failed"
