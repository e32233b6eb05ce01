"""`twinrun compare`: the verdict on runs that the user already has."""

import argparse
import sys
from pathlib import Path

from twinrun import store
from twinrun.analysis.comparison import Comparison
from twinrun.analysis.floor import Floor
from twinrun.analysis.gates import REQUIREMENTS, objections
from twinrun.analysis.guards import GUARDS
from twinrun.analysis.procedure import compare
from twinrun.analysis.report import PAGE, write_report
from twinrun.analysis.result import provenance, result_json
from twinrun.analysis.scale import DEFAULT_MARGIN_PCT
from twinrun.analysis.terminal import print_result
from twinrun.analysis.wording import printable
from twinrun.cli._flags import add_json_argument, add_varied_argument, add_window_argument, print_json
from twinrun.cli._sources import add_source_arguments, read_arm
from twinrun.errors import InputError
from twinrun.secrets import redacted
from twinrun.stored_files import write_json

REQUIREMENT_FAILED = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, arm in (("-a", "baseline"), ("-b", "candidate")):
        parser.add_argument(
            flag, dest=arm, nargs="+", action="extend", required=True, metavar="RUN", help=f"the {arm}'s runs"
        )
    add_source_arguments(parser)
    add_window_argument(parser)
    margin = parser.add_mutually_exclusive_group()
    margin.add_argument(
        "--margin",
        type=float,
        default=DEFAULT_MARGIN_PCT,
        metavar="PCT",
        help="the largest difference that counts as equivalent (default: %(default)s)",
    )
    margin.add_argument("--margin-abs", type=float, metavar="SIZE", help="a margin in the metric's own units")
    parser.add_argument("--floor", metavar="FILE", help="stored noise, from `twinrun floor`")
    parser.add_argument("--paired", action="store_true", help="both arms hold the same seeds in one order")
    add_varied_argument(parser)
    parser.add_argument(
        "--max-runs", type=int, metavar="N", help="you add runs until it is clear, up to N an arm"
    )
    parser.add_argument(
        "--interleaved", action="store_true", help="the arms' jobs ran in turn, so step time gets a verdict"
    )
    parser.add_argument("--require", choices=REQUIREMENTS, help="exit with status 1 unless this is shown")
    parser.add_argument(
        "--skip-guard", action="append", choices=GUARDS, help="go without a guard that some of the logs lack"
    )
    parser.add_argument(
        "--report", type=Path, metavar="DIR", help="write report.html, report.md and result.json there"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.report:
        _prepare(arguments.report)
    floor = None if arguments.floor is None else Floor.load(arguments.floor)
    comparison = compare(
        read_arm(arguments.baseline, arguments),
        read_arm(arguments.candidate, arguments),
        floor=floor,
        window=arguments.window,
        margin_pct=arguments.margin,
        margin_abs=arguments.margin_abs,
        paired=arguments.paired,
        varied=arguments.varied,
        max_runs=arguments.max_runs,
        interleaved=arguments.interleaved,
        skip_guards=arguments.skip_guard or (),
    )
    against = objections(comparison, arguments.require) if arguments.require else []
    _show(comparison, arguments)
    if not against:
        return 0
    print(printable(f"--require {arguments.require} failed: {', and '.join(against)}."), file=sys.stderr)
    return REQUIREMENT_FAILED


def _prepare(folder: Path) -> None:
    """Before the logs are read, which can take minutes."""
    if store.ExperimentFolder(folder).plan.exists():
        raise InputError(
            f"--report {folder} would replace an experiment's own result. Choose another folder."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--report needs a folder, and {folder} cannot be one: {error.strerror}.") from None


def _show(comparison: Comparison, arguments: argparse.Namespace) -> None:
    result = result_json([comparison], curves=bool(arguments.report) or not arguments.json)
    try:
        if arguments.json:
            print_json(result_json([comparison]) if arguments.report else result)
        else:
            print_result(result)
    finally:
        # A reader that stops early, such as `head`, must not cost the report.
        if arguments.report:
            shared = redacted(result | provenance(_command(arguments)))
            write_json(store.ExperimentFolder(arguments.report).result, shared)
            write_report(shared, arguments.report)
            print(f"Report: {arguments.report / PAGE}", file=sys.stderr)


def _command(arguments: argparse.Namespace) -> list[str]:
    """The words that give this result again."""
    words = ["compare", "-a", *arguments.baseline, "-b", *arguments.candidate]
    unused = {"baseline", "candidate", "json", "report", "margin" if arguments.margin_abs else ""}
    for name, value in vars(arguments).items():
        if name not in unused and value is not None and value is not False:
            for each in value if isinstance(value, list) else [value]:
                words += [f"--{name.replace('_', '-')}", *([] if each is True else [str(each)])]
    return words
