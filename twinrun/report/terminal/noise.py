"""The results of `floor`, `plan` and `calibrate`."""

import dataclasses

from rich.console import Console

from twinrun.formats.noise import Calibration, FloorSummary, RunsNeeded
from twinrun.report.terminal.lines import print_line, print_table, print_warnings
from twinrun.wording import plural


def print_floor(floor: FloorSummary, console: Console) -> None:
    unit = "" if floor.absolute else " %"
    print_line(
        console,
        f"Stored {floor.path}: {floor.metric} over {floor.window} has an sd of {floor.sd:.3g}{unit} "
        f"between {'pairs' if floor.paired else 'runs'} ({plural(floor.runs, 'run')}, "
        f"{floor.df:.3g} degrees of freedom; what varied: {floor.varied}).",
    )
    effect = f"{floor.smallest_effect:.3g}{unit}"
    print_line(console, f"With it, one run against one finds {effect} with {floor.power_pct:.0f}% power.")
    print_warnings(console, floor.warnings)


def print_runs_needed(result: RunsNeeded, console: Console) -> None:
    needed = result.needed
    cost = f", {needed.gpu_hours:,.6g} GPU-hours" if needed.gpu_hours else ""
    runs = f"{plural(needed.runs_per_arm, 'run')} an arm ({needed.runs:,} in all{cost})"
    print_line(console, f"To {result.goal}: {runs}.", "bold")
    console.print()
    headers = ["runs an arm", "power", *(["GPU-hours"] if needed.gpu_hours else [])]
    rows = [
        [option.runs_per_arm, f"{option.power_pct:.0f} %", f"{option.gpu_hours or 0:,.6g}"]
        for option in result.options
    ]
    print_table(console, headers, [row[: len(headers)] for row in rows])
    console.print()
    for caveat in result.caveats:
        print_line(console, caveat)


def print_calibration(result: Calibration, console: Console) -> None:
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
