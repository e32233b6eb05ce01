"""`twinrun calibrate`: the false alarms and the power of the verdict on the user's own reruns."""

import argparse
import dataclasses

from rich.console import Console

from twinrun.analysis.curves.scale import DEFAULT_MARGIN_PCT
from twinrun.analysis.stats.calibration import calibrate
from twinrun.analysis.stats.floor import Floor
from twinrun.cli._flags import add_json_argument, add_window_argument, print_json
from twinrun.cli._sources import add_source_arguments, read_arm
from twinrun.report.terminal import print_line, print_table, print_warnings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="4 or more reruns of one recipe")
    add_source_arguments(parser)
    add_window_argument(parser)
    parser.add_argument(
        "--margin", type=float, default=DEFAULT_MARGIN_PCT, metavar="PCT", help="default: %(default)s"
    )
    parser.add_argument("--effect", type=float, metavar="PCT", help="the difference to find (default: 3 sd)")
    parser.add_argument("--floor", metavar="FILE", help="try a floor from other runs on these")
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    floor = None if arguments.floor is None else Floor.load(arguments.floor)
    result = calibrate(
        read_arm(arguments.runs, arguments),
        window=arguments.window,
        margin_pct=arguments.margin,
        effect_pct=arguments.effect,
        floor=floor,
    )
    if arguments.json:
        print_json(dataclasses.asdict(result))
        return 0
    console = Console()
    heading = (
        f"{result.runs} reruns: {result.metric} over {result.window} has an sd of {result.sd_pct:.3g} %."
    )
    print_line(console, heading, "bold")
    console.print()
    print_table(
        console,
        ["runs an arm", "splits", "false alarms", "power", "equivalent", "false equivalent"],
        (
            [size, splits, *(f"{rate:.1f} %" for rate in rates)]
            for size, splits, *rates in map(dataclasses.astuple, result.rates)
        ),
    )
    console.print()
    for line in (
        "false alarms: a difference found between reruns. It should be near 5 % or below.",
        f"power: a difference of {result.effect_pct:.3g} %, added to one arm, found.",
        f"equivalent: reruns shown to be within ±{result.margin_pct:g} %.",
        "false equivalent: the same, with the whole margin added to one arm. It should be 5 % or below.",
        "The splits share runs, so the rates are less exact than their number suggests.",
    ):
        print_line(console, line)
    print_warnings(console, result.warnings)
    return 0
