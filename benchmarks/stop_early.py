"""`stop_early=true`: its false alarms over all looks, its cost in power, and the study's fault and its fix.

The peer is the same comparison with no early look.
"""

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import verdicts
from simulations import NO_MARGIN, SD, curve

from twinrun import Run
from twinrun.analysis.comparing.calibration import splits_of
from twinrun.analysis.comparing.early import early_stop, early_windows, needs_another_pair
from twinrun.analysis.comparing.family import holm
from twinrun.analysis.comparing.procedure import measured
from twinrun.analysis.comparing.rules import DIFFERENT
from twinrun.analysis.stats.looks import Looks
from twinrun.formats.results import EarlyStop
from twinrun.launch.plan.early_looks import EARLY_LOOKS

STEPS = np.arange(1.0, 201)
STRETCHES = np.searchsorted([5, 10, 20, 40, 100], STEPS)
"""Each early window is one, then comes the middle, and the last is the window of the end."""

Pair = tuple[list[Run], list[Run]]


def is_logged(window: str, pair: Pair) -> bool:
    start, end = map(int, window.split(":"))
    shared = functools.reduce(np.intersect1d, (run.steps for arm in pair for run in arm))
    return bool(np.any((start <= shared) & (shared <= end)))


def judged(pairs: Sequence[Pair], *, early: bool, first: int | None = None, **settings: Any) -> list[str]:
    """The verdicts of one launch. With `first`, runs are added from that many an arm."""
    stopped: dict[int, str] = {}
    most, settings = len(pairs[0][0]), settings | {"described": False}
    at_a_look = {key: value for key, value in settings.items() if key != "floor"}
    for look in EARLY_LOOKS if early else ():
        due = [index for index in range(len(pairs)) if index not in stopped]
        for index in due:
            steps = pairs[index][0][0].steps
            # Public logs are sparse, so the look is at the last point that they have by then.
            step = int(steps[steps <= look.fraction * steps[-1]].max(initial=0))
            if step > 0 and all(step in run.steps for arm in pairs[index] for run in arm):
                cut = [[verdicts.up_to(run, step) for run in arm] for arm in pairs[index]]
                windows = early_windows(0, step, is_first=look == EARLY_LOOKS[0])
                logged = [window for window in windows if is_logged(window, pairs[index])]
                counts = range(1, most + 1) if first == 1 else [first or most]
                level = look.level / len(due) / len(counts) / max(1, len(logged))
                at_the_look = EarlyStop(step=step, last_step=0, level=level)
                for runs in counts:
                    compared = [
                        measured(
                            cut[0][:runs], cut[1][:runs], window=window, early_look=at_the_look, **at_a_look
                        )
                        for window in logged
                    ]
                    if stop := early_stop(compared):
                        stopped[index] = stop.verdict
                    if stop or not needs_another_pair(compared):
                        break
    rest = [pair for index, pair in enumerate(pairs) if index not in stopped]
    looks = Looks(first and most, first == 1, sum(look.level for look in EARLY_LOOKS) * early)
    for runs in range(first or most, most + 1):
        alone = [measured(ours[:runs], theirs[:runs], looks=looks, **settings) for ours, theirs in rest]
        family = holm(alone, stopped=len(stopped))
        if not any(comparison.wants_more_runs for comparison in family):
            break
    return [*stopped.values(), *(comparison.verdict for comparison in family)]


def alarmed(found: Sequence[str]) -> bool:
    return any(verdict in (*DIFFERENT, "diverged") for verdict in found)


def arm(random: np.random.Generator, runs: int, late: float = 0.0, seeds: Any = 0.0) -> list[Run]:
    """Each stretch has noise of its own, so each look is a new chance of a false alarm: the worst case."""
    offsets = SD * random.normal(size=(runs, 6))[:, STRETCHES] + late * (STRETCHES == 5) + seeds
    return [Run.from_arrays(STEPS, curve(10 * STEPS) * np.exp(offset)) for offset in offsets]


