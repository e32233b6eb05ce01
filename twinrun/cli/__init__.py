"""The `twinrun` command.

Each command is a module here with `add_arguments(parser)` and `run(arguments) -> int`. Only the chosen
one is imported, so `twinrun --help` stays quick.
"""

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence

from twinrun import __version__
from twinrun.cli._help import COMMANDS as COMMANDS
from twinrun.cli._help import description, overview
from twinrun.errors import InputError, TwinrunError
from twinrun.messages import showing_messages
from twinrun.secrets import redacted

INTERRUPTED = 130
_OUT_OF_MEMORY = (
    "twinrun ran out of memory. Raise the limit (see `ulimit -v`), or give it fewer or shorter logs."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    try:
        with showing_messages():
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except TwinrunError as error:
        print(redacted(f"error: {error}"), file=sys.stderr)
        return error.exit_status
    except OSError as error:
        print(redacted(f"error: {error}"), file=sys.stderr)
        return InputError.exit_status
    except MemoryError:
        print(f"error: {_OUT_OF_MEMORY}", file=sys.stderr)
        return InputError.exit_status
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:
        traceback.print_exc()
        print("This is a fault in twinrun, not in your input. Please report it.", file=sys.stderr)
        return TwinrunError.exit_status


def _dispatch(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="twinrun",
        usage="twinrun COMMAND ...",
        description=overview(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"twinrun {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    if not argv:
        parser.print_help(sys.stderr)
        return InputError.exit_status
    name = parser.parse_args(argv[:1]).command

    command = importlib.import_module(f"twinrun.cli.{name.replace('-', '_')}")
    command_parser = argparse.ArgumentParser(
        prog=f"twinrun {name}",
        description=description(name),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(command_parser)
    return int(command.run(command_parser.parse_intermixed_args(argv[1:])))
