"""How often a harmless change passes `check`, by the noise of its reruns, and how often a regression does.

The runs are simulated twins whose diff is taken to have found nothing. They go through the verdict, the gate
and the second way to pass, from one pair up to three. The peer is `--require equivalent`.
"""

import argparse
from pathlib import Path

import numpy as np
from simulations import curve

from twinrun import Run
from twinrun.analysis.comparing.family import holm
from twinrun.analysis.comparing.gate import gate_of
from twinrun.analysis.comparing.procedure import measured
from twinrun.analysis.comparing.result import result_of
from twinrun.analysis.stats.looks import Looks
from twinrun.formats.store import ExperimentFolder
from twinrun.workflows.within_noise import largest_regression_within_noise

STEPS, MOST_RUNS = np.arange(1.0, 201), 3
# A run's lasting offset over its scatter from step to step, as in `stop_early`.
OFFSET_SHARE = 0.78


def twins(random: np.random.Generator, sd: float, shift: float) -> tuple[list[Run], list[Run]]:
    batches, grown = random.normal(0, 0.02, STEPS.size), np.minimum(1, (STEPS - 1) / 20)

    def run(offset: float) -> Run:
        gap = offset + random.normal(0, sd) + random.normal(0, sd / OFFSET_SHARE, STEPS.size)
        return Run.from_arrays(STEPS, curve(STEPS) * np.exp(batches + grown * gap))

    return [run(0) for _ in range(MOST_RUNS)], [run(shift) for _ in range(MOST_RUNS)]


def passes(baseline: list[Run], candidate: list[Run]) -> tuple[bool, bool]:
    """Tell whether the change passes by default, and with `--require equivalent`."""
    looks = Looks(MOST_RUNS, True, 0)
    for runs in range(1, MOST_RUNS + 1):
        (comparison,) = holm([measured(baseline[:runs], candidate[:runs], looks=looks, described=False)])
        if not comparison.wants_more_runs:
            break
    result = result_of([comparison])
    is_equivalent = gate_of(result, "equivalent").passed
    return is_equivalent or bool(
        largest_regression_within_noise(result, ExperimentFolder(Path()))
    ), is_equivalent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    trials, random = parser.parse_args().trials, np.random.default_rng(0)
    print("| Rerun noise | Change | Passes | With --require equivalent |")
    for sd, shift in ((0.01, 0), (0.1, 0), (0.3, 0), (0.1, 0.5), (0.3, 1.5)):
        rates = np.mean([passes(*twins(random, sd / 100, shift / 100)) for _ in range(trials)], axis=0)
        print(f"| {sd} % | {shift:+} % | {rates[0]:.1%} | {rates[1]:.1%} |", flush=True)


if __name__ == "__main__":
    main()
