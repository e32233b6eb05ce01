"""What `twinrun diff` finds: in released Megatron, in planted faults, and in harmless changes.

Prints the tables of docs/find-the-tensor.md. A row's time leaves out Megatron's import, which rows share.
"""

import argparse
import math
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from twinrun.formats.tensor_names import grouped
from twinrun.processes.workers import Workers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import planted_faults

FIXED_TOLERANCES = (1e-5, 1e-3, 1e-2, 5e-2)

Results = list[dict[str, Any]]


def cpu_seconds() -> float:
    """Of this process and of all that it has started."""
    family = [psutil.Process(), *psutil.Process().children()]
    return sum(sum(process.cpu_times()[:4]) for process in family)


def print_faults(cases: list[planted_faults.Case], workers: Workers, copy: Path) -> Results:
    results = []
    print("| Fault | Expected | Found | Named | Innocent | Largest | Signature | Wall s | CPU s |")
    for case in cases:
        started, cpu = time.perf_counter(), cpu_seconds()
        results.append(result := case.run(workers, copy))
        sizes = [each.relative_difference or 0 for each in result.findings if not each.is_block]
        row = [
            case.kind,
            case.stage,
            result.stage or "missed",
            ", ".join(grouped(sorted(result.parameters))),
            len(case.innocent(result)),
            f"{max(sizes, default=0):.3g}",
            planted_faults.signatures(result).partition(" | ")[0],
            f"{time.perf_counter() - started:.0f}",
            f"{cpu_seconds() - cpu:.0f}",
        ]
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    return results


def print_harmless(cases: list[planted_faults.Case], workers: Workers, copy: Path, seeds: int) -> Results:
    every = []
    print("| Change | Seeds with a finding | Nearest to a tolerance | CPU s a seed |")
    for case in cases:
        cpu = cpu_seconds()
        results = [case.run(workers, copy, f"seed={seed}") for seed in range(1, seeds + 1)]
        alarms = sum(bool(result.findings) for result in results)
        nearest = max(stage.nearest_to_tolerance for result in results for stage in result.stages)
        print(
            f"| {case.kind} | {alarms} of {seeds} | {nearest:.0%} | {(cpu_seconds() - cpu) / seeds:.0f} |",
            flush=True,
        )
        every += results
    return every


def largest_difference(result: dict[str, Any]) -> float:
    sizes = [each.relative_difference for each in result.findings]
    sizes += [stage.largest_within_tolerance for stage in result.stages]
    return max(math.inf if size is None else size for size in sizes)


def print_beside_peer(faulty: Results, harmless: Results) -> None:
    """The peer holds the same tensors to one relative tolerance."""
    print("| Tolerance | Faults found | Harmless runs flagged |")
    counts = [f"{sum(bool(each.findings) for each in kind)} of {len(kind)}" for kind in (faulty, harmless)]
    print(f"| twinrun's, from reruns | {' | '.join(counts)} |")
    for tolerance in FIXED_TOLERANCES:
        flagged = [sum(largest_difference(each) > tolerance for each in kind) for kind in (faulty, harmless)]
        print(f"| Peer: {tolerance:g} for every tensor | {flagged[0]} | {flagged[1]} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows whose names match")
    parser.add_argument("--seeds", type=int, default=10, help="for each harmless change")
    arguments = parser.parse_args()

    def chosen(cases: list[planted_faults.Case]) -> list[planted_faults.Case]:
        return [case for case in cases if re.search(arguments.only, case.kind)]

    with tempfile.TemporaryDirectory() as folder, Workers() as workers:
        copy = planted_faults.plant(Path(folder))
        faulty = print_faults(chosen(planted_faults.RELEASED + planted_faults.PLANTED), workers, copy)
        harmless = print_harmless(chosen(planted_faults.HARMLESS), workers, copy, arguments.seeds)
    print_beside_peer(faulty, harmless)


if __name__ == "__main__":
    main()