def simulated(trials: int) -> Iterator[str]:
    random = np.random.default_rng(0)

    def row(label: str, draw: Callable[[], list[Pair]], counts: Any = alarmed, **settings: Any) -> str:
        settings.setdefault("margin_pct", NO_MARGIN)
        launches = (draw() for _ in range(trials))
        found = [
            [counts(judged(launch, early=early, **settings)) for early in (True, False)]
            for launch in launches
        ]
        return f"| {label} | {' | '.join(f'{rate:.1f}' for rate in 100 * np.mean(found, axis=0))} |"

    def plain(runs: int, late: float = 0.0) -> Callable[[], list[Pair]]:
        return lambda: [(arm(random, runs), arm(random, runs, late))]

    def paired() -> list[Pair]:
        seeds = 20 * SD * random.normal(size=(3, 1))
        return [(arm(random, 3, seeds=seeds), arm(random, 3, seeds=seeds))]

    def twins() -> list[Pair]:
        """Their offset is 0.78 of their scatter, which gives the 1 % of alarms that one pair is charged."""
        batches, grown = random.normal(0, 0.02, STEPS.size), STEPS > 1
        scatters = (batches + grown * random.normal(0, SD / 0.78, STEPS.size) for _ in range(6))
        runs = [
            dataclasses.replace(run, values=np.exp(scatter) * np.where(grown, run.values, curve(10)))
            for run, scatter in zip(arm(random, 6), scatters, strict=True)
        ]
        return [(runs[:3], runs[3:])]

    def sweep() -> list[Pair]:
        baseline = arm(random, 3)
        return [(baseline, arm(random, 3)) for _ in range(3)]

    yield row("False alarms, 3v3", plain(3))
    yield row("False alarms, 3 pairs of seeds", paired, paired=True)
    yield row("False alarms, adding runs from 2 to 4 an arm", plain(4), first=2)
    yield row("False alarms, twins, adding runs from 1 to 3 an arm", twins, first=1)
    yield row("Any false alarm among 3 candidates with one baseline", sweep)
    yield row(
        "Power at 3v3 for 3 sd, in the second half only", plain(3, 3 * SD), lambda found: "worse" in found
    )
    for label, late in (("equal arms", 0.0), ("arms that end at the margin", math.log1p(4 * SD))):
        yield row(
            f"`equivalent` within 4 sd at 3v3, for {label}",
            plain(3, late),
            lambda found: "equivalent" in found,
            margin_pct=400 * SD,
        )


def public(data: Path, splits: int) -> Iterator[str]:
    sets = verdicts.load(data)
    for size, with_floor in ((2, False), (3, False), (2, True)):
        rates = []
        for seed, reruns in verdicts.usable(sets, size, with_floor):
            settings = {"margin_pct": NO_MARGIN, "floor": reruns.floor if with_floor else None}
            launches = (
                [tuple(reruns.arms(*split, 0))]
                for split in splits_of(range(len(reruns.runs)), size, splits, seed)
            )
            found = [
                [judged(launch, early=early, **settings) for early in (True, False)] for launch in launches
            ]
            rates.append(
                np.mean([[*map(alarmed, both), both[0][0] in ("higher", "lower")] for both in found], axis=0)
            )
        ours, plain, stops = 100 * np.mean(rates, axis=0)
        label = f"{len(rates)} public sets, {size}v{size}{' with a borrowed floor' * with_floor}"
        yield f"| False alarms, {label} | {ours:.1f} ({stops:.1f} at an early look) | {plain:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("simulated", "public"))
    parser.add_argument(
        "--data", type=Path, default=verdicts.DATA, help="holds replicates.csv and replicates/"
    )
    parser.add_argument("--trials", type=int, default=3000)
    parser.add_argument("--splits", type=int, default=40, help="for each set")
    arguments = parser.parse_args()

    def show(rows: Iterator[str]) -> None:
        for row in rows:
            print(row, flush=True)

    print("| In percent | `stop_early=true` | Without |\n|---|---|---|")
    if arguments.only in (None, "simulated"):
        show(simulated(arguments.trials))
    if arguments.only in (None, "public"):
        if (arguments.data / "replicates.csv").is_file():
            show(public(arguments.data, arguments.splits))
        else:
            print(f"Skipped: {arguments.data} holds no replicates.csv.")


if __name__ == "__main__":
    main()
