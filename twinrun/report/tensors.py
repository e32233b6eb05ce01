"""Show the JSON of an audit or of a diff."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from twinrun.analysis.tensors.names import grouped
from twinrun.report.terminal import print_line, print_table
from twinrun.wording import plural

Json = Mapping[str, Any]

_MOST_PARAMETERS = 24


def print_audit(console: Console, result: Json, *, brief: bool = False) -> None:
    """`brief` leaves out the notes and what was not checked, unless that is everything."""
    title = f"Audit of {result['candidate']} against {result['baseline']}"
    findings, compared = result["findings"], plural(result["parameters_compared"], "parameter")
    if not result["parameters_compared"]:
        print_line(console, f"{title}: not done", "yellow")
    elif findings:
        differing = len({name for finding in findings for name in finding["parameters"]})
        print_line(console, f"{title}: another update rule for {differing} of {compared}", "bold red")
        _print_rules(console, result)
    else:
        print_line(console, f"{title}: no findings in the update rules of {compared}", "bold")
        print_line(console, "That does not show that the arms train alike.")
    for record in result["records"]:
        more = f" (and {record['count'] - 1} like it)" if record["count"] > 1 else ""
        print_line(
            console, f"Megatron's {record['level']} in {result[record['arm']]}: {record['message']}{more}"
        )
    if not brief:
        for note in result["notes"]:
            print_line(console, note)
    if not brief or not result["parameters_compared"]:
        _print_not_checked(console, result["not_checked"])


def _print_rules(console: Console, result: Json) -> None:
    # A name has a line of its own, since a narrow column would break it in two.
    by_parameter: dict[str, list[list[str]]] = {}
    for each in result["findings"]:
        by_parameter.setdefault(each["parameter"], []).append(
            [each["rule"], each["baseline"], each["candidate"]]
        )
    alike: dict[str, list[str]] = {}
    for name, rules in by_parameter.items():
        alike.setdefault(repr(sorted(rules)), []).append(name)
    for names in alike.values():
        console.print()
        for name in names:
            print_line(console, name, "bold")
        print_table(
            console, ["rule", result["baseline"], result["candidate"]], sorted(by_parameter[names[0]])
        )
    console.print()


def print_diff(console: Console, result: Json) -> None:
    title = f"{result['candidate']} against {result['baseline']}"
    if result["stage"]:
        print_line(console, f"{title}: the first stage that differs is {result['stage']}", "bold red")
    else:
        print_line(console, f"{title}: no findings", "bold")
        print_line(console, "That does not show that the arms train alike.")
    print_line(console, result["method"], "dim")
    _print_shrunken(console, result)
    console.print()
    print_table(console, ["stage", "tensors", "outcome"], map(_stage_row, result["stages"]))
    _print_findings(console, result["findings"])
    if result["following"]:
        _print_following(console, result["following"])
    console.print()
    _print_not_checked(console, result["not_checked"])


def _print_shrunken(console: Console, result: Json) -> None:
    for each in result.get("shrunken", ()):
        print_line(console, f"Shrunk to {each['layout']}: {each['changes']}", "dim")


def _print_not_checked(console: Console, gaps: Sequence[str]) -> None:
    print_line(console, "Not checked:", "bold")
    for gap in gaps:
        print_line(console, f"- {gap}")


def _print_following(console: Console, names: Sequence[str]) -> None:
    console.print()
    print_line(
        console, f"These differ too, and may only follow from that: {', '.join(grouped(names))}", "dim"
    )


def _stage_row(stage: Json) -> list[object]:
    rest = stage["tensors"] - stage["differing"] - stage["bitwise_equal"]
    if stage["bitwise_equal"] == stage["tensors"]:
        return [stage["stage"], stage["tensors"], "bitwise equal"]
    largest, tolerance = _size(stage["largest_within_tolerance"]), _size(stage["largest_tolerance"])
    within = f"largest {largest}, tolerance up to {tolerance}"
    counts = {
        "differ": stage["differing"],
        "bitwise equal": stage["bitwise_equal"],
        f"within tolerance ({within})": rest,
    }
    return [
        stage["stage"],
        stage["tensors"],
        ", ".join(f"{count} {what}" for what, count in counts.items() if count > 0),
    ]


def _print_findings(console: Console, findings: Sequence[Json]) -> None:
    by_parameter: dict[str, list[Json]] = {}
    for finding in findings:
        by_parameter.setdefault(finding["parameter"], []).append(finding)
    if by_parameter:
        console.print()
    for parameter, own in list(by_parameter.items())[:_MOST_PARAMETERS]:
        print_line(console, parameter, "bold")
        # A tensor's own finding comes first, and those of its blocks follow it.
        starts = [index for index, each in enumerate(own) if "step" in each]
        for start, end in itertools.pairwise([*starts, len(own)]):
            _print_tensor(console, own[start], own[start + 1 : end])
    if (more := len(by_parameter) - _MOST_PARAMETERS) > 0:
        print_line(console, f"and {more} more, which --json lists")


def _print_tensor(console: Console, tensor: Json, blocks: Sequence[Json]) -> None:
    part, step = tensor["block"] or "", f" at step {tensor['step']}" if tensor["step"] else ""
    size = f"{_size(tensor['relative_difference'])}{step} (tolerance {_size(tensor['tolerance'])})"
    print_line(console, f"  {f'{part} differs'.strip()} by {size}")
    if blocks:
        sizes = (
            f"{each['block'].removeprefix(part).strip()} {_size(each['relative_difference'])}"
            for each in blocks
        )
        print_line(console, f"  by block: {', '.join(sizes)}")
    if tensor["signature"]:
        print_line(console, f"  {tensor['signature']}", "yellow")


def _size(number: float | None) -> str:
    if number is None:
        return "an unbounded amount"
    return f"{100 * number:.3g} %" if 1e-3 <= number < 9.99 else f"{number:.2g}"
