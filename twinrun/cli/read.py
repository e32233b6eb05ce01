"""`twinrun read`: show what twinrun understands of a log."""

import argparse

from twinrun.cli._flags import add_log_arguments, print_json
from twinrun.report.terminal.logs import print_log_contents
from twinrun.workflows.read import describe_logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a log, a folder or wandb://ENTITY/PROJECT/RUN"
    )
    add_log_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print every point, as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    contents = describe_logs(
        arguments.paths, metric=arguments.metric, pattern=arguments.pattern, stitch=arguments.stitch
    )
    if arguments.json:
        print_json(contents.to_json(), indent=None)
    else:
        print_log_contents(contents)
    return 0
