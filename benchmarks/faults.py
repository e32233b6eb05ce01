"""What `twinrun diff` finds in real faults, in planted ones, and in harmless changes.

Prints the figures of docs/evidence.md. A row's time leaves out Megatron's import, which rows share.
"""

import argparse
import math
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil

from twinrun.errors import TwinrunError
from twinrun.formats.diff import Diff
from twinrun.formats.tensor_names import grouped
from twinrun.processes.workers import Workers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import _fixed_faults
import planted_faults
from planted_faults import Case

PARTS = ("known", "blind", "planted", "harmless")
FIXED_TOLERANCES = (1e-5, 1e-3, 1e-2, 5e-2)
LONGEST_CELL = 200

Run = Callable[..., Diff | str]
"""Takes a case and more overrides. Gives a result, or why there is none."""


def cpu_seconds() -> float:
    """Of this process and of all that it has started."""
    family = [psutil.Process(), *psutil.Process().children()]
    return sum(sum(process.cpu_times()[:4]) for process in family)


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(str(cell)[:LONGEST_CELL] for cell in cells)} |", flush=True)


def described(result: Diff | str) -> str:
    if isinstance(result, str):
        return f"no answer: {result}"
    if not result.findings:
        return "no findings"
    first = result.findings[0]
    size = f"{first.relative_difference or math.inf:.3g} against {first.tolerance:.2g} at step {first.step}"
    return f"{result.stage}, {size}, {first.signature}: {', '.join(grouped(result.parameters))}"


def is_found(case: Case, result: Diff | str) -> bool:
    if isinstance(result, str) or result.stage not in str(case.stage).split("|"):
        return False
    return any(re.search(case.guilty, name) for name in result.parameters)


def print_fixed(faults: list[_fixed_faults.Fixed], run: Run) -> None:
    """A fault counts only if the same arms without it have no finding."""
    score = 0
    print_row("Fault", "Counts", "Answer", "Control", "CPU s")
    for fault in faults:
        cpu, case = cpu_seconds(), fault.faulty()
        result, control = run(case), described(run(fault.control()))
        score += (counts := is_found(case, result) and control == "no findings")
        print_row(case.kind, counts, described(result), control, f"{cpu_seconds() - cpu:.0f}")
    print(f"{score} of {len(faults)} found at their stage, with a clean control")


def print_planted(cases: list[Case], run: Run) -> list[Diff]:
    results = []
    print_row("Fault", "Found", "Innocent names", "Signature as expected", "Answer", "CPU s")
    for case in cases:
        cpu, result = cpu_seconds(), run(case)
        checks = ["", ""]
        if isinstance(result, Diff):
            results.append(result)
            checks = [
                str(len(case.innocent(result))),
                str(case.signature in planted_faults.signatures(result)),
            ]
        print_row(case.kind, is_found(case, result), *checks, described(result), f"{cpu_seconds() - cpu:.0f}")
    return results


def print_harmless(cases: list[Case], run: Run, seeds: range) -> list[Diff]:
    """Seed by seed, so that a benchmark which is cut short has still tried every change."""
    results: dict[str, list[Diff]] = {case.kind: [] for case in cases}
    for seed in seeds:
        for case in cases:
            result = run(case, f"seed={seed}")
            results[case.kind] += [result] if isinstance(result, Diff) else []
            if described(result) != "no findings":
                print(f"{case.kind}, seed {seed}: {described(result)}", flush=True)
        print(f"Up to seed {seed}:")
        print_row("Change", "Seeds with a finding", "Largest forward tolerance", "Largest gradient tolerance")
        for kind, kind_results in results.items():
            alarms = f"{sum(bool(result.findings) for result in kind_results)} of {len(kind_results)}"
            print_row(
                kind,
                alarms,
                *(f"{largest_tolerance(kind_results, stage):.2g}" for stage in ("forward", "gradient")),
            )
    return [result for of_kind in results.values() for result in of_kind]


def largest_tolerance(results: list[Diff], stage: str) -> float:
    sizes = [
        checked.largest_tolerance for result in results for checked in result.stages if checked.stage == stage
    ]
    return max((math.inf if size is None else size for size in sizes), default=0)


def largest_difference(result: Diff) -> float:
    sizes = [finding.relative_difference for finding in result.findings]
    # Two draws of the initial weights differ by design.
    sizes += [stage.largest_within_tolerance for stage in result.stages if stage.stage != "init"]
    return max(math.inf if size is None else size for size in sizes)


def print_beside_peer(faulty: list[Diff], harmless: list[Diff]) -> None:
    """The peer holds the same tensors to one relative tolerance."""
    print_row("Tolerance", "Planted faults flagged", "Harmless runs flagged")
    print_row(
        "twinrun's",
        *(f"{sum(bool(result.findings) for result in kind)} of {len(kind)}" for kind in (faulty, harmless)),
    )
    for tolerance in FIXED_TOLERANCES:
        flagged = [
            sum(largest_difference(result) > tolerance for result in kind) for kind in (faulty, harmless)
        ]
        print_row(f"Peer: {tolerance:g} for every tensor", *flagged)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows whose names match")
    parser.add_argument("--seeds", nargs=2, type=int, default=(11, 20), metavar=("FIRST", "LAST"))
    arguments = parser.parse_args()

    def chosen(cases: list[Case]) -> list[Case]:
        return [case for case in cases if re.search(arguments.only, case.kind)]

    with tempfile.TemporaryDirectory() as folder, Workers() as workers:
        copy = planted_faults.plant(Path(folder), _fixed_faults.EDITS, _fixed_faults.SWAPS)

        def run(case: Case, *more: str) -> Diff | str:
            try:
                return case.run(workers, copy, *more)
            except TwinrunError as error:
                return str(error)

        faulty, harmless = [], []
        for part, faults in (("known", _fixed_faults.KNOWN), ("blind", _fixed_faults.BLIND)):
            if part in arguments.parts:
                print_fixed([fault for fault in faults if chosen([fault.faulty()])], run)
        if "planted" in arguments.parts:
            faulty = print_planted(chosen(planted_faults.RELEASED + planted_faults.PLANTED), run)
        if "harmless" in arguments.parts:
            seeds = range(arguments.seeds[0], arguments.seeds[1] + 1)
            harmless = print_harmless(chosen(planted_faults.HARMLESS), run, seeds)
    if faulty or harmless:
        print_beside_peer(faulty, harmless)


if __name__ == "__main__":
    main()
