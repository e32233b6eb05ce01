"""False alarms and power of the verdict from one pair: on public twins from GPUs, and on small models.

No pair has an intended difference, so each `better` or `worse` is a false alarm.
"""

import argparse
import csv
import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

import twinrun
from twinrun import Run

TWINS = Path(__file__).resolve().parents[2] / "shared" / "data" / "twins-losses.csv"
SHIFT = math.log1p(0.00173)
ALARMS = ("better", "worse")
Pair = tuple[Run, Run]


def public_pairs(*, long: bool) -> list[Pair]:
    rows = defaultdict(list)
    with TWINS.open(newline="") as file:
        for row in csv.DictReader(file):
            rows[row["pair"]].append([float(row[key]) for key in ("step", "before", "after")])
    tables = [np.transpose(table) for table in rows.values() if (table[-1][0] > 1000) == long]
    return [(Run.from_arrays(steps, old), Run.from_arrays(steps, new)) for steps, old, new in tables]


def shifted(pair: Pair) -> Pair:
    """Add the study's effect, which grows in over the first tenth."""
    before, after = pair
    grown = (10 * (after.steps - after.steps[0]) / np.ptp(after.steps)).clip(max=1)
    return before, dataclasses.replace(after, values=after.values * np.exp(SHIFT * grown))


def means_of(points: int) -> Callable[[Run], Run]:
    """Keep the first loss, so that the runs still pass for twins, and say nothing of the averaging."""

    def average(run: Run) -> Run:
        size = (run.steps.size - 1) // points * points
        means = run.values[1 : 1 + size].reshape(-1, points).mean(axis=1)
        return Run.from_arrays(run.steps[: 1 + size : points], [run.values[0], *means])

    return average


def moving_average(keep: float) -> Callable[[Run], Run]:
    return lambda run: Run.from_arrays(
        run.steps, lfilter([1 - keep], [1, -keep], run.values, zi=[keep * run.values[0]])[0]
    )


def count(pairs: Iterable[Pair], verdicts: Collection[str]) -> int:
    return sum(twinrun.compare([ours], [theirs]).verdict in verdicts for ours, theirs in pairs)


def row(label: str, pairs: list[Pair]) -> str:
    results = [twinrun.compare([ours], [theirs]) for ours, theirs in pairs]
    alarms = Counter(result.evidence.noise_from for result in results if result.verdict in ALARMS)
    cells = [
        len(pairs),
        sum(result.evidence.noise_from == "scatter" for result in results),
        alarms["scatter"],
        alarms["public"],
        sum(result.verdict == "equivalent" for result in results),
        count(map(shifted, pairs), ["worse"]),
    ]
    return f"| {label} | {' | '.join(map(str, cells))} |"


def small_pairs(curves: dict[str, np.ndarray], metric: str, places: list[tuple[int, int]]) -> list[Pair]:
    tables = [table for name, table in curves.items() if name.startswith(metric)]
    return [
        tuple(
            Run.from_arrays(1 + np.arange(table.shape[1]), table[at], metric=f"{metric} loss") for at in place
        )
        for table in tables
        for place in places
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curves", type=Path, help="an .npz file that keeps the small models' curves")
    kept = parser.parse_args().curves
    print(
        "| Pairs | Number | In reach | Alarms by scatter | By public noise | `equivalent` | 0.173 % called |"
    )
    print("|---|---|---|---|---|---|---|")
    changes = {f"means of {points}": means_of(points) for points in (2, 5, 10)}
    changes |= {f"moving average of {keep}": moving_average(keep) for keep in (0.3, 0.6, 0.9)}
    if TWINS.is_file():
        print(row("GPUs, 50 to 100 steps", public_pairs(long=False)))
        print(row("GPUs, 2,000 steps", long := public_pairs(long=True)))
        for label, change in changes.items():
            print(row(f"The same, {label}", [(change(ours), change(theirs)) for ours, theirs in long]))
    else:
        print(f"Skipped: there is no {TWINS}.")

    import _small_models

    curves = dict(np.load(kept)) if kept and kept.exists() else _small_models.train_all()
    if kept:
        np.savez(kept, **curves)
    nudged = range(_small_models.NUDGED)
    others = range(len(nudged), len(nudged) + _small_models.OTHER_WEIGHTS)
    among = list(itertools.combinations(nudged, 2))
    print(row("Small models, nudged", twins := small_pairs(curves, "training", among)))
    for label, change in changes.items():
        print(row(f"The same, {label}", [(change(ours), change(theirs)) for ours, theirs in twins]))
    print(row("Their validation losses", small_pairs(curves, "validation", among)))
    print(row("From other weights", small_pairs(curves, "training", [*itertools.product(nudged, others)])))


if __name__ == "__main__":
    main()
