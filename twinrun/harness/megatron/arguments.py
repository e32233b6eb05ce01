"""Hand flags to Megatron's own parser and checks."""

import contextlib
import io
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Iterator
from typing import Any
from unittest import mock

from megatron.training import argument_utils, global_vars
from megatron.training.arguments import parse_and_validate_args

from twinrun.errors import InputError
from twinrun.spec import Flags, command_line

_ASK_FOR_A_HYBRID = ("hybrid_layer_pattern", "hybrid_override_pattern", "is_hybrid_model")


def parse(flags: Flags, world_size: int) -> Namespace:
    """Resolve flags as Megatron would at this world size, and make them its global arguments."""
    os.environ["WORLD_SIZE"] = str(world_size)
    with mock.patch.object(sys, "argv", ["megatron", *command_line(flags)]), refusals_as_errors():
        return parse_and_validate_args()


def configure(arguments: Namespace) -> Any:
    """Build Megatron's typed configuration of a run, which holds more of its checks."""
    is_hybrid = any(getattr(arguments, name, None) for name in _ASK_FOR_A_HYBRID)
    model = argument_utils.hybrid_config_from_args if is_hybrid else argument_utils.gpt_config_from_args
    with refusals_as_errors():
        config = argument_utils.pretrain_cfg_container_from_args(arguments, model(arguments))
        # Releases from 0.21 read a global copy of it.
        if hasattr(global_vars, "set_run_config"):
            global_vars.set_run_config(config)
            config.validate()
            config.finalize()
    return config


def settings(arguments: Namespace) -> dict[str, str]:
    """The resolved arguments, as Megatron prints them at the top of a log."""
    return {name: str(value) for name, value in sorted(vars(arguments).items()) if not name.startswith("_")}


@contextlib.contextmanager
def refusals_as_errors() -> Iterator[None]:
    """Pass on Megatron's objection to a setting, in its own words."""
    usage = io.StringIO()
    try:
        with contextlib.redirect_stderr(usage):
            yield
    except SystemExit:
        raise InputError(f"Megatron: {usage.getvalue().rpartition('error: ')[2].strip()}") from None
    except InputError:
        raise
    except (AssertionError, ValueError, RuntimeError, ImportError) as error:
        raise InputError(f"Megatron: {str(error) or _failed_line(error)}") from error


def _failed_line(error: BaseException) -> str:
    return f"`{traceback.extract_tb(error.__traceback__)[-1].line}` failed"
