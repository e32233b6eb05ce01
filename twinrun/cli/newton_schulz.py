"""`twinrun newton-schulz`: what Muon's orthogonalization does to a fused weight, and to rounding."""

import argparse
from typing import get_args

from rich.console import Console

from twinrun.cli._flags import add_json_argument, print_json
from twinrun.formats.newton_schulz import Precision
from twinrun.report.terminal.newton_schulz import print_newton_schulz
from twinrun.workflows.newton_schulz import newton_schulz


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rows",
        nargs=3,
        type=int,
        default=[1536, 48, 48],
        metavar=("Q", "K", "V"),
        help="default: 1536 48 48, a quarter of the study's 6144 192 192",
    )
    parser.add_argument(
        "--columns", type=int, default=672, help="default: 672, a quarter of the study's 2688"
    )
    parser.add_argument("--precision", choices=get_args(Precision), default="tf32", help="default: tf32")
    parser.add_argument("--steps", type=int, default=16, help="default: 16")
    parser.add_argument(
        "--coefficients", default="polar_express", metavar="NAME", help="default: polar_express"
    )
    parser.add_argument(
        "--condition", type=float, default=1e3, help="of the first table's test matrix (default: 1000)"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    result = newton_schulz(
        rows=arguments.rows,
        columns=arguments.columns,
        precision=arguments.precision,
        steps=arguments.steps,
        coefficients=arguments.coefficients,
        condition=arguments.condition,
    )
    if arguments.json:
        print_json(result.to_json())
    else:
        print_newton_schulz(Console(), result)
    return 0
