"""Runs that went non-finite, or whose loss blew up and stayed up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from twinrun.analysis.curves.run import Run
from twinrun.wording import place

BLOW_UP = 1.5
# A smaller rise can be the recipe, such as a new data mixture. It counts only if another run has none.
LONE_BLOW_UP, NO_RISE = 1.2, 1.1
# Prose after code can double the loss. A model that has collapsed is further off than that.
LARGEST_PLANNED_RISE = 2.5
_FEWEST_POINTS_AFTER = 2
_JITTER_SDS = 6
_LASTING_SHARE, _LASTING_POINTS = 0.02, 50


@dataclass(frozen=True)
class Divergence:
    run: str
    step: float
    cause: str
    is_rise: bool = False
    """Whether the loss is finite, and only stayed up until the run's last point."""
    step_unit: str = "steps"

    @property
    def clause(self) -> str:
        return f"run {self.run!r} {self.cause} at {place(self.step, self.step_unit)}"

    def __str__(self) -> str:
        return f"R{self.clause[1:]}."


def divergences(runs: Sequence[Run]) -> list[Divergence]:
    """Find the runs that diverged. It takes the whole of each, and every loss in its log."""
    found, rises = [], []
    is_validated = any(np.isfinite(curve.values).any() for run in runs for curve in run.validation)
    for run in runs:
        if (
            broken := _non_finite(run)
            or _divergence_in_training(run)
            or _divergence_in_validation(run, is_validated)
        ):
            found.append(broken)
        elif _can_rise(run):
            rises.append((run, _lasting_rise(run)))
    if not _is_a_change_of_data(rises):
        limit = LONE_BLOW_UP if any(rise is None for _, rise in rises) else BLOW_UP
        found += [_blow_up(run, *rise) for run, rise in rises if rise and rise[0] >= limit]
    return [replace(divergence, step_unit=runs[0].step_unit) for divergence in found]


def _is_a_change_of_data(rises: Sequence[tuple[Run, tuple[float, float] | None]]) -> bool:
    """Tell whether every run rose at the same point, moderately, and then went on learning."""
    risen = [(run, *rise) for run, rise in rises if rise]
    if len(risen) < max(2, len(rises)):
        return False
    steps = [step for _, _, step in risen]
    for run, factor, step in risen:
        after = np.log(run.values[run.steps.searchsorted(step) :])
        slack = max(float(np.diff(run.steps).max()), _LASTING_SHARE * float(np.ptp(run.steps)))
        if factor >= LARGEST_PLANNED_RISE or np.ptp(steps) > slack or after.size < _FEWEST_POINTS_AFTER:
            return False
        early, late = np.array_split(after, 2)
        if np.median(late) > np.median(early) + min(early.std(), math.log(NO_RISE)):
            return False
    return True


def _divergence_in_validation(run: Run, is_validated: bool) -> Divergence | None:
    for curve in run.validation:
        finite = np.isfinite(curve.values)
        # Many loops show infinity until their first evaluation.
        finite[: int(finite.argmax())] = True
        # A column that is `nan` on every row, in every run, was never filled.
        is_blank = not (finite.any() or is_validated) and curve.steps.size >= 0.9 * run.steps.size
        if not (finite.all() or is_blank):
            return Divergence(
                run.name, float(curve.steps[finite.argmin()]), f"had a non-finite {curve.metric}"
            )
    return None


def _non_finite(run: Run) -> Divergence | None:
    finite, broken = np.isfinite(run.values), run.non_finite_gradient
    if broken is not None and finite[run.steps < broken].all():
        return Divergence(run.name, broken, "had a non-finite grad norm")
    return (
        None if finite.all() else Divergence(run.name, float(run.steps[finite.argmin()]), "went non-finite")
    )


def _divergence_in_training(run: Run) -> Divergence | None:
    if run.training is None:
        return None
    if broken := _non_finite(run.training):
        return Divergence(run.name, broken.step, f"{broken.cause} in training")
    rise = _lasting_rise(run.training) if _can_rise(run.training) else None
    # Count it only if it comes after the metric's last point. An earlier rise may be a change of data, and
    # the metric shows whether it did harm.
    return _blow_up(run, *rise) if rise and rise[0] >= BLOW_UP and rise[1] > run.steps[-1] else None


def _can_rise(run: Run) -> bool:
    return run.kind != "other" and run.values.size > 2 and bool(run.values.min() > 0)


def _blow_up(run: Run, factor: float, step: float) -> Divergence:
    cause = f"blew up and stayed at {factor:.2g}x its best loss or more, starting"
    return Divergence(run.name, step, cause, is_rise=True)


def restarts(runs: Sequence[Run]) -> list[Divergence]:
    """Return the runs whose curve is finite only because a restart replaced a part of it."""
    return [
        Divergence(run.name, min(steps), "had to be restarted after it went non-finite")
        for run in runs
        if (steps := run.replayed_non_finite + (run.training.replayed_non_finite if run.training else ()))
    ]


def _lasting_rise(run: Run) -> tuple[float, float] | None:
    """Return the factor over its best level that the run's end stays above, and the step at which it rose."""
    values, steps = run.values, run.steps
    lasting = int((steps > steps[-1] - _LASTING_SHARE * (steps[-1] - steps[0])).sum())
    # One training batch can be an outlier; one validation is already a mean of many.
    lasting = min(max(lasting, 1 if run.kind == "validation_loss" else 2), _LASTING_POINTS)
    level = values[-lasting:].min()
    if level < NO_RISE * values.min():
        return None
    sample = np.log(values[:: 1 + values.size // 10_000])
    width = max(1, sample.size // 50)
    levels = np.median(sample[: sample.size // width * width].reshape(-1, width), axis=1)
    if width == 1 and run.kind == "training_loss":
        # One easy batch must not set the best level.
        levels = np.maximum(levels[:-1], levels[1:])
    best, before = float(levels.min()), (int(levels.argmin()) + 1) * width
    # For normal noise, the median change from point to point is 0.95 sd. A blow-up has noise of its own, so
    # the stretch before it is used where that is long enough.
    calm = sample[before // 2 : before] if before >= 50 else sample[sample.size // 4 :]
    jitter = np.median(np.abs(np.diff(calm)))
    rise = math.log(level) - best
    if rise < max(math.log(NO_RISE), min(_JITTER_SDS * jitter, math.log(10))):
        return None
    last_low = np.flatnonzero(values < math.exp(best + rise / 2))[-1]
    return float(level) / math.exp(best), float(steps[last_low + 1])
