"""`twinrun compare`: the verdict on runs that the user already has."""

import argparse
import sys

from twinrun.analysis.floor import Floor
from twinrun.analysis.procedure import compare
from twinrun.analysis.result import result_json
from twinrun.analysis.scale import DEFAULT_MARGIN_PCT
from twinrun.analysis.terminal import print_result
from twinrun.cli._analysis import add_json_argument, add_varied_argument, add_window_argument, print_json
from twinrun.cli._sources import add_source_arguments, read_arm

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
    parser.add_argument(
        "--require", choices=["equivalent", "not-worse"], help="exit with status 1 unless this is shown"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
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
    )
    met = arguments.require is None or comparison.meets(arguments.require)
    (print_json if arguments.json else print_result)(result_json([comparison]))
    if met:
        return 0
    guards = "".join(f", and the guard {name} moved" for name in comparison.failed_guards)
    print(
        f"--require {arguments.require} failed: the verdict is {comparison.verdict}{guards}.", file=sys.stderr
    )
    return REQUIREMENT_FAILED
