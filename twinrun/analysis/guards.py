"""Grad norm and parameter norm, which can show a fault that the loss hides."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from twinrun.analysis.curves import Curves
from twinrun.analysis.estimate import ALPHA, Estimate, Noise, estimate
from twinrun.analysis.run import Floats, Run

TOLERANCE = math.log(1.1)


@dataclass(frozen=True)
class Guard:
    name: str
    estimate: Estimate

    @property
    def status(self) -> Literal["close", "noisy", "differs", "untested"]:
        """All but `close` are more than 10 % apart; `untested` has no noise to hold that against."""
        if abs(self.estimate.delta) <= TOLERANCE:
            return "close"
        if not self.estimate.tested:
            return "untested"
        return "differs" if self.estimate.p_value < ALPHA else "noisy"

    @property
    def fails(self) -> bool:
        return self.status in ("differs", "untested")


def guard_levels(runs: Sequence[Run], curves: Curves) -> tuple[dict[str, Floats], list[str]]:
    """Each run's mean logarithm of each guard over the window, and a warning for those left out."""
    levels, warnings = {}, []
    for name in sorted({name for run in runs for name in run.guards}):
        means = np.array([_level(run, name, curves) for run in runs])
        if np.isfinite(means).all():
            levels[name] = means
        elif np.isfinite(means).any():
            lacking = runs[int(np.isnan(means).argmax())].name
            warnings.append(f"{name} was not compared: run {lacking!r} has none above 0 in the window.")
    return levels, warnings


def compare_guards(
    levels: Mapping[str, Floats], rows: Sequence[list[int]], *, paired: bool, floors: Mapping[str, Noise]
) -> tuple[Guard, ...]:
    return tuple(
        Guard(name, estimate(level[rows[0]], level[rows[1]], paired=paired, floor=floors.get(name)))
        for name, level in levels.items()
    )


def _level(run: Run, name: str, curves: Curves) -> float:
    if name not in run.guards:
        return math.nan
    positions = getattr(run, curves.axis)
    inside = slice(
        positions.searchsorted(curves.window.start), positions.searchsorted(curves.window.end, "right")
    )
    values = run.guards[name][inside]
    # A step that the loss scaler skipped logs a norm of 0, NaN or infinity.
    values = values[np.isfinite(values) & (values > 0)]
    return float(np.log(values).mean()) if values.size else math.nan
