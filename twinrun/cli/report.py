"""`twinrun report`: draw the reports of a stored result again."""

import argparse
from pathlib import Path

from twinrun.cli._experiment_dir import add_experiment_argument, find_experiment
from twinrun.cli._publish import require_result
from twinrun.formats.results import Result
from twinrun.formats.store import ExperimentFolder
from twinrun.report import FIGURE, MARKDOWN, PAGE, write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    # The folder of `compare --report` has a result and no plan.
    folder = ExperimentFolder(Path(arguments.experiment_dir or "."))
    if not (arguments.experiment_dir and folder.result.is_file()):
        folder = find_experiment(arguments.experiment_dir)
    require_result(folder)
    write_report(Result.load(folder.result), folder.path)
    for name in (PAGE, MARKDOWN, FIGURE):
        print(folder.path / name)
    return 0
