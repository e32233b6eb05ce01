"""False alarms of tuned comparisons, and how often the intervals across sizes cover the truth. All is seeded.

Two optimizers reach the same loss at other learning rates. The baseline has a grid of 3 values and the
candidate one of 9, over the same span. Any `better` or `worse` is a false alarm.
"""

import math

import numpy as np
from scipy import stats

import twinrun
from twinrun.analysis.comparing.procedure import measured
from twinrun.analysis.stats.scaling import fit_trend, matching_compute
from twinrun.analysis.stats.tuning import gain_between_values, gain_from_luck, search
from twinrun.configs.schema import Config
from twinrun.launch.plan.grids import Axis

TRIES, PAIRS, SD, TRUE_GAP = 2000, 3, 0.003, 0.02
GRIDS = [np.geomspace(1e-3, 9e-3, count).tolist() for count in (3, 9)]
# How much ln(loss) rises at e times the best rate.
CURVATURES = (0.002, 0.01, 0.05)
NOISE_BY_SIZE = ((1, 1, 1), (2, 1, 0.5))


def log_loss(rate: float, best: float, curvature: float) -> float:
    return 1 + curvature * math.log(rate / best) ** 2


def tuned(
    random: np.random.Generator, grid: list[float], best: float, curvature: float
) -> tuple[float, float, list[float]]:
    """Return the true ln(loss) at the chosen rate, the gain between rates, and the losses that were seen."""
    axis = Axis.of("lr", grid, Config().tune_beyond)
    rates = list(map(float, axis.values))
    losses = {
        (index,): log_loss(rate, best, curvature) + random.normal(0, SD) for index, rate in enumerate(rates)
    }
    found = search(losses, [axis.given_range], [True])
    assert found.best
    gain = gain_between_values({place: losses[place] for place in found.tried}, found.best, [rates])
    return log_loss(rates[found.best[0]], best, curvature), gain, [losses[place] for place in found.tried]


def is_alarm(baseline: np.ndarray, candidate: np.ndarray, gains: list[float]) -> bool:
    ours, theirs = (
        [
            twinrun.Run.from_arrays([1], [math.exp(loss)], name=f"{name}-{seed}")
            for seed, loss in enumerate(losses)
        ]
        for name, losses in (("baseline", baseline), ("candidate", candidate))
    )
    judged = measured(
        ours, theirs, at="end", paired=True, allowance=(gains[0], gains[1], "tuning"), described=False
    )
    return judged.verdict in ("better", "worse")


def alarms(curvature: float, *, on_the_grid: bool, gap: float = 0.0, tries: int = TRIES) -> np.ndarray:
    """Return the rates of twinrun, of a plain test on new seeds, and of a test on the runs that chose."""
    random, found = np.random.default_rng([0, on_the_grid]), []
    for _ in range(tries):
        bests = (
            [GRIDS[0][1], GRIDS[1][2]] if on_the_grid else np.exp(random.uniform(*np.log([1e-3, 9e-3]), 2))
        )
        levels, between, seen = zip(
            *(tuned(random, grid, best, curvature) for grid, best in zip(GRIDS, bests, strict=True)),
            strict=True,
        )
        seeds = random.normal(0, SD, PAIRS)
        baseline, candidate = (level + seeds + random.normal(0, SD, PAIRS) for level in levels)
        candidate -= gap
        gains = [
            gain + gain_from_luck(losses, candidate - baseline)
            for gain, losses in zip(between, seen, strict=True)
        ]
        whole_grids = (
            [log_loss(rate, best, curvature) + seeds + random.normal(0, SD, PAIRS) for rate in grid]
            for grid, best in zip(GRIDS, bests, strict=True)
        )
        picked = [min(runs, key=np.mean) for runs in whole_grids]
        found.append(
            (
                is_alarm(baseline, candidate, gains),
                stats.ttest_rel(baseline, candidate).pvalue < 0.05,
                stats.ttest_rel(picked[0], picked[1] - gap).pvalue < 0.05,
            )
        )
    return 100 * np.mean(found, axis=0)


def coverage(noise_by_size: tuple[float, ...], *, tries: int = TRIES) -> np.ndarray:
    """Return how often the trend's and the multiplier's intervals hold the truth, on three sizes.

    The baseline follows a power law. The noise is from 0.1 % to 1 %, and a seed's luck is shared by all runs.
    """
    random, covered = np.random.default_rng(1), []
    for _ in range(tries):
        computes, floor, power = (
            np.cumprod([1, *random.uniform(4, 12, 2)]),
            random.uniform(0.5, 2),
            random.uniform(0.1, 0.4),
        )
        sds = math.exp(random.uniform(*np.log([0.001, 0.01]))) * np.array(noise_by_size)[:, None]
        seeds = random.normal(0, sds.mean(), PAIRS)
        baseline = np.log(floor + computes**-power)[:, None] + seeds + sds * random.normal(size=(3, PAIRS))
        noise = sds * random.normal(size=(3, PAIRS))

        positions, change = np.log(computes), random.uniform(-0.03, 0.03)
        gaps = 0.06 + change * positions / positions[-1]
        candidate = np.log(floor + computes**-power)[:, None] - gaps[:, None] + seeds + noise
        trend = fit_trend(positions.tolist(), list(candidate - baseline), 0.001)
        assert trend

        size = random.integers(2)
        needed = computes[size] * random.uniform(1.2, 3)
        reading = matching_compute(
            computes.tolist(), baseline, math.log(floor + needed**-power) + seeds + noise[size]
        )
        covered.append((not trend.change.excludes(change), not reading.excludes(needed)))
    return 100 * np.mean(covered, axis=0)


def main() -> None:
    print("best rates    curvature  twinrun %  new seeds alone %  same runs %")
    for on_the_grid in (True, False):
        for curvature in CURVATURES:
            ours, plain, same = alarms(curvature, on_the_grid=on_the_grid)
            where = "on the grids" if on_the_grid else "anywhere"
            print(f"{where:14}{curvature:9}{ours:11.1f}{plain:19.1f}{same:13.1f}", flush=True)
    ours, plain, same = alarms(CURVATURES[1], on_the_grid=False, gap=TRUE_GAP)
    print(f"power, at a true gap of {100 * TRUE_GAP:g} %:{ours:6.1f}{plain:19.1f}{same:13.1f}", flush=True)
    print("\nnoise by size  trend covered %  multiplier covered %")
    for noise_by_size in NOISE_BY_SIZE:
        trend, multiplier = coverage(noise_by_size)
        print(f"{':'.join(map(str, noise_by_size)):13}{trend:17.1f}{multiplier:22.1f}", flush=True)


if __name__ == "__main__":
    main()
