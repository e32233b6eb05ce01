"""Which verdicts and gate results a change to the rules moves, on seeded comparisons and public reruns.

Run it with `--save FILE` before the change and with `--against FILE` after it.
"""

import argparse
import dataclasses
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import verdicts

import twinrun
from twinrun import Run

GATES = ("equivalent", "not-worse", "no-regression")
STEPS = np.arange(1.0, 201)
EFFECTS = {
    "none": 0 * STEPS,
    "+0.3 %": 0.003 * (STEPS / 20).clip(max=1) * (STEPS > 1),
    "+3 %": 0.03 * (STEPS / 20).clip(max=1) * (STEPS > 1),
    "-1 %": -0.01 * (STEPS / 20).clip(max=1) * (STEPS > 1),
    "+15 % late": 0.14 * (STEPS > 180),
}
Case = tuple[str, list[Run], list[Run], dict[str, Any]]


def seeded_cases(count: int) -> Iterator[Case]:
    for seed in range(count):
        random = np.random.default_rng(seed)
        kind = random.choice(["twins", "other seeds", "deterministic", "validation"])
        sizes = [(1, 1), (2, 2), (3, 3), (3, 1), (5, 5)][random.integers(5)]
        effect = random.choice(["none", "none", *EFFECTS])
        flaw = random.choice(["none"] * 5 + ["one stray run", "cut short", "stalled"])
        sd, batches = random.choice([5e-5, 3e-4, 2e-3]), random.normal(0, 0.02, STEPS.size)
        baseline = _arm(random, kind, sizes[0], sd, batches)
        candidate = [_shifted(run, EFFECTS[effect]) for run in _arm(random, kind, sizes[1], sd, batches)]
        candidate[0] = _flawed(candidate[0], flaw)
        runs = "one pair" if sizes == (1, 1) else "replicates"
        yield f"{kind}, {runs}, effect {effect}, flaw {flaw}", baseline, candidate, {}


def _arm(random: np.random.Generator, kind: str, size: int, sd: float, batches: np.ndarray) -> list[Run]:
    def run() -> Run:
        noise = sd * (random.normal() + 2 * random.normal(size=STEPS.size))
        if kind == "other seeds":
            noise += random.normal(0, 0.02, STEPS.size)
        else:
            noise = noise * (STEPS / 20).clip(max=1) ** 2 + batches * (kind != "validation")
        metric = "val_loss" if kind == "validation" else "loss"
        return Run.from_arrays(STEPS, (2 + 8 * STEPS**-0.35) * np.exp(noise), metric=metric)

    first = run()
    return [
        first,
        *(dataclasses.replace(first) if kind == "deterministic" else run() for _ in range(size - 1)),
    ]


def _shifted(run: Run, shift: np.ndarray | float) -> Run:
    return dataclasses.replace(run, values=run.values * np.exp(shift))


def _flawed(run: Run, flaw: str) -> Run:
    if flaw == "cut short":
        return dataclasses.replace(verdicts.up_to(run, 197), planned_steps=200)
    if flaw == "stalled":
        return dataclasses.replace(run, values=run.values[np.arange(STEPS.size).clip(max=180)])
    return _shifted(run, 0.05 * (STEPS > 5) * (flaw == "one stray run"))


def public_cases(splits: int) -> Iterator[Case]:
    if not (verdicts.DATA / "replicates.csv").is_file():
        print(f"The public reruns are skipped: they are not at {verdicts.DATA}.")
        return
    sets = verdicts.load()
    for size in (1, 2, 3):
        for seed, reruns in verdicts.usable(sets, size, with_floor=False):
            random = np.random.default_rng(seed)
            for _ in range(splits):
                order = random.permutation(len(reruns.runs))
                first, second = order[:size], order[size : 2 * size]
                name = f"public {size}v{size}"
                yield f"{name}, equal", *reruns.arms(first, second, 0), {}
                yield f"{name}, 3 sd", *reruns.arms(first, second, verdicts.SHIFT_SDS * reruns.sd), {}


def outcome(baseline: list[Run], candidate: list[Run], options: dict[str, Any]) -> list[str]:
    """The verdict, and then the gates that it passes."""
    try:
        result = twinrun.compare(baseline, candidate, **options)
    except twinrun.InputError:
        return ["refused"]
    return [result.verdict, *(gate for gate in GATES if result.meets(gate))]


def print_rates(label: str, outcomes: list[tuple[str, list[str]]]) -> None:
    for kind in dict.fromkeys(kind for kind, _ in outcomes if kind.startswith("public")):
        of_kind = [found for other, found in outcomes if other == kind]
        rates = {"differs": np.mean([found[0] in ("better", "worse") for found in of_kind])}
        rates |= {gate: np.mean([gate in found[1:] for found in of_kind]) for gate in GATES}
        print(f"{label}, {kind}: " + ", ".join(f"{name} {100 * rate:.1f} %" for name, rate in rates.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, metavar="FILE")
    parser.add_argument("--against", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    outcomes = [(kind, outcome(*case)) for kind, *case in (*seeded_cases(3000), *public_cases(10))]
    if arguments.save:
        arguments.save.write_text(json.dumps(outcomes))
    if arguments.against:
        before = json.loads(arguments.against.read_text())
        changes = Counter(
            f"{kind}: {' '.join(old)} -> {' '.join(new)}"
            for (kind, old), (_, new) in zip(before, outcomes, strict=True)
            if old != new
        )
        for change, count in sorted(changes.items()):
            print(f"{count:5} {change}")
        print(f"{changes.total():,} of {len(outcomes):,} changed.")
        print_rates("Before", before)
    print_rates("Now", outcomes)


if __name__ == "__main__":
    main()
