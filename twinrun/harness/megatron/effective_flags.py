"""Which flags the built-in loop acts on, found from what each does to Megatron's configuration.

That loop calls the functions that build the model, take a step and save. What `pretrain()` does around them,
such as skipping steps, masking the loss or evaluating, it never reaches.
"""

import inspect
import os
import re
import sys
from argparse import Namespace
from typing import Any
from unittest import mock

from megatron.training import argument_utils, initialize, training
from megatron.training import arguments as megatron_arguments

from twinrun.errors import InputError
from twinrun.formats.spec import Flags, command_line
from twinrun.harness.megatron.arguments import refusals_as_errors
from twinrun.harness.megatron.scripts.pretrain_gpt import model_config

_PARTS_THAT_RUN = ("model", "optimizer", "ddp", "scheduler", "dist", "rng", "checkpoint")
_READ_BY_OUR_LOOP = {"global_batch_size", "micro_batch_size", "seq_length", "train_iters", "vocab_size"}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def find_ignored_flags(flags: Flags, world_size: int, others: dict[str, Any]) -> list[str]:
    """Return the flags in `others` whose value changes nothing that the loop runs. None removes a flag."""
    os.environ["WORLD_SIZE"] = str(world_size)
    called = (training.setup_model_and_optimizer, training.get_model, training.train_step, initialize)
    mentioned = _READ_BY_OUR_LOOP.union(*(re.findall(r"\w+", inspect.getsource(code)) for code in called))
    settings, parts = _effective_config(flags)
    found = []
    for name, value in others.items():
        try:
            new_settings, new_parts = _effective_config({**flags, name: value})
        except InputError:
            # It cannot change alone, so it is bound up with a flag that is judged by itself.
            continue
        changed = {key for key in settings if repr(settings[key]) != repr(new_settings.get(key))}
        if changed and new_parts == parts and not changed & mentioned:
            found.append(name)
    return found


def _effective_config(flags: dict[str, Any]) -> tuple[dict[str, Any], str]:
    words = command_line({name: value for name, value in flags.items() if value is not None})
    with mock.patch.object(sys, "argv", ["megatron", *words]), refusals_as_errors():
        arguments: Namespace = megatron_arguments.parse_args()
        megatron_arguments.validate_args(arguments)
        config = argument_utils.pretrain_cfg_container_from_args(arguments, model_config(arguments))
    return vars(arguments), _ADDRESS.sub("", repr([getattr(config, part) for part in _PARTS_THAT_RUN]))
