"""`twinrun record`: run any PyTorch job, and keep sketches of a few steps and the facts of all."""

import argparse
import sys
from pathlib import Path

from rich.console import Console

from twinrun.report.terminal.audit import print_job_audit
from twinrun.secrets import redacted
from twinrun.wording import plural, printable
from twinrun.workflows.record import record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a folder that all ranks see")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="sketch N steps (default: 3)")
    parser.add_argument(
        "--start", type=int, default=1, metavar="N", help="from the job's Nth step (default: 1)"
    )
    parser.add_argument(
        "--nudge", type=int, default=0, metavar="K", help="move the weights as rounding would, with seed K"
    )
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="stop a command that takes longer")
    parser.add_argument("command", nargs="*", metavar="-- COMMAND", help="it runs unchanged, to its end")
    # argparse's intermixed parsing loses `--`, and would take the command's flags for record's.
    parser.parse_intermixed_args = parser.parse_args  # type: ignore[method-assign]


def run(arguments: argparse.Namespace) -> int:
    made = record(
        arguments.command,
        arguments.out,
        steps=arguments.steps,
        start=arguments.start,
        nudge=arguments.nudge,
        timeout=arguments.timeout,
    )
    fewer = f" The command ended before step {arguments.start + arguments.steps - 1}." * (
        made.steps < arguments.steps
    )
    # Standard output is the command's own.
    print(
        f"Recorded {plural(made.steps, 'step')} of {plural(made.audit.parameters_compared, 'tensor')} on "
        f"{plural(made.ranks, 'rank')} in {printable(arguments.out)}.{fewer}",
        file=sys.stderr,
    )
    print_job_audit(Console(stderr=True), redacted(made.audit), brief=True)
    return 0
