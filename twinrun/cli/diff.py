"""`twinrun diff`: the first stage at which two arms differ, and the tensors that do."""

import argparse
import sys
from pathlib import Path

from rich.console import Console

from twinrun.cli._flags import add_json_argument, print_json
from twinrun.cli._overrides import add_override_arguments
from twinrun.errors import InputError
from twinrun.formats.diff import Diff
from twinrun.report.terminal.diff import print_diff
from twinrun.secrets import redacted
from twinrun.workflows.diff import diff
from twinrun.workflows.diff_checkpoints import diff_checkpoints
from twinrun.workflows.diff_records import diff_records
from twinrun.workflows.diff_reduction import reduced_diff
from twinrun.workflows.report_folder import create_report_folder, store_diff_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_override_arguments(parser)
    parser.add_argument(
        "--checkpoints", nargs=2, type=Path, metavar=("A", "B"), help="compare two saved checkpoints instead"
    )
    parser.add_argument(
        "--records", nargs=2, type=Path, metavar=("A", "B"), help="compare two recordings instead"
    )
    parser.add_argument(
        "--reruns",
        nargs="+",
        type=Path,
        default=[],
        metavar="R",
        help="nudged recordings of A, for tolerances",
    )
    parser.add_argument(
        "--reduce",
        action="store_true",
        help="drop each flag and kind of parallelism that a finding does not need",
    )
    parser.add_argument(
        "--report", type=Path, metavar="DIR", help="write report.html, report.png and diff.json there"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.report:
        create_report_folder(arguments.report, "diff.json")
    result = redacted(_result(arguments))
    # First, since a reader that stops early, such as `head`, must not cost the report.
    if arguments.report:
        print(f"Report: {store_diff_report(result, arguments.report)}", file=sys.stderr)
    if arguments.json:
        print_json(result.to_json())
    else:
        print_diff(Console(), result)
    return InputError.exit_status if result.incomplete else int(result.stage is not None)


def _result(arguments: argparse.Namespace) -> Diff:
    if arguments.reduce and (arguments.records or arguments.checkpoints):
        raise InputError("--reduce runs the arms again, so it needs overrides, not what was saved.")
    if arguments.records or arguments.reruns:
        return _of_recordings(arguments)
    if not arguments.checkpoints:
        return (reduced_diff if arguments.reduce else diff)(
            *arguments.overrides, config_dir=arguments.config_dir
        )
    if arguments.overrides or arguments.config_dir:
        raise InputError("--checkpoints compares what was saved, and takes no overrides. Leave them out.")
    return diff_checkpoints(*arguments.checkpoints)


def _of_recordings(arguments: argparse.Namespace) -> Diff:
    if not arguments.records:
        raise InputError("--reruns are for recordings. Give those as --records A B.")
    if arguments.overrides or arguments.config_dir or arguments.checkpoints:
        raise InputError("--records compares what was recorded, and takes no other arms. Leave them out.")
    baseline, candidate = arguments.records
    return diff_records(baseline, candidate, arguments.reruns)
