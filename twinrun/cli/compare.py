"""`twinrun compare`: the verdict on runs that the user already has."""

import argparse
import sys
from pathlib import Path

from twinrun.analysis.checks.caveats import REQUIREMENTS
from twinrun.analysis.curves.scale import DEFAULT_MARGIN_PCT
from twinrun.cli._flags import (
    add_at_argument,
    add_json_argument,
    add_log_arguments,
    add_varied_argument,
    add_window_argument,
    print_json,
)
from twinrun.errors import InputError
from twinrun.formats.stored_files import as_json
from twinrun.report.terminal import print_result
from twinrun.wording import printable
from twinrun.workflows.compare import compare_logs
from twinrun.workflows.report_folder import create_report_folder, store_report

REQUIREMENT_FAILED = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-a",
        dest="baseline",
        nargs="+",
        action="extend",
        required=True,
        metavar="RUN",
        help="the baseline's runs",
    )
    parser.add_argument(
        "-b", dest="candidate", nargs="+", action="extend", metavar="RUN", help="the candidate's runs"
    )
    parser.add_argument(
        "--candidate",
        dest="named",
        nargs="+",
        action="append",
        metavar=("NAME", "RUN"),
        help="in place of -b: a candidate's name and runs; repeat it to rank several",
    )
    # Here alone, --metric may be repeated.
    parser.conflict_handler = "resolve"
    reading = parser.add_argument_group("reading the runs")
    add_log_arguments(reading)
    reading.add_argument(
        "--metric",
        action="append",
        metavar="NAME",
        help="the metric (default: the training loss); may be repeated",
    )
    add_window_argument(parser)
    add_at_argument(parser)
    margin = parser.add_mutually_exclusive_group()
    margin.add_argument(
        "--margin",
        type=float,
        default=DEFAULT_MARGIN_PCT,
        metavar="PCT",
        help="the largest difference that counts as equivalent (default: %(default)s)",
    )
    margin.add_argument("--margin-abs", type=float, metavar="SIZE", help="a margin in the metric's own units")
    parser.add_argument(
        "--floor",
        metavar="FILE",
        help="stored noise: a file from `twinrun floor`, a folder from `twinrun track`, or `public`",
    )
    parser.add_argument("--paired", action="store_true", help="both arms hold the same seeds in one order")
    add_varied_argument(parser)
    parser.add_argument(
        "--max-runs", type=int, metavar="N", help="you add runs until it is clear, up to N an arm"
    )
    parser.add_argument(
        "--interleaved", action="store_true", help="the arms' jobs ran in turn, so step time gets a verdict"
    )
    parser.add_argument("--require", choices=REQUIREMENTS, help="exit with status 1 unless this holds")
    parser.add_argument(
        "--skip-guard", action="append", metavar="NAME", help="go without a guard that some of the logs lack"
    )
    parser.add_argument(
        "--report", type=Path, metavar="DIR", help="write report.html, report.md and result.json there"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    candidates = _candidates(arguments)
    if arguments.report:
        create_report_folder(arguments.report)
    compared = compare_logs(
        arguments.baseline,
        candidates,
        metrics=arguments.metric or (),
        pattern=arguments.pattern,
        stitch=arguments.stitch,
        floor=arguments.floor,
        require=arguments.require,
        curves=bool(arguments.report) or not arguments.json,
        window=arguments.window,
        at=arguments.at,
        margin_pct=arguments.margin,
        margin_abs=arguments.margin_abs,
        paired=arguments.paired,
        varied=arguments.varied,
        max_runs=arguments.max_runs,
        interleaved=arguments.interleaved,
        skip_guards=arguments.skip_guard or (),
    )
    try:
        if arguments.json:
            print_json(as_json(compared.result.without_curves()))
        else:
            print_result(compared.result)
    finally:
        # A reader that stops early, such as `head`, must not cost the report.
        if arguments.report:
            page = store_report(compared.result, arguments.report, _command(arguments))
            print(f"Report: {page}", file=sys.stderr)
    if compared.gate is None:
        return 0
    for line in compared.gate.lines:
        print(printable(line), file=sys.stderr)
    return 0 if compared.gate.passed else REQUIREMENT_FAILED


def _candidates(arguments: argparse.Namespace) -> list[str] | dict[str, list[str]]:
    """Return the logs after -b, or those of each --candidate under its name."""
    if bool(arguments.candidate) == bool(arguments.named):
        raise InputError("Give one candidate with -b RUN..., or each of several with --candidate NAME RUN...")
    candidates: dict[str, list[str]] = {}
    for name, *logs in arguments.named or []:
        if not logs or not name.strip() or Path(name[:255]).is_file():
            raise InputError(f"--candidate takes a name and then the runs, and it was given {name!r} first.")
        if candidates.setdefault(name, logs) is not logs:
            raise InputError(f"Two candidates are called {name!r}. Give each a name of its own.")
    return candidates or arguments.candidate


def _command(arguments: argparse.Namespace) -> list[str]:
    """Return the words that give this result again."""
    words = [
        "compare",
        "-a",
        *arguments.baseline,
        *(["-b", *arguments.candidate] if arguments.candidate else []),
    ]
    for named in arguments.named or []:
        words += ["--candidate", *named]
    unused = {"baseline", "candidate", "named", "json", "report", "margin" if arguments.margin_abs else ""}
    for name, value in vars(arguments).items():
        if name not in unused and value is not None and value is not False:
            for word in value if isinstance(value, list) else [value]:
                words += [f"--{name.replace('_', '-')}", *([] if word is True else [str(word)])]
    return words
