"""`twinrun init`: turn a job script, a command, a YAML recipe or a Megatron log into a model config."""

import argparse
import itertools
import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console

from twinrun.analysis.readers.files import LogFile
from twinrun.formats.spec import SHARDS
from twinrun.frameworks.megatron.arms import surroundings
from twinrun.frameworks.megatron.recipe.config import Recipe
from twinrun.frameworks.megatron.recipe.sources import (
    config_path,
    recipe_in_command,
    recipe_in_file,
    recipe_in_log,
    write_config,
)
from twinrun.frameworks.megatron.recipe.unknowns import UNKNOWN
from twinrun.report.terminal import print_line, print_warnings
from twinrun.wording import plural

_LOG_HEAD_BLOCKS = 64
_CHECKOUTS_SCRIPTS = ("pretrain_gpt.py", "pretrain_hybrid.py", "pretrain_mamba.py")
_LAYOUT_FLAGS = ("tensor-model-parallel-size", SHARDS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--from-args", type=Path, metavar="FILE", help="a job script or a YAML recipe; it is read, never run"
    )
    source.add_argument("--from-log", type=Path, metavar="FILE", help="a log with Megatron's arguments in it")
    source.add_argument(
        "command", nargs="*", default=[], metavar="-- COMMAND", help="the training command; it is never run"
    )
    # argparse's intermixed parsing loses `--`, and would take the command's flags for init's.
    parser.parse_intermixed_args = parser.parse_args  # type: ignore[method-assign]
    parser.add_argument("--name", required=True, help="the config's name, for model=NAME")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="writes DIR/model/NAME.yaml")


def run(arguments: argparse.Namespace) -> int:
    config = config_path(arguments.name, arguments.out)
    if log := arguments.from_log:
        recipe = recipe_in_log("".join(itertools.islice(LogFile(log).blocks(), _LOG_HEAD_BLOCKS)), log)
    elif arguments.from_args:
        recipe = recipe_in_file(arguments.from_args)
    else:
        recipe = recipe_in_command(arguments.command, os.environ)
    write_config(recipe, config)

    console = Console()
    print_line(console, f"Wrote {config}, with {plural(len(recipe.flags), 'flag')}.")
    if kept := [name for name, value in recipe.env.items() if value is not None]:
        print_line(console, f"Kept these variables: {', '.join(kept)}")
    for reason, names in recipe.dropped.items():
        print_line(console, f"Dropped ({reason}): {', '.join(names)}")
    print_warnings(console, recipe.warnings)
    model = ["--config-dir", str(arguments.out), f"model={arguments.name}"]
    needed = surroundings.without(dict.fromkeys(recipe.missing, True))
    small = [*model, "arm=recipe", "baseline=single", *_values(needed)]
    print_line(console, f"Try it on this machine: {shlex.join(['twinrun', 'audit', *small])}")
    print_line(console, f"Train it, shrunken: {shlex.join(['twinrun', 'launch', *small, 'shrink=true'])}")
    print_line(console, f"Next: {shlex.join(['twinrun', 'launch', *model, *_overrides(recipe)])}")
    return 0


def _values(flags: Iterable[str]) -> list[str]:
    return [f"model.flags.{name}=VALUE" for name in flags]


def _overrides(recipe: Recipe) -> Iterator[str]:
    yield "arm=gtp2"
    if any(recipe.flags.get(flag, 1) != 1 for flag in _LAYOUT_FLAGS):
        yield "baseline=recipe"
    file = Path(UNKNOWN.sub("DIR", recipe.script or "pretrain_gpt.py"))
    if file.name not in _CHECKOUTS_SCRIPTS:
        yield f"trainer.script={file}"
    if (file.parent / "megatron").is_dir():
        yield f"code.path={file.parent.resolve()}"
    elif file.name in _CHECKOUTS_SCRIPTS:
        yield "code.path=YOUR_MEGATRON_LM"
    yield from _values(recipe.missing)
