"""Compare a night's curve with an earlier night's, for what a chart of their levels cannot see."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from twinrun.analysis.checks.spikes import lone_blow_ups
from twinrun.analysis.comparing.gate import gate_of
from twinrun.analysis.comparing.procedure import measured
from twinrun.analysis.comparing.result import result_of
from twinrun.analysis.curves.run import Run, Sampling
from twinrun.analysis.curves.scaled import Curves, curves_of
from twinrun.analysis.curves.window import parse_window
from twinrun.analysis.stats.scatter import reach
from twinrun.errors import InputError
from twinrun.wording import amount, between

_MOST_POINTS, _FIRST_POINTS = 1000, 4


@dataclass(frozen=True)
class Sample:
    """Some of a night's losses, as they were logged. Means would hide the scatter."""

    steps: tuple[float, ...]
    values: tuple[float, ...]

    def __post_init__(self) -> None:
        if not 0 < len(self.steps) == len(self.values):
            raise ValueError("a night's sample is cut short")

    @classmethod
    def of(cls, run: Run) -> Self:
        size = run.steps.size
        kept = np.union1d(np.arange(min(size, _FIRST_POINTS)), np.arange(size)[:: -1 - size // _MOST_POINTS])
        return cls(tuple(run.steps[kept].tolist()), tuple(run.values[kept].tolist()))

    def beside(self, run: Run) -> Run:
        """Make a run of the same metric as `run`."""
        earlier = Run.from_arrays(self.steps, self.values, name="the earlier night", metric=run.metric)
        return replace(earlier, kind=run.kind)

    def paired_with(self, run: Run) -> list[Run]:
        """Make two runs of the points that both have, this one first. Empty if they share too few."""
        steps, ours, theirs = np.intersect1d(self.steps, run.steps, return_indices=True)
        if steps.size < _FIRST_POINTS:
            return []
        sampling: Sampling | None = "single_step" if np.median(np.diff(run.steps)) <= 1 else run.sampling
        named = ("the earlier night", np.array(self.values)[ours]), (run.name, run.values[theirs])
        return [
            replace(
                Run.from_arrays(steps, values, name=name, metric=run.metric), kind=run.kind, sampling=sampling
            )
            for name, values in named
        ]


def lone_blow_up(earlier: Sample, run: Run) -> str:
    """Describe a blow-up that a night has and an earlier one lacks. Empty if there is none."""
    if not (pair := earlier.paired_with(run)):
        return ""
    warnings, caveats = lone_blow_ups(curves_of(pair, parse_window("0%:100%")), pair, 1)
    return warnings[0] if caveats else ""


def twin_alarm(earlier: Sample, run: Run, curves: Curves) -> str | None:
    """Say how a night differs from an earlier twin. None if it does not, or they are no twins."""
    # A sample of a smoothed curve would pass for one with jitter.
    if reach([run, run], curves, [0, 0]):
        return None
    if not (pair := earlier.paired_with(run)):
        return None
    first, *_, last = run.steps[curves.window.points]
    try:
        compared = measured(pair[:1], pair[1:], window=f"{first:.15g}:{last:.15g}", described=False)
    except InputError:  # They share no points there.
        return None
    gate = gate_of(result_of([compared]), "no-regression")
    found = gate.deciding
    if found.noise_from != "scatter" or not found.ci or (gate.passed and found.verdict != "better"):
        return None
    start = f"Against an earlier night, which is its twin, {run.metric} is {amount(found.delta)}"
    if found.verdict in ("better", "worse"):
        return f"{start} (interval {between(found.ci, '%')}), beyond their own scatter."
    return f"{start}, and {found.objections['no-regression'][0]}."
