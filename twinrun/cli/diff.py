"""`twinrun diff`: the first stage at which two arms differ, and the tensors that do."""

import argparse
from pathlib import Path

from rich.console import Console

from twinrun.cli._flags import add_json_argument, print_json
from twinrun.cli._overrides import add_override_arguments
from twinrun.errors import InputError
from twinrun.formats.diff import Diff
from twinrun.report.diff import print_diff
from twinrun.workflows.diff import diff
from twinrun.workflows.diff_checkpoints import diff_checkpoints
from twinrun.workflows.diff_records import diff_records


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
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.records or arguments.reruns:
        result = _of_recordings(arguments)
    elif not arguments.checkpoints:
        result = diff(*arguments.overrides, config_dir=arguments.config_dir)
    elif arguments.overrides or arguments.config_dir:
        raise InputError("--checkpoints compares what was saved, and takes no overrides. Leave them out.")
    else:
        result = diff_checkpoints(*arguments.checkpoints)
    if arguments.json:
        print_json(result.to_json())
    else:
        print_diff(Console(), result)
    return int(result.stage is not None)


def _of_recordings(arguments: argparse.Namespace) -> Diff:
    if not arguments.records:
        raise InputError("--reruns are for recordings. Give those as --records A B.")
    if arguments.overrides or arguments.config_dir or arguments.checkpoints:
        raise InputError("--records compares what was recorded, and takes no other arms. Leave them out.")
    baseline, candidate = arguments.records
    return diff_records(baseline, candidate, arguments.reruns)
