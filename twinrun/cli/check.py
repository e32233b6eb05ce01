"""`twinrun check`: the audit, the diff and the loss, with one report and one exit status."""

import argparse
import sys
from pathlib import Path

from rich.console import Console

from twinrun.cli._flags import add_json_argument, print_json
from twinrun.cli._overrides import add_override_arguments
from twinrun.errors import InputError, RunFailedError
from twinrun.report.bars import Bars
from twinrun.report.terminal.check import print_check
from twinrun.workflows.check import check
from twinrun.workflows.question import Question
from twinrun.workflows.report_folder import create_report_folder, store_check_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_override_arguments(parser)
    parser.add_argument(
        "--require", choices=["equivalent"], help="pass only on a loss within the margin, however noisy it is"
    )
    parser.add_argument(
        "--report", type=Path, metavar="DIR", help="write the reports there (default: under OUT/reports)"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    question = Question.of(arguments.overrides, arguments.config_dir)
    if arguments.report:
        create_report_folder(arguments.report, "check.json")
    result = check(question, Bars, is_strict=arguments.require == "equivalent")
    create_report_folder(folder := arguments.report or question.report_folder("check"), "check.json")
    # First, since a reader that stops early, such as `head`, must not cost the report.
    page = store_check_report(result, folder)
    if arguments.json:
        print_json(result.to_json())
    elif len(result.unanswered) < len(result.checks):
        print_check(Console(), result)
    print(f"Report: {page}", file=sys.stderr)
    if result.decided_by:
        return int(not result.passed)
    if failed := [outcome for outcome in result.checks if outcome.outcome == "failed"]:
        raise RunFailedError(f"The {failed[-1].name} broke off. {failed[-1].reason}")
    raise InputError(result.checks[-1].reason)
