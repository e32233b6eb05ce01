"""`twinrun bisect`: the first commit that differs, or the settings that make two arms differ."""

import argparse
import sys
from pathlib import Path

from rich.console import Console

from twinrun.cli._flags import add_json_argument, print_json
from twinrun.cli._overrides import add_override_arguments
from twinrun.errors import InputError
from twinrun.report.terminal.check import print_bisection
from twinrun.report.words.bisection import Found
from twinrun.workflows.bisect_commits import bisect_commits
from twinrun.workflows.bisect_settings import bisect_settings
from twinrun.workflows.question import Question
from twinrun.workflows.report_folder import create_report_folder, store_bisection_report
from twinrun.workflows.trials import Limits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_override_arguments(parser)
    parser.add_argument("--good", metavar="REV", help="the older commit, in the repository at code.path")
    parser.add_argument("--bad", metavar="REV", help="a later commit that differs from it")
    parser.add_argument(
        "--settings", action="store_true", help="search the flags and variables in which the arms differ"
    )
    parser.add_argument("--max-minutes", type=float, metavar="M", help="start no trial after so many minutes")
    parser.add_argument("--max-trials", type=int, metavar="N", help="make at most so many new trials")
    parser.add_argument(
        "--report", type=Path, metavar="DIR", help="write the reports there (default: under OUT/reports)"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    ends = [end for end in (arguments.good, arguments.bad) if end is not None]
    if len(ends) != (0 if arguments.settings else 2):
        raise InputError("Give --good REV and --bad REV to search commits, or else --settings.")
    limits = Limits(minutes=arguments.max_minutes, trials=arguments.max_trials)
    question = Question.of(arguments.overrides, arguments.config_dir)
    if arguments.report:
        create_report_folder(arguments.report, "bisect.json")
    result: Found = (
        bisect_settings(question, limits)
        if arguments.settings
        else bisect_commits(question, arguments.good, arguments.bad, limits)
    )
    create_report_folder(folder := arguments.report or question.report_folder("bisect", *ends), "bisect.json")
    page = store_bisection_report(result, folder)
    if arguments.json:
        print_json(result.to_json())
    else:
        print_bisection(Console(), result)
    print(f"Report: {page}", file=sys.stderr)
    return int(result.unfinished is not None)
