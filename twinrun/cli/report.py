"""`twinrun report`: draw the reports of a stored result again."""

import argparse
from pathlib import Path

import jinja2

from twinrun import store
from twinrun.analysis.report import FIGURE, MARKDOWN, PAGE, write_report
from twinrun.analysis.wording import plural
from twinrun.cli._experiment_dir import add_experiment_argument, find_experiment
from twinrun.errors import InputError
from twinrun.store import ExperimentFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    # The folder of `compare --report` has a result and no plan.
    folder = ExperimentFolder(Path(arguments.experiment_dir or "."))
    if not (arguments.experiment_dir and folder.result.is_file()):
        folder = find_experiment(arguments.experiment_dir)
    if not folder.result.exists():
        _judge(folder)
    result = store.read_json(folder.result)
    try:
        write_report(result, folder.path)
    except (LookupError, TypeError, AttributeError, ValueError, jinja2.UndefinedError) as error:
        raise InputError(
            f"{folder.result} is not a whole result ({error!r:.200}). Delete it and repeat the command that made it."
        ) from None
    for name in (PAGE, MARKDOWN, FIGURE):
        print(folder.path / name)
    return 0


def _judge(folder: ExperimentFolder) -> None:
    """The launch may have ended between its last run and its verdict."""
    from twinrun.cli._verdict import look
    from twinrun.launch.experiment import Experiment

    if needed := look(Experiment.load(folder), folder).needed:
        raise InputError(
            f"The experiment in {folder.path} has no result yet: {plural(len(needed), 'job')} must still end. "
            "Wait for them, or repeat its launch to resume."
        )
