"""Error rates that real reruns are too few to measure, on seeded synthetic runs, beside the plain method.

A run is a power-law curve times a normal offset that lasts for the whole run, plus noise at each point.
"""

import argparse
import gc
import math
import resource
from collections.abc import Iterator

import numpy as np
from scipy import stats

import twinrun
from twinrun import Comparison, Run
from twinrun.analysis.comparing.contrast import contrast
from twinrun.analysis.comparing.family import holm
from twinrun.analysis.comparing.result import result_of
from twinrun.analysis.comparing.rules import DIFFERENT

SD = 5e-4
# With this margin nothing is `equivalent`, so a false alarm cannot hide inside it.
NO_MARGIN = 1e-9
FEW_STEPS = np.array([1000.0, 2000.0])

Row = tuple[str, float, str, float | None]
"""What is measured, our rate, the plain method, its rate."""


def curve(steps: np.ndarray) -> np.ndarray:
    return 2 + 8 * steps**-0.35


def arm(random: np.random.Generator, runs: int, *, sd: float = SD, shift: float = 0.0) -> list[Run]:
    offsets = shift + sd * (random.normal(size=(runs, 1)) + 0.2 * random.normal(size=(runs, FEW_STEPS.size)))
    return [Run.from_arrays(FEW_STEPS, curve(FEW_STEPS) * np.exp(offset)) for offset in offsets]


def looks(baseline: list[Run], candidate: list[Run], **settings: float) -> Iterator[Comparison]:
    for runs in range(2, len(baseline) + 1):
        comparison = twinrun.compare(baseline[:runs], candidate[:runs], max_runs=len(baseline), **settings)
        yield comparison
        if not comparison.wants_more_runs:
            return


def sequential(random: np.random.Generator, trials: int, most: int) -> Row:
    found = []
    for _ in range(trials):
        seen = list(looks(arm(random, most), arm(random, most), margin_pct=NO_MARGIN))
        found.append((seen[-1].verdict in DIFFERENT, any(look.tests.different < 0.05 for look in seen)))
    ours, plain = 100 * np.mean(found, axis=0)
    return f"False alarms, adding runs up to {most} an arm", ours, "5 % at each look", plain


def sequential_equivalence(random: np.random.Generator, trials: int, most: int) -> Row:
    # Every look is taken, even after `worse`, which can only raise the rate.
    margin = 20 * SD
    found = []
    for _ in range(trials):
        arms = arm(random, most), arm(random, most, shift=math.log1p(margin))
        tests = [
            twinrun.compare(arms[0][:runs], arms[1][:runs], max_runs=most, margin_pct=100 * margin).tests
            for runs in range(2, most + 1)
        ]
        found.append((any(t.equivalent < t.level for t in tests), any(t.equivalent < 0.05 for t in tests)))
    ours, plain = 100 * np.mean(found, axis=0)
    return f"False `equivalent` at any look, up to {most} an arm", ours, "5 % at each look", plain


def family(random: np.random.Generator, trials: int) -> Row:
    # statsmodels collects garbage in each correction, which would take most of the time.
    gc.freeze()
    found = []
    for _ in range(trials):
        shared = arm(random, 3)
        arms = [(shared, arm(random, 3)) for _ in range(3)]
        arms += [(arm(random, 3, sd=sd), arm(random, 3, sd=sd)) for sd in (SD / 1000, 5 * SD)]
        alone = [twinrun.compare(*pair, margin_pct=NO_MARGIN) for pair in arms]
        found.append([any(c.verdict in DIFFERENT for c in group) for group in (holm(alone), alone)])
    ours, plain = 100 * np.mean(found, axis=0)
    return "Any false alarm in 5 comparisons, 3 on one baseline", ours, "No correction", plain


def contrasts(random: np.random.Generator, trials: int, shared: bool) -> Row:
    found = []
    for _ in range(trials):
        # Both candidates differ from their baselines, by the same amount.
        first = arm(random, 3), arm(random, 3, shift=10 * SD)
        quiet = SD if shared else SD / 1000
        second = first[0] if shared else arm(random, 3, sd=quiet), arm(random, 3, sd=quiet, shift=10 * SD)
        both = [twinrun.compare(*pair, margin_pct=NO_MARGIN) for pair in (first, second)]
        ours, theirs = (c.measurement.evidence.window for c in both)
        pooled_t = (ours.delta - theirs.delta) / math.hypot(ours.se, theirs.se)
        found.append((contrast(*both).verdict in DIFFERENT, abs(pooled_t) > stats.t.ppf(0.975, 8)))
    rate, plain = 100 * np.mean(found, axis=0)
    design = "with a shared baseline" if shared else "whose noise differs 1000x"
    return f"False alarms, contrast of two comparisons {design}", rate, "Four arms, pooled", plain


def lag_coverage(random: np.random.Generator, trials: int, training: bool, lag: float) -> Row:
    steps = np.arange(100.0, 2001) if training else np.arange(125.0, 2001, 125)
    covered = []
    for _ in range(trials):
        # Both arms see the same batches, so most of a training loss's noise is common to all runs.
        batches = random.normal(0, 0.02 * training, steps.size)
        baseline, candidate = (
            [
                Run.from_arrays(
                    steps,
                    curve(steps - behind)
                    * np.exp(batches + SD * (random.normal() + random.normal(size=steps.size))),
                    metric="loss" if training else "validation loss",
                )
                for _ in range(3)
            ]
            for behind in (0, lag)
        )
        low, high = result_of([twinrun.compare(baseline, candidate)]).comparisons[0].lag.ci
        covered.append(low is not None and high is not None and low <= lag <= high)
    kind = "training" if training else "validation"
    return (
        f"Coverage of a lag of {lag:+g} steps in 2,000, {kind} loss",
        100 * float(np.mean(covered)),
        "",
        None,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3000)
    trials = parser.parse_args().trials
    experiments = [
        *((sequential, most) for most in (3, 4, 5, 6)),
        (sequential_equivalence, 4),
        (family,),
        (contrasts, False),
        (contrasts, True),
        (lag_coverage, False, 20),
        (lag_coverage, False, -20),
        (lag_coverage, True, 20),
    ]
    print("| Measure | twinrun % | Plain method | % |\n|---|---|---|---|")
    for seed, (experiment, *settings) in enumerate(experiments):
        label, ours, plain, rate = experiment(np.random.default_rng(seed), trials, *settings)
        print(f"| {label} | {ours:.1f} | {plain} | {'' if rate is None else f'{rate:.1f}'} |")
    error = math.sqrt(5 * 95 / trials)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print(f"\n{trials} trials each, so a rate of 5 % has a standard error of {error:.1f} points.")
    print(
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU time, {usage.ru_maxrss / 1024:.0f} MB at the peak."
    )


if __name__ == "__main__":
    main()
