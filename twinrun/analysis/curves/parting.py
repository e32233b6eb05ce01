"""Where two arms' curves first differ, and what that place suggests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.curves.scaled import Curves

Pattern = Literal[
    "constant_factor",
    "first_step",
    "first_update",
    "rounding",
    "resume",
    "logging",
    "sudden",
    "already_apart",
]

SUGGESTIONS: dict[Pattern, str] = {
    "constant_factor": "the candidate's loss is ",
    "first_step": "no update has been made yet, so the init, the data or the forward pass differs",
    "first_update": "the forward pass agrees until the weights first move, so the backward pass, "
    "the optimizer or the learning rate differs",
    "rounding": "it begins as small as rounding, as between reruns; a small fault can begin that way too",
    "resume": "it follows a resume, so some state was not restored: weights, optimizer, schedule, "
    "data position or random numbers",
    "logging": "the runs are equal again after it, which training that differed would not be, "
    "so it is a fault in logging, not in training",
    "sudden": "the runs are equal before it, so something sets in there: a schedule, other data, "
    "a skipped step or a resume",
    "already_apart": "the runs already differ at the first point that both logged; "
    "log the first steps to see where it begins",
}

# Relative to the loss. One forward pass rounds less than several updates do.
_EARLY_ROUNDING, _LATER_ROUNDING = 1e-5, 1e-4
_OUR_ROUNDING = 1e-13
_SMALLEST_FACTOR, _CONSTANT_WITHIN = math.log(1.05), 0.1
# With a warm-up from 0 the first update moves nothing, so the third loss can be the first to differ.
_POINTS_AFTER = 2


@dataclass(frozen=True)
class Parting:
    """The first point at which two arms' curves differ."""

    step: float
    delta: float
    """On the scale of the estimates; NaN where a run went non-finite there."""
    pattern: Pattern | None = None
    """But for a constant factor, only for one run against one: replicates differ among themselves."""
    detail: str = ""

    @property
    def suggests(self) -> str | None:
        return self.pattern and SUGGESTIONS[self.pattern] + self.detail


def first_difference(curves: Curves, runs: Sequence[Run], split: int, *, absolute: bool) -> Parting | None:
    """Return the first point at which the arms' means differ by more than their printed digits explain."""
    ours, theirs = curves.values[:split].mean(axis=0), curves.values[split:].mean(axis=0)
    delta, levels = theirs - ours, np.abs(ours) if absolute else np.exp(ours)
    unit = _units(runs, levels) / (1 if absolute else levels)
    slack = unit * 0.501 + _OUR_ROUNDING * np.abs(ours)
    if curves.alignment_error is not None and runs[0].kind == "validation_loss":
        slack = slack + np.ptp(curves.alignment_error, axis=0)
    differs = np.flatnonzero(np.abs(delta) > slack)
    if not differs.size:
        return None
    at, steps = int(differs[0]), curves.steps
    if steps is None:
        steps = np.interp(curves.positions, getattr(runs[0], curves.axis), runs[0].steps)
    if not absolute and (factor := _constant_factor(delta)):
        return Parting(float(steps[at]), float(delta[at]), "constant_factor", _explain_factor(factor))
    if len(runs) > 2:
        return Parting(float(steps[at]), float(delta[at]))
    size = abs(delta[at]) / (max(levels[at], 1e-300) if absolute else 1)
    last_digit = abs(delta[at]) <= 1.5 * unit[at]
    if differs.size == 1 and at + _POINTS_AFTER < steps.size and size > _LATER_ROUNDING and not last_digit:
        detail = _describe_mean_of_two(curves.values if absolute else np.exp(curves.values), steps, at)
        return Parting(float(steps[at]), float(delta[at]), "logging", detail)
    return Parting(float(steps[at]), float(delta[at]), _pattern(runs, steps, at, 0 if last_digit else size))


def _constant_factor(delta: Floats) -> float | None:
    """Find a factor between the arms that is the same from the first point to the last."""
    size = float(np.median(delta))
    deviations = np.abs(delta - size)
    is_constant = max(deviations[0], np.quantile(deviations, 0.9)) < _CONSTANT_WITHIN * abs(size)
    return math.exp(size) if delta.size > 2 and abs(size) > _SMALLEST_FACTOR and is_constant else None


def _explain_factor(factor: float) -> str:
    size = max(factor, 1 / factor)
    start = f"{factor:#.3g}x at every step: "
    if math.isclose(size, 1 / math.log(2), rel_tol=0.005):
        return start + "bits in one arm, and nats in the other?"
    if not math.isclose(size, round(size), rel_tol=0.02):
        return start + "is it divided by another count of tokens, as with padding or masked labels?"
    over = f"over {round(size):,} micro-batches or ranks"
    if factor > 1:
        return f"{start}a sum in place of a mean {over}?"
    return f"{start}a mean {over} that is taken twice, or a sum in the baseline?"


def _units(runs: Sequence[Run], levels: Floats) -> Floats:
    """Return one unit of the coarsest log's last digit, at each point."""
    resolutions = [run.resolution or 0.0 for run in runs]
    units = np.full(levels.size, max(resolutions))
    if min(resolutions) == max(resolutions) or not levels.all():
        return units
    # A log of so many significant digits rounds its larger, early values more coarsely.
    return units * 10 ** (np.floor(np.log10(levels)) - math.floor(math.log10(levels[-1]))).clip(min=0)


def _pattern(runs: Sequence[Run], steps: Floats, at: int, size: float) -> Pattern:
    step, from_the_start = steps[at], steps[0] <= 1 and runs[0].axis != "epoch"
    early = from_the_start and step - steps[0] <= _POINTS_AFTER
    if any(0 <= at - steps.searchsorted(resumed) <= _POINTS_AFTER for resumed in _resumes(runs)):
        return "resume" if size > _EARLY_ROUNDING else "rounding"
    if size <= (_EARLY_ROUNDING if early else _LATER_ROUNDING):
        return "rounding"
    if at == 0:
        return "first_step" if from_the_start else "already_apart"
    return "first_update" if early or (at == 1 and from_the_start) else "sudden"


def _resumes(runs: Sequence[Run]) -> list[float]:
    """Return the first step of each attempt that began at a checkpoint."""
    early, late = sorted(runs, key=lambda run: run.steps[0])
    interval = late.steps[1] - late.steps[0] if late.steps.size > 1 else 1
    steps = [float(late.steps[0])] if late.steps[0] - early.steps[0] > interval else []
    named = [step for run in runs for step in run.resumed_at]
    return [step for step in steps + named if step > early.steps[0]]


def _describe_mean_of_two(values: Floats, steps: Floats, at: int) -> str:
    """Say so if a loss is the mean of the other run's last two.

    A running sum that is not reset after the first step of an attempt gives this.
    """
    for odd, sound in (values, values[::-1]) if at else ():
        if math.isclose(odd[at], sound[at - 1 : at + 1].mean(), abs_tol=0.01 * abs(odd[at] - sound[at])):
            return f": the value is the mean of steps {steps[at - 1]:.15g} and {steps[at]:.15g}"
    return ""
