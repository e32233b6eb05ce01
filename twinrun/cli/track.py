"""`twinrun track`: a nightly history of one recipe, which alarms on a jump or a slow drift."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console

from twinrun.analysis import history
from twinrun.analysis.curves.run import Run, kind_of
from twinrun.analysis.curves.window import window_or_end
from twinrun.analysis.readers.names import is_side_loss
from twinrun.analysis.tracking import CHART_FILE, track
from twinrun.cli._flags import add_at_argument, add_json_argument, add_window_argument, print_json
from twinrun.cli._sources import add_source_arguments, read_arm
from twinrun.errors import InputError
from twinrun.report.terminal import print_line, print_table, print_warnings
from twinrun.wording import amount

ALARM = 1
_NIGHTS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="where the history is kept")
    parser.add_argument(
        "sources", nargs="*", metavar="RUN", help="tonight's run; without it, the latest night"
    )
    parser.add_argument("--accept", action="store_true", help="make this night's level the normal one")
    add_source_arguments(parser)
    add_window_argument(parser)
    add_at_argument(parser)
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    window = window_or_end(arguments.window, arguments.at)
    result = track(arguments.folder, _tonight(arguments), accept=arguments.accept, window=window)
    alarms = result["state"] in ("jump", "drift")
    if arguments.json:
        print_json(result)
    else:
        _show(result, arguments.folder, "bold red" if alarms else "bold")
    return ALARM if alarms else 0


def _tonight(arguments: argparse.Namespace) -> Run | None:
    if not arguments.sources:
        return None
    if arguments.metric is None and history.exists(arguments.folder):
        metric = history.load(arguments.folder).metric
        # A training loss is found under any of its names.
        arguments.metric = None if kind_of(metric) == "training_loss" and not is_side_loss(metric) else metric
    runs = read_arm(arguments.sources, arguments)
    if len(runs) > 1:
        raise InputError(
            f"Track one run at a time, oldest first. These are {len(runs)}, such as {runs[1].name!r}."
        )
    return runs[0]


def _show(result: Mapping[str, Any], folder: Path, style: str) -> None:
    console, last = Console(), result["night"]
    print_line(console, f"night {last}: {result['state']}", style)
    print_line(console, result["reason"])
    console.print()
    rows = [
        [
            number,
            night["name"],
            "diverged" if night["value"] is None else f"{night['value']:.6g}",
            "" if night["delta_pct"] is None else amount(night["delta_pct"]),
            "" if night["z"] is None else f"{night['z']:+.1f}",
            "accepted" if night["accepted"] else night["state"],
        ]
        for number, night in list(enumerate(result["nights"][:last], 1))[-_NIGHTS_SHOWN:]
    ]
    print_table(console, ["night", "run", "value", "from normal", "z", "state"], rows)
    console.print()
    print_line(console, f"Chart: {folder / CHART_FILE}")
    print_warnings(console, result["warnings"])
