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
from twinrun.errors import InputError, TwinrunError
from twinrun.messages import showing_messages
from twinrun.secrets import redacted

COMMANDS = {
    "check": "run the audit, the diff and the loss, until one finds a difference",
    "bisect": "find the commit, or the flags, that made a difference",
    "launch": "train matched arms and give the verdict",
    "status": "show how far an experiment's runs have come, and their cost",
    "cancel": "end an experiment's SLURM jobs",
    "audit": "find the weights whose update rule differs between two arms, without training",
    "diff": "find the first stage and the tensors in which two arms, recordings or checkpoints differ",
    "record": "run any PyTorch job unchanged, and keep sketches of its first steps for diff",
    "newton-schulz": "measure what Muon's orthogonalization does to a fused weight and to rounding",
    "init": "turn your job script or Megatron log into a model config",
    "compare": "give the verdict on runs that you already have",
    "report": "draw an experiment's report.html and report.md again",
    "sync": "send a finished experiment to W&B",
    "read": "show what twinrun understands of a log",
    "floor": "store the run-to-run noise of reruns, for later comparisons",
    "track": "add a night's run to a recipe's history, and alarm on a jump or a drift",
    "plan": "count the runs needed to find an effect or to show a margin",
    "calibrate": "measure false alarms and power on your own reruns",
}
INTERRUPTED = 130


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
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:
        traceback.print_exc()
        print("This is a fault in twinrun, not in your input. Please report it.", file=sys.stderr)
        return TwinrunError.exit_status


def _dispatch(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="twinrun", description="Did a change move the loss by more than run-to-run noise?"
    )
    parser.add_argument("--version", action="version", version=f"twinrun {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command

    command = importlib.import_module(f"twinrun.cli.{name.replace('-', '_')}")
    command_parser = argparse.ArgumentParser(
        prog=f"twinrun {name}", description=COMMANDS[name], allow_abbrev=False
    )
    command.add_arguments(command_parser)
    return int(command.run(command_parser.parse_intermixed_args(argv[1:])))
