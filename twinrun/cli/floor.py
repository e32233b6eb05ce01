"""`twinrun floor`: store the noise of reruns, so that later comparisons need fewer runs."""

import argparse
from pathlib import Path

from rich.console import Console

from twinrun.cli._flags import add_at_argument, add_log_arguments, add_varied_argument, add_window_argument
from twinrun.report.terminal.noise import print_floor
from twinrun.workflows.floor import store_floor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", metavar="RUN", help="reruns of one recipe")
    parser.add_argument(
        "--set",
        dest="sets",
        nargs="+",
        action="append",
        default=[],
        metavar="RUN",
        help="reruns of a related recipe; may be repeated",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="where to store the floor")
    add_log_arguments(parser)
    add_window_argument(parser)
    add_at_argument(parser)
    add_varied_argument(parser)
    parser.add_argument(
        "--paired", action="store_true", help="each two sets hold the same seeds in one order"
    )
    parser.add_argument("--absolute", action="store_true", help="for comparisons with --margin-abs")


def run(arguments: argparse.Namespace) -> int:
    floor = store_floor(
        [logs for logs in (arguments.runs, *arguments.sets) if logs],
        arguments.out,
        metric=arguments.metric,
        pattern=arguments.pattern,
        stitch=arguments.stitch,
        window=arguments.window,
        at=arguments.at,
        varied=arguments.varied,
        paired=arguments.paired,
        absolute=arguments.absolute,
    )
    print_floor(floor, Console())
    return 0
