"""`twinrun track`: a nightly history of one recipe, which alarms on a jump or a slow drift."""

import argparse
from pathlib import Path

from rich.console import Console

from twinrun.cli._flags import (
    add_at_argument,
    add_json_argument,
    add_log_arguments,
    add_window_argument,
    print_json,
)
from twinrun.formats.history import CHART_FILE
from twinrun.formats.stored_files import as_json
from twinrun.report.terminal.history import print_history
from twinrun.workflows.track import track

ALARM = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="where the history is kept")
    parser.add_argument("logs", nargs="*", metavar="RUN", help="tonight's run; without it, the latest night")
    parser.add_argument("--accept", action="store_true", help="make this night's level the normal one")
    add_log_arguments(parser)
    add_window_argument(parser)
    add_at_argument(parser)
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    result = track(
        arguments.folder,
        arguments.logs,
        accept=arguments.accept,
        metric=arguments.metric,
        pattern=arguments.pattern,
        stitch=arguments.stitch,
        window=arguments.window,
        at=arguments.at,
    )
    if arguments.json:
        print_json(as_json(result))
    else:
        print_history(result, arguments.folder / CHART_FILE, Console())
    return ALARM if result.alarms else 0
