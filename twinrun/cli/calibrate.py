"""`twinrun calibrate`: the false alarms and the power of the verdict on the user's own reruns."""

import argparse

from rich.console import Console

from twinrun.analysis.curves.scale import DEFAULT_MARGIN_PCT
from twinrun.cli._flags import add_json_argument, add_log_arguments, add_window_argument, print_json
from twinrun.formats.stored_files import as_json
from twinrun.report.terminal.noise import print_calibration
from twinrun.workflows.calibrate import calibrate_on_logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="4 or more reruns of one recipe")
    add_log_arguments(parser)
    add_window_argument(parser)
    parser.add_argument(
        "--margin", type=float, default=DEFAULT_MARGIN_PCT, metavar="PCT", help="default: %(default)s"
    )
    parser.add_argument("--effect", type=float, metavar="PCT", help="the difference to find (default: 3 sd)")
    parser.add_argument("--floor", metavar="FILE", help="try a floor from other runs on these")
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    result = calibrate_on_logs(
        arguments.runs,
        metric=arguments.metric,
        pattern=arguments.pattern,
        stitch=arguments.stitch,
        window=arguments.window,
        margin_pct=arguments.margin,
        effect_pct=arguments.effect,
        floor=arguments.floor,
    )
    if arguments.json:
        print_json(as_json(result))
    else:
        print_calibration(result, Console())
    return 0
