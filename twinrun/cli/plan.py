"""`twinrun plan`: the runs and GPU-hours needed to find an effect or to show a margin."""

import argparse
import math
from functools import partial
from typing import Any

from rich.console import Console

from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.stats.floor import Floor
from twinrun.analysis.stats.planning import MOST_RUNS, POWER, Design
from twinrun.cli._flags import add_json_argument, print_json
from twinrun.errors import InputError
from twinrun.report.terminal import print_line, print_table
from twinrun.wording import plural

_RUNS_SHOWN = (1, 2, 3, 5, 10)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    noise = parser.add_mutually_exclusive_group(required=True)
    noise.add_argument("--floor", metavar="FILE", help="a floor that the comparison will use")
    noise.add_argument("--sd", type=float, metavar="PCT", help="the sd between reruns, if you have no floor")
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--effect", type=float, metavar="PCT", help="the difference to find")
    goal.add_argument("--margin", type=float, metavar="PCT", help="the margin to show, if the arms are equal")
    parser.add_argument(
        "--power", type=float, default=100 * POWER, metavar="PCT", help="the chance of success (default: 80)"
    )
    parser.add_argument("--gpu-hours", type=float, metavar="HOURS", help="the cost of one run")
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    _check_numbers(arguments)
    design = _design(arguments)
    if arguments.effect is not None:
        goal, effect = f"find a difference of {arguments.effect:g} %", math.log1p(arguments.effect / 100)
        fewest, power = design.fewest_runs, partial(design.power_to_find, effect)
        needed = design.runs_to_find(effect, arguments.power / 100)
    else:
        margin = Margin(arguments.margin)
        goal = f"show that equal arms are within {margin}"
        fewest, power = 2, partial(design.power_to_show, margin.limits)
        needed = design.runs_to_show(margin.limits, power=arguments.power / 100)
    if needed is None:
        raise InputError(
            f"It would take more than {MOST_RUNS:,} runs an arm to {goal}. Aim for a larger one."
        )

    def option(runs: int) -> dict[str, Any]:
        hours = arguments.gpu_hours and 2 * runs * arguments.gpu_hours
        return {"runs_per_arm": runs, "runs": 2 * runs, "power_pct": 100 * power(runs), "gpu_hours": hours}

    options = [option(runs) for runs in sorted({*_RUNS_SHOWN, needed}) if runs >= fewest]
    plan = option(needed)
    if arguments.json:
        print_json({**plan, "sd_pct": 100 * design.sd, "floor_df": design.floor_df, "options": options})
        return 0
    console = Console()
    cost = f", {plan['gpu_hours']:,.6g} GPU-hours" if arguments.gpu_hours else ""
    print_line(console, f"To {goal}: {plural(needed, 'run')} an arm ({2 * needed:,} in all{cost}).", "bold")
    console.print()
    headers = ["runs an arm", "power", *(["GPU-hours"] if arguments.gpu_hours else [])]
    rows = [[o["runs_per_arm"], f"{o['power_pct']:.0f} %", f"{o['gpu_hours'] or 0:,.6g}"] for o in options]
    print_table(console, headers, [row[: len(headers)] for row in rows])
    console.print()
    print_line(
        console, f"This takes the sd to be {100 * design.sd:.3g} %. Twice the sd needs up to 4x the runs."
    )
    if arguments.margin is not None and arguments.floor is None:
        print_line(console, "`equivalent` also needs the last 10 %, which is often noisier.")
    return 0


def _check_numbers(arguments: argparse.Namespace) -> None:
    for flag, value, low, high in (
        ("--sd", arguments.sd, 1e-12, 100),
        ("--effect", arguments.effect, -100, 1e6),
        ("--power", arguments.power, 5, 100),
        ("--gpu-hours", arguments.gpu_hours, 0, 1e12),
    ):
        if value is not None and not low < value < high:
            raise InputError(f"{flag} must be above {low:g} and below {high:g}, not {value:g}.")


def _design(arguments: argparse.Namespace) -> Design:
    if arguments.floor is None:
        return Design(arguments.sd / 100)
    floor = Floor.load(arguments.floor)
    if floor.absolute:
        raise InputError("This floor is in the metric's own units. Plan with one made without --absolute.")
    noise = floor.noise["window"]
    if arguments.margin is not None:
        # The margin must hold in the last 10 % too, so the noisier of the two decides.
        noise = max(noise, floor.noise.get("last_tenth", noise), key=lambda part: part.sd)
    return Design(noise.sd, noise.df, floor.paired)
