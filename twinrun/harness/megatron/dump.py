"""From the arguments at the top of a Megatron log, back to flags that give them.

The dump is printed after validation, so it mixes what the user gave with what Megatron derived. A flag is
kept only if the settings change without it.
"""

import argparse
import ast
import contextlib
import copy
import io
import os
from collections.abc import Mapping
from typing import Any
from unittest import mock

from megatron.training import arguments as megatron_arguments

from twinrun.errors import InputError
from twinrun.harness.megatron.arguments import refusals_as_errors, settings

Given = dict[str, list[str]]
"""For each setting, the words that give it."""

# Megatron fills these in, and refuses them beside the flag that they came from.
_COPIES = (
    "encoder_num_layers",
    "encoder_seq_length",
    "start_weight_decay",
    "end_weight_decay",
    "padded_vocab_size",
)
_LAYOUT_DECIDES = ("global_batch_size", "micro_batch_size")
_DTYPES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.uint8": "fp8"}


def flags_of(logged: dict[str, str], ignored_flags: list[str]) -> dict[str, list[str]]:
    """Turn the settings that Megatron logged back into flags.

    Returns the command line's `words`, and the settings that were `derived`, `unknown` or `unmatched`.
    """
    os.environ["WORLD_SIZE"] = logged.get("world_size", "1")
    parser = megatron_arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    given = _candidates(parser, logged)
    ignored = {name: given.pop(name)[0] for name in list(given) if given[name][0][2:] in ignored_flags}
    derived = [name for name in _COPIES if name in given and not _is_own(name, logged)]
    given = {name: words for name, words in given.items() if name not in derived}

    resolved = _resolve_settings(parser, given)
    for name in reversed([name for name in given if name not in _LAYOUT_DECIDES]):
        fewer = {other: words for other, words in given.items() if other != name}
        with contextlib.suppress(InputError):
            if _resolve_settings(parser, fewer) == resolved:
                given = fewer
                derived.append(name)
    settable = {action.dest for action in parser._actions} - {*ignored, *_COPIES}
    return {
        "words": [*ignored.values(), *(word for words in given.values() for word in words)],
        "derived": sorted(derived),
        "unknown": [
            name
            for name in logged
            if name not in resolved and name[0] != "_" and logged[name] not in ("None", "False")
        ],
        "unmatched": [
            f"{name} is {logged[name]} in the log and {resolved[name]} here"
            for name in sorted(settable & logged.keys() & resolved.keys())
            if logged[name] != resolved[name]
        ],
    }


def _is_own(name: str, logged: Mapping[str, str]) -> bool:
    return name.endswith("_weight_decay") and logged.get("weight_decay_incr_style", "constant") != "constant"


def _candidates(parser: argparse.ArgumentParser, logged: Mapping[str, str]) -> Given:
    defaults = settings(parser.parse_args([]))
    given: Given = {}
    for action in parser._actions:
        name = action.dest
        is_set = name in logged and name in defaults and logged[name] != defaults[name]
        if is_set and name not in given and (words := _words(action, logged[name])):
            with contextlib.suppress(InputError), refusals_as_errors():
                parser.parse_args(words)
                given[name] = words
    return given


def _words(action: argparse.Action, printed: str) -> list[str]:
    flag = action.option_strings[0]
    if isinstance(action, argparse.BooleanOptionalAction):
        return [flag if printed == "True" else action.option_strings[-1]]
    if action.nargs == 0:
        return [flag] if printed == str(action.const) else []
    if printed in ("None", "[]"):
        return []
    if action.nargs in ("*", "+") or isinstance(action.nargs, int):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return [flag, *map(str, ast.literal_eval(printed))]
    # An enum is printed with its class, and given by its name.
    names = {str(choice): getattr(choice, "name", choice) for choice in action.choices or ()}
    return [flag, str({**_DTYPES, **names}.get(printed, printed))]


def _resolve_settings(parser: argparse.ArgumentParser, given: Given) -> dict[str, Any]:
    words = [word for value in given.values() for word in value]
    with (
        # Building the parser takes most of the time.
        mock.patch.object(megatron_arguments, "add_megatron_arguments", return_value=parser),
        mock.patch("sys.argv", ["megatron", *words]),
        contextlib.redirect_stdout(io.StringIO()),
        refusals_as_errors(),
    ):
        parsed = copy.deepcopy(megatron_arguments.parse_args())
        megatron_arguments.validate_args(parsed)
    return settings(parsed)
