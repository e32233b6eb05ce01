"""CPU time and peak memory of comparing 10 runs with 10 in memory, beside a bare t-test on their means.

Each row is measured in a process of its own. Memory is that of the whole process, with the runs in it.
"""

import multiprocessing
import resource
import time
from collections.abc import Callable

import numpy as np

from twinrun import Run, compare

RUNS_AN_ARM = 10
POINTS = (10_000, 100_000, 300_000, 1_000_000)


def bare_t_test() -> Callable[[list[Run], list[Run]], object]:
    from statsmodels.stats.weightstats import ttest_ind

    def test(*arms: list[Run]) -> object:
        return ttest_ind(
            *([np.log(run.values[run.values.size // 2 :]).mean() for run in arm] for arm in arms)
        )

    return test


def measure(peer: bool, points: int) -> tuple[float, float]:
    """The fastest of three calls, in seconds of CPU time, and the peak in MB."""
    random = np.random.default_rng(0)
    runs = []
    for _ in range(2 * RUNS_AN_ARM):
        steps = np.arange(1.0, points + 1)
        noise = random.normal(0, 5e-4) + random.normal(0, 0.01, points)
        runs.append(Run.from_arrays(steps, (2 + 8 * steps**-0.35) * np.exp(noise)))
    method = bare_t_test() if peer else compare
    seconds = []
    for _ in range(3):
        start = time.process_time()
        method(runs[:RUNS_AN_ARM], runs[RUNS_AN_ARM:])
        seconds.append(time.process_time() - start)
    return min(seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    print("| Points a run | twinrun s | ns a point | MB | Bare t-test s | MB |\n|---|---|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for points in POINTS:
            ours, peer = (
                pool.apply_async(measure, (peer, points)).get(timeout=300) for peer in (False, True)
            )
            ns = 1e9 * ours[0] / (2 * RUNS_AN_ARM * points)
            print(
                f"| {points:,} | {ours[0]:.3f} | {ns:.0f} | {ours[1]:.0f} | {peer[0]:.3f} | {peer[1]:.0f} |"
            )


if __name__ == "__main__":
    main()
