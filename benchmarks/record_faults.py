"""What recordings of Megatron on real ranks find of the catalogue's faults, and flag of harmless changes.

Prints the figures of docs/evidence.md. Each pair is compared with two reruns, and without any.
"""

import argparse
import collections
import os
import re
import sys
import tempfile
from pathlib import Path

from twinrun.errors import TwinrunError
from twinrun.formats.diff import Diff
from twinrun.formats.tensor_names import grouped
from twinrun.processes.workers import Workers

TESTS = str(Path(__file__).parents[1] / "tests")
sys.path.insert(0, TESTS)
import planted_faults  # noqa: E402
from planted_faults import Case  # noqa: E402
from recorded_megatron import Recorder  # noqa: E402

RERUNS = (2, 0)
# Emulated layouts become two real ranks. With this padding, QKV has as many rows as it has at 32.
ON_TWO_RANKS = {"arm=gtp64": "arm=gtp2", "shards=32": "shards=2", "alignment=16": "alignment=256"}


def compare(recorder: Recorder, copy: Path, case: Case, *more: str) -> list[Diff | str]:
    words = case.overrides
    for emulated, real in ON_TWO_RANKS.items():
        words = words.replace(emulated, real)
    overrides = [*words.split(), *more, *[f"code.path={copy}"] * ("code=" not in words)]
    overrides += [f"+arm.flags.app-tag-run-name={case.edit}"] if case.edit else []
    try:
        return [recorder.compared(overrides, reruns) for reruns in RERUNS]
    except TwinrunError as error:
        return [f"no answer: {error}"] * len(RERUNS)


def described(result: Diff | str) -> str:
    if isinstance(result, str) or not result.findings:
        return result if isinstance(result, str) else "no findings"
    first, names = result.findings[0], ", ".join(grouped(result.parameters))
    size = f"{first.relative_difference or float('inf'):.3g} against {first.tolerance or 0:.2g}"
    return f"{result.stage} at step {first.step}, {size}, {first.signature}: {names}"[:200]


def is_found(case: Case, result: Diff | str) -> bool:
    is_at_stage = isinstance(result, Diff) and result.stage == case.stage
    return is_at_stage and any(
        re.search(case.guilty, name)
        for name in result.parameters + result.following * bool(result.findings[0].cause)
    )


def print_faults(recorder: Recorder, copy: Path, cases: list[Case]) -> None:
    found = collections.Counter()
    for case in cases:
        for reruns, result in zip(RERUNS, compare(recorder, copy, case), strict=True):
            found[reruns] += is_found(case, result)
            innocent = len(case.innocent(result)) if isinstance(result, Diff) else ""
            cells = [case.kind, f"{reruns} reruns", is_found(case, result), innocent, described(result)]
            print(*cells, sep=" | ", flush=True)
    for reruns in RERUNS:
        print(f"With {reruns} reruns: {found[reruns]} of {len(cases)} named at their stage")


def print_harmless(recorder: Recorder, copy: Path, cases: list[Case], seeds: range) -> None:
    """Half of the changes in each seed, in turn: the list has each in fp32 and then in bf16."""
    outcomes = {reruns: collections.Counter() for reruns in RERUNS}
    for seed in seeds:
        for case in cases[seed % 2 :: 2]:
            for reruns, result in zip(RERUNS, compare(recorder, copy, case, f"seed={seed}"), strict=True):
                is_clean = described(result) == "no findings"
                outcomes[reruns][
                    "clean" if is_clean else "flagged" if isinstance(result, Diff) else "failed"
                ] += 1
                if not is_clean:
                    print(f"{case.kind}, seed {seed}, {reruns} reruns: {described(result)}", flush=True)
        for reruns, counts in outcomes.items():
            print(f"Up to seed {seed}, with {reruns} reruns: {dict(counts)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["faults", "harmless"], default=["faults", "harmless"])
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows whose names match")
    parser.add_argument("--seeds", nargs=2, type=int, default=(11, 20), metavar=("FIRST", "LAST"))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the recordings there, and reuse them")
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [TESTS, os.environ.get("PYTHONPATH")]))
    faults = [
        case
        for case in planted_faults.RELEASED + planted_faults.PLANTED
        if case.stage in ("gradient", "clip", "update") and re.search(arguments.only, case.kind)
    ]
    harmless = [case for case in planted_faults.HARMLESS if re.search(arguments.only, case.kind)]
    with tempfile.TemporaryDirectory() as scratch, Workers() as workers:
        folder = (arguments.keep or Path(scratch)).resolve()
        copy = (
            folder / "planted" if (folder / "planted").exists() else planted_faults.plant(folder / "planted")
        )
        recorder = Recorder(workers, folder)
        if "faults" in arguments.parts:
            print_faults(recorder, copy, faults)
        if "harmless" in arguments.parts:
            print_harmless(recorder, copy, harmless, range(arguments.seeds[0], arguments.seeds[1] + 1))


if __name__ == "__main__":
    main()
