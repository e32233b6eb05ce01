"""Show the measurements of Newton-Schulz on the terminal."""

from rich.console import Console

from twinrun.formats.newton_schulz import NewtonSchulz
from twinrun.report.terminal import print_line, print_table

_PRECISIONS = {
    "tf32": "TF32 matmuls, emulated by rounding their inputs to 10 mantissa bits",
    "fp32": "fp32 matmuls",
    "bf16": "bf16 matmuls that accumulate in fp32, which is Megatron's default",
}


def print_newton_schulz(console: Console, result: NewtonSchulz) -> None:
    options, (q, k, v) = result.options, result.rows
    for line in (
        f"Muon of {result.code}: {options['num_ns_steps']} steps of {options['coefficient_type']}, "
        f"{options['scale_mode']} scale, extra scale factor {options['extra_scale_factor']}.",
        f"Precision: {_PRECISIONS[result.precision]}.",
        f"Test matrix: {q + k + v} x {result.columns} (q {q} rows, k {k}, v {v}), with {result.test_matrix}.",
    ):
        print_line(console, line)
    console.print()
    print_line(console, f"Split against whole, at condition number {result.condition:g}", "bold")
    differences = ([rows, f"{size:.3f}"] for rows, size in result.split_against_whole.items())
    print_table(console, ["rows", "relative difference"], differences)
    console.print()
    print_line(console, f"Amplification of a relative change of {result.change:g}", "bold")
    factors = ([f"{row.condition:,.0f}", f"{row.factor:,.0f}"] for row in result.amplification)
    print_table(console, ["condition number", "amplification"], factors)
