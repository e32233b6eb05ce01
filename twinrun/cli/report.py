"""`twinrun report`: draw the reports of a stored result again."""

import argparse
from pathlib import Path

import jinja2

from twinrun.analysis.report import FIGURE, MARKDOWN, PAGE, write_report
from twinrun.cli._experiment_dir import add_experiment_argument, find_experiment
from twinrun.cli._publish import stored_result
from twinrun.errors import InputError
from twinrun.store import ExperimentFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    # The folder of `compare --report` has a result and no plan.
    folder = ExperimentFolder(Path(arguments.experiment_dir or "."))
    if not (arguments.experiment_dir and folder.result.is_file()):
        folder = find_experiment(arguments.experiment_dir)
    result = stored_result(folder)
    try:
        write_report(result, folder.path)
    except (LookupError, TypeError, AttributeError, ValueError, jinja2.UndefinedError) as error:
        raise InputError(
            f"{folder.result} is not a whole result ({error!r:.200}). "
            "Delete it and repeat the command that made it."
        ) from None
    for name in (PAGE, MARKDOWN, FIGURE):
        print(folder.path / name)
    return 0
