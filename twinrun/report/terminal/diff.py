"""Show a diff on the terminal."""

import itertools
from collections.abc import Sequence

from rich.console import Console

from twinrun.formats.diff import Diff, Finding, StageSummary
from twinrun.formats.tensor_names import grouped
from twinrun.report.terminal import print_line, print_table
from twinrun.report.terminal.audit import print_not_checked
from twinrun.wording import versions_in_words

_MOST_PARAMETERS = 24
NO_PROOF = "That does not show that the arms train alike."


def print_diff(console: Console, result: Diff) -> None:
    print_line(console, headline(result), "bold red" if result.stage else "bold")
    if not result.stage:
        print_line(console, NO_PROOF)
    print_findings(console, result.findings)
    if result.following:
        print_line(console, following(result), "dim")
    if result.reproduce:
        console.print()
        print_line(console, f"Reproduce it: {result.reproduce}")
    console.print()
    print_table(console, ["stage", "tensors", "outcome"], map(stage_row, result.stages))
    console.print()
    for line in method(result):
        print_line(console, line, "dim")
    console.print()
    print_not_checked(console, result.not_checked)


def headline(result: Diff) -> str:
    outcome = f"the first stage that differs is {result.stage}" if result.stage else "no findings"
    if result.findings and result.findings[0].cause:
        outcome += f", and the cause is {result.findings[0].cause}"
    if result.incomplete:
        outcome = "no answer, since not all could be compared. The rest has no findings"
    return f"{result.candidate} against {result.baseline}: {outcome}"


def following(result: Diff) -> str:
    return f"These differ too, perhaps only as a result: {', '.join(grouped(result.following))}"


def method(result: Diff) -> list[str]:
    return [
        *[f"The arms' packages differ: {versions_in_words(result.packages)}."] * bool(result.packages),
        *result.method.splitlines(),
        *(f"Shrunk to {shrunken.layout}: {shrunken.changes}" for shrunken in result.shrunken),
    ]


def stage_row(stage: StageSummary) -> list[object]:
    rest = stage.tensors - stage.differing - stage.bitwise_equal
    if stage.bitwise_equal == stage.tensors:
        return [stage.stage, stage.tensors, "bitwise equal"]
    largest, tolerance = size_in_words(stage.largest_within_tolerance), size_in_words(stage.largest_tolerance)
    within = f"largest {largest}, tolerance up to {tolerance}"
    counts = {
        "differ": stage.differing,
        "bitwise equal": stage.bitwise_equal,
        f"within tolerance ({within})": rest,
    }
    return [
        stage.stage,
        stage.tensors,
        ", ".join(f"{count} {what}" for what, count in counts.items() if count > 0),
    ]


def print_findings(console: Console, findings: Sequence[Finding]) -> None:
    by_parameter: dict[str, list[Finding]] = {}
    for finding in findings:
        by_parameter.setdefault(finding.parameter, []).append(finding)
    if by_parameter:
        console.print()
    for parameter, parameter_findings in list(by_parameter.items())[:_MOST_PARAMETERS]:
        print_line(console, parameter, "bold")
        # A tensor's own finding comes first, and those of its blocks follow it.
        starts = [index for index, listed in enumerate(parameter_findings) if not listed.is_block]
        for start, end in itertools.pairwise([*starts, len(parameter_findings)]):
            _print_tensor(console, parameter_findings[start], parameter_findings[start + 1 : end])
    if (more := len(by_parameter) - _MOST_PARAMETERS) > 0:
        print_line(console, f"and {more} more, which --json lists")


def _print_tensor(console: Console, tensor: Finding, blocks: Sequence[Finding]) -> None:
    part, step = tensor.block or "", f" at step {tensor.step}" if tensor.step else ""
    size = (
        f" by {size_in_words(tensor.relative_difference)}{step} (tolerance {size_in_words(tensor.tolerance)})"
    )
    # What is not a tensor, such as a batch, has only its words.
    is_sized = tensor.tolerance or tensor.relative_difference is not None or not tensor.signature
    subject = "its token weights differ" if tensor.cause == "token weights" else f"{part} differs".strip()
    print_line(console, f"  {subject}{size if is_sized else step}")
    if blocks:
        sizes = (
            f"{str(finding.block).removeprefix(part).strip()} {size_in_words(finding.relative_difference)}"
            for finding in blocks
        )
        print_line(console, f"  by block: {', '.join(sizes)}")
    if tensor.signature:
        print_line(console, f"  {tensor.signature}", "yellow")


def size_in_words(number: float | None) -> str:
    if number is None:
        return "an unbounded amount"
    return f"{100 * number:.3g} %" if 1e-3 <= number < 9.99 else f"{number:.2g}"
