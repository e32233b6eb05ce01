"""`twinrun newton-schulz`: what Muon's orthogonalization does to a fused weight, and to rounding."""

import argparse
import math
from collections.abc import Mapping
from typing import Any

from rich.console import Console

from twinrun.cli._flags import add_json_argument, print_json
from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.launch.plan.planner import first_runs
from twinrun.processes.workers import Workers
from twinrun.report.terminal import print_line, print_table

MOST_VALUES = 50_000_000
MOST_STEPS = 100

_CONDITIONS = (1e1, 1e3, 1e6)
_CHANGE = 1e-7
_MEASURE_SECONDS = 6 * 3600
_PRECISIONS = {
    "tf32": "TF32 matmuls, emulated by rounding their inputs to 10 mantissa bits",
    "fp32": "fp32 matmuls",
    "bf16": "bf16 matmuls that accumulate in fp32, which is Megatron's default",
}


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
    parser.add_argument("--precision", choices=_PRECISIONS, default="tf32", help="default: tf32")
    parser.add_argument("--steps", type=int, default=16, help="default: 16")
    parser.add_argument(
        "--coefficients", default="polar_express", metavar="NAME", help="default: polar_express"
    )
    parser.add_argument(
        "--condition", type=float, default=1e3, help="of the first table's test matrix (default: 1000)"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    asked = {
        "rows": arguments.rows,
        "columns": arguments.columns,
        "precision": arguments.precision,
        "options": {
            "num_ns_steps": arguments.steps,
            "coefficient_type": arguments.coefficients,
            "scale_mode": "spectral",
            "extra_scale_factor": 0.2,
        },
        "condition": arguments.condition,
        "change": _CHANGE,
    }
    default, _ = first_runs(compose([]).shared)
    with Workers() as workers:
        target = "twinrun.harness.megatron.newton_schulz:measure"
        measured = workers.start(default, target, {**asked, "conditions": _CONDITIONS}).result(
            _MEASURE_SECONDS
        )
    test_matrix = "random singular vectors and log-spaced singular values"
    result = {"code": default.code.name, "test_matrix": test_matrix, **asked, **measured}
    if arguments.json:
        print_json(result)
    else:
        _print(Console(), result)
    return 0


def _check(arguments: argparse.Namespace) -> None:
    if min(*arguments.rows, arguments.columns) < 1 or sum(arguments.rows) * arguments.columns > MOST_VALUES:
        raise InputError(f"--rows and --columns must be 1 or more, and make at most {MOST_VALUES:,} values.")
    if not 1 <= arguments.steps <= MOST_STEPS:
        raise InputError(f"--steps must be between 1 and {MOST_STEPS}.")
    if not 1 <= arguments.condition < math.inf:
        raise InputError("--condition must be a finite number of 1 or more.")


def _print(console: Console, result: Mapping[str, Any]) -> None:
    options, (q, k, v) = result["options"], result["rows"]
    for line in (
        f"Muon of {result['code']}: {options['num_ns_steps']} steps of {options['coefficient_type']}, "
        f"{options['scale_mode']} scale, extra scale factor {options['extra_scale_factor']}.",
        f"Precision: {_PRECISIONS[result['precision']]}.",
        f"Test matrix: {q + k + v} x {result['columns']} (q {q} rows, k {k}, v {v}), "
        f"with {result['test_matrix']}.",
    ):
        print_line(console, line)
    console.print()
    print_line(console, f"Split against whole, at condition number {result['condition']:g}", "bold")
    differences = ([rows, f"{size:.3f}"] for rows, size in result["split_against_whole"].items())
    print_table(console, ["rows", "relative difference"], differences)
    console.print()
    print_line(console, f"Amplification of a relative change of {result['change']:g}", "bold")
    factors = ([f"{each['condition']:,.0f}", f"{each['factor']:,.0f}"] for each in result["amplification"])
    print_table(console, ["condition number", "amplification"], factors)
