"""`twinrun status`: how far an experiment's runs have come, and what they have cost."""

import argparse

from rich.console import Console

from twinrun.cli._experiment_dir import add_experiment_argument
from twinrun.report.status import print_status
from twinrun.workflows.status import status
from twinrun.workflows.stored import find_experiment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    print_status(Console(), status(find_experiment(arguments.experiment_dir)))
    return 0
