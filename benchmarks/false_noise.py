"""Wrong verdicts where the replicates' spread is not the noise, on seeded synthetic runs.

The arms never differ, except where a row says so. The peer is a pooled t-test on each run's mean log loss at
the steps that all runs have.
"""

import argparse
import dataclasses
import math
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import stats

import twinrun
from twinrun import Run
from twinrun.analysis.comparing.rules import DIFFERENT

SD = 5e-4
# With this margin nothing is `equivalent`, so a false alarm cannot hide inside it.
NO_MARGIN = 1e-9
STEPS = np.arange(1.0, 1001)
CURVE = 2 + 8 * STEPS**-0.35

Arms = tuple[list[Run], list[Run]]
Random = np.random.Generator


def losses(random: Random, sd: float = SD) -> np.ndarray:
    return CURVE * np.exp(sd * (random.normal() + 0.2 * random.normal(size=STEPS.size)))


def run(values: np.ndarray, name: str = "run", every: int = 1) -> Run:
    return Run.from_arrays(STEPS[every - 1 :: every], values, name=name)


def two_precisions(random: Random) -> Arms:
    def arm(values: np.ndarray) -> list[Run]:
        return [run(values), run(values.round(3))]

    return arm(losses(random)), arm(losses(random))


def one_file_a_rank(random: Random) -> Arms:
    def arm(name: str, values: np.ndarray) -> list[Run]:
        return [run(values * random.normal(1, 1e-3, STEPS.size), f"{name}/rank{i}.csv") for i in range(4)]

    return arm("old", losses(random)), arm("new", losses(random))


def forked(random: Random, at: int) -> Arms:
    def arm(parent: np.ndarray) -> list[Run]:
        return [run(parent * np.exp((at < STEPS) * random.normal(0, SD, STEPS.size))) for _ in range(3)]

    return arm(losses(random)), arm(losses(random))


def interval_means(random: Random, intervals: tuple[int, int], batch_sd: float, known: bool = False) -> Arms:
    batches = random.normal(1, batch_sd, STEPS.size)

    def arm(every: int) -> list[Run]:
        runs = [run((losses(random) * batches).reshape(-1, every).mean(1), every=every) for _ in range(3)]
        return [
            dataclasses.replace(replicate, sampling="interval_mean" if known else None) for replicate in runs
        ]

    return arm(intervals[0]), arm(intervals[1])


def noisier_small_arm(random: Random, sizes: tuple[int, int]) -> Arms:
    def arm(runs: int, sd: float) -> list[Run]:
        return [run(losses(random, sd)[99::100], every=100) for _ in range(runs)]

    return arm(sizes[0], SD), arm(sizes[1], 5 * SD)


def two_decimals(random: Random, every: int, sd: float, digits: int = 2, shift: float = 0.0) -> Arms:
    """The candidate is printed with two decimals, and the baseline with `digits`."""
    level = random.uniform(1, 1.01)

    def arm(factor: float, digits: int) -> list[Run]:
        curves = [losses(random, sd)[every - 1 :: every] * factor for _ in range(3)]
        return [run(values.round(digits), every=every) for values in curves]

    return arm(level, digits), arm(level * (1 + shift), 2)


CASES: dict[str, Callable[[Random], Arms]] = {
    "One run saved at two precisions": two_precisions,
    "One file a rank": one_file_a_rank,
    "Forked at 30 %": partial(forked, at=300),
    "Forked at 80 %": partial(forked, at=800),
    "Means over 10 and 25 steps": partial(interval_means, intervals=(10, 25), batch_sd=0.02),
    "Means over 10 and 100 steps, smooth": partial(interval_means, intervals=(10, 100), batch_sd=0),
    "Every step, and means over 100": partial(interval_means, intervals=(1, 100), batch_sd=0.02),
    "Means over 10 and 25 steps, in logs that say so": partial(
        interval_means, intervals=(10, 25), batch_sd=0.02, known=True
    ),
    **{
        f"{large} runs against {small} that are 5x noisier": partial(noisier_small_arm, sizes=(large, small))
        for large, small in ((4, 2), (10, 2), (10, 3))
    },
    "Two decimals, 10 points": partial(two_decimals, every=100, sd=SD),
    "Two decimals against six, 10 points": partial(two_decimals, every=100, sd=SD / 5, digits=6),
    "Two decimals against six, 100 points": partial(two_decimals, every=10, sd=SD / 10, digits=6),
}
MISSED_CASES: dict[str, Callable[[Random], Arms]] = {
    "Two decimals, 4 points: a true +0.15 % passes": partial(
        two_decimals, every=250, sd=SD / 10, shift=0.0015
    )
}


def rates(label: str, random: Random, trials: int) -> tuple[float, float, float]:
    """In percent: twinrun's wrong verdicts, its refusals, and the peer's wrong verdicts."""
    outcomes, missed = [], label in MISSED_CASES
    for _ in range(trials):
        arms = (CASES | MISSED_CASES)[label](random)
        try:
            verdict = twinrun.compare(*arms, margin_pct=0.1 if missed else NO_MARGIN).verdict
        except twinrun.InputError:
            verdict = None
        wrong = ("identical", "equivalent") if missed else DIFFERENT
        outcomes.append((verdict in wrong, verdict is None, peer_is_wrong(arms, missed)))
    return tuple(100 * np.mean(outcomes, axis=0))


def peer_is_wrong(arms: Arms, missed: bool) -> bool:
    shared = np.intersect1d(arms[0][0].steps, arms[1][0].steps)
    late = shared[shared >= STEPS[-1] / 2]
    ours, theirs = (
        np.array([np.log(replicate.values[np.isin(replicate.steps, late)]).mean() for replicate in arm])
        for arm in arms
    )
    delta, df = theirs.mean() - ours.mean(), ours.size + theirs.size - 2
    variance = (ours.var() * ours.size + theirs.var() * theirs.size) / df
    error = math.sqrt(variance * (1 / ours.size + 1 / theirs.size))
    if missed:
        return bool(abs(delta) + stats.t.ppf(0.95, df) * error < 1e-3)
    return bool(abs(delta) > stats.t.ppf(0.975, df) * error + 1e-12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    print("| Case | twinrun wrong % | Refused % | Pooled t-test wrong % |\n|---|---|---|---|")
    for seed, label in enumerate(CASES | MISSED_CASES):
        wrong, refused, peer = rates(label, np.random.default_rng(seed), trials)
        print(f"| {label} | {wrong:.1f} | {refused:.0f} | {peer:.1f} |")
    print(f"\n{trials} trials each.")


if __name__ == "__main__":
    main()
