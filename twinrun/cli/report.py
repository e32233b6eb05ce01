"""`twinrun report`: draw the reports of a stored result again."""

import argparse
from pathlib import Path

from twinrun.cli._experiment_dir import add_experiment_argument
from twinrun.formats.store import ExperimentFolder
from twinrun.report import FIGURE, MARKDOWN, PAGE, write_report
from twinrun.workflows.stored import find_experiment, stored_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    # The folder of `compare --report` has a result and no plan.
    folder = ExperimentFolder(Path(arguments.experiment_dir or "."))
    if not (arguments.experiment_dir and folder.result.is_file()):
        folder = find_experiment(arguments.experiment_dir)
    write_report(stored_result(folder), folder.path)
    for name in (PAGE, MARKDOWN, FIGURE):
        print(folder.path / name)
    return 0
