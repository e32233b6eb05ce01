"""`twinrun report`: draw the reports of a stored result again."""

import argparse

from twinrun.cli._experiment_dir import add_experiment_argument
from twinrun.workflows.report import redraw_reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    for path in redraw_reports(arguments.experiment_dir):
        print(path)
    return 0
