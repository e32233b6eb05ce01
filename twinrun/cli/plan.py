"""`twinrun plan`: the runs and GPU-hours needed to find an effect or to show a margin."""

import argparse

from rich.console import Console

from twinrun.cli._flags import add_json_argument, print_json
from twinrun.report.terminal.noise import print_runs_needed
from twinrun.workflows.count_runs import DEFAULT_POWER_PCT, count_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    noise = parser.add_mutually_exclusive_group(required=True)
    noise.add_argument("--floor", metavar="FILE", help="a floor that the comparison will use")
    noise.add_argument("--sd", type=float, metavar="PCT", help="the sd between reruns, if you have no floor")
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--effect", type=float, metavar="PCT", help="the difference to find")
    goal.add_argument("--margin", type=float, metavar="PCT", help="the margin to show, if the arms are equal")
    parser.add_argument(
        "--power",
        type=float,
        default=DEFAULT_POWER_PCT,
        metavar="PCT",
        help="the chance of success (default: 80)",
    )
    parser.add_argument("--gpu-hours", type=float, metavar="HOURS", help="the cost of one run")
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    result = count_runs(
        floor=arguments.floor,
        sd_pct=arguments.sd,
        effect_pct=arguments.effect,
        margin_pct=arguments.margin,
        power_pct=arguments.power,
        gpu_hours=arguments.gpu_hours,
    )
    if arguments.json:
        print_json(result.to_json())
    else:
        print_runs_needed(result, Console())
    return 0
