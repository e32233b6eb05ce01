"""`twinrun init`: turn a job script, a command, a YAML recipe or a Megatron log into a model config."""

import argparse
from pathlib import Path

from rich.console import Console

from twinrun.report.terminal import print_line, print_warnings
from twinrun.wording import plural
from twinrun.workflows.init import init


def add_arguments(parser: argparse.ArgumentParser) -> None:
    recipe = parser.add_mutually_exclusive_group(required=True)
    recipe.add_argument(
        "--from-args", type=Path, metavar="FILE", help="a job script or a YAML recipe; it is read, never run"
    )
    recipe.add_argument("--from-log", type=Path, metavar="FILE", help="a log with Megatron's arguments in it")
    recipe.add_argument(
        "command", nargs="*", default=[], metavar="-- COMMAND", help="the training command; it is never run"
    )
    # argparse's intermixed parsing loses `--`, and would take the command's flags for init's.
    parser.parse_intermixed_args = parser.parse_args  # type: ignore[method-assign]
    parser.add_argument("--name", required=True, help="the config's name, for model=NAME")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="writes DIR/model/NAME.yaml")


def run(arguments: argparse.Namespace) -> int:
    made = init(
        arguments.name,
        arguments.out,
        file=arguments.from_args,
        log=arguments.from_log,
        command=arguments.command,
    )
    console = Console()
    print_line(console, f"Wrote {made.config}, with {plural(len(made.recipe.flags), 'flag')}.")
    if kept := [name for name, value in made.recipe.env.items() if value is not None]:
        print_line(console, f"Kept these variables: {', '.join(kept)}")
    for reason, names in made.recipe.dropped.items():
        print_line(console, f"Dropped ({reason}): {', '.join(names)}")
    print_warnings(console, made.recipe.warnings)
    for purpose, command in made.next_commands.items():
        print_line(console, f"{purpose}: {command}")
    return 0
