"""The validation loss as a guard: it must be sound while the training loss passes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from twinrun.analysis.checks.caveats import Caveat, Kind
from twinrun.analysis.checks.divergence import BLOW_UP
from twinrun.analysis.checks.guards import VALIDATION
from twinrun.analysis.checks.replicates import same_metric
from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.curves.scaled import Curves, Span, curves_of
from twinrun.analysis.curves.window import Window
from twinrun.analysis.stats.estimate import estimate, spread
from twinrun.analysis.stats.scatter import jitter_of
from twinrun.errors import InputError
from twinrun.wording import amount

# Strict, since it is a second chance to fail a sound change.
_LEVEL, _LONE_SDS, _JITTER_SDS = 0.002, 6, 4
_SKIP = f"`compare --skip-guard {VALIDATION}` goes without it."


def validation_caveats(
    arms: Sequence[Sequence[Run]], window: Window, margin: Margin, *, paired: bool, unknown_noise: float
) -> Iterator[Caveat]:
    """Hold each validation loss that all runs log to the baseline's.

    `unknown_noise` is the rise that counts where the runs do not measure the noise.
    """
    runs, split = [*arms[0], *arms[1]], len(arms[0])
    for first in runs[0].validation if runs[0].kind == "training_loss" else ():
        logged = [
            next((curve for curve in run.validation if same_metric(curve.metric, first.metric)), None)
            for run in runs
        ]
        finite_curves = [
            curve.part(slice(int(np.isfinite(curve.values).argmax()), None)) for curve in logged if curve
        ]
        if len(finite_curves) < len(runs) or not all(
            np.isfinite(curve.values).all() for curve in finite_curves
        ):
            continue
        whole = [_is_whole(curve, run) for curve, run in zip(finite_curves, runs, strict=True)]
        if all(whole[:split]) and not all(whole):
            name = runs[whole.index(False)].name
            yield Caveat("guard_missing", f"the {first.metric} of run {name!r} stops early, or is 0", _SKIP)
            continue
        try:
            curves = curves_of(finite_curves, window, absolute=margin.absolute)
        except InputError:  # It was not evaluated in the window.
            continue
        # Interpolation adds an error of its own, so only a gross gap counts then.
        limit = margin.limits[1] + curves.resolution if curves.alignment_error is None else unknown_noise
        gaps = []
        for span, slack in _spans(curves, split):
            ours, theirs = np.split(span.mean(curves.values), [split])
            if found := _gap(ours, theirs, limit + slack, unknown_noise + slack, paired, margin.absolute):
                gaps.append(found)
        if gaps:
            # A gain still passes `not-worse`, so any other gap comes before it.
            kind, gap = min(gaps, key=lambda found: found[0] == "validation_better")
            size = amount(margin.shown(gap), margin.unit)
            text = f"the candidate's {first.metric} is {size} from the baseline's"
            advice = (
                f"For its verdict, give --metric {first.metric!r}, or metric=validation_loss in a launch."
            )
            yield Caveat(kind, text, f"{advice} {_SKIP}")


def _spans(curves: Curves, split: int) -> Iterator[tuple[Span, float]]:
    """Yield the stretches to compare, each with what a gap in it must exceed besides the limit."""
    yield curves.window, 0.0
    if curves.window.end < curves.positions[-1]:
        return
    yield curves.last_tenth, 0.0
    # The last evaluation is of the model that is kept. Where each draws other batches, it jitters.
    deltas = curves.values[split:] - curves.values[:split].mean(axis=0)
    jitter = float(np.median([jitter_of(delta) for delta in deltas]))
    for span in curves.endings()[:-1]:
        yield span, _JITTER_SDS * jitter * float(np.linalg.norm(span.weights))


def _is_whole(validation: Run, run: Run) -> bool:
    interval = np.diff(validation.steps, prepend=0).max()
    # Where each metric has a step of its own, validation is often counted in epochs.
    reaches_the_end = interval <= 1 or validation.steps[-1] + interval >= run.steps[-1]
    return bool(reaches_the_end and validation.values.min() > 0)


def _gap(
    ours: Floats, theirs: Floats, limit: float, gross: float, paired: bool, absolute: bool
) -> tuple[Kind, float] | None:
    """Find a rise, a collapse or a fall of the candidate's means, and its size."""
    if rise := _rise(ours, theirs, limit, gross, paired):
        return "validation_worse", rise
    lowest = float((theirs - (ours if paired else ours.mean())).min())
    if lowest < -math.log(BLOW_UP) and not absolute:
        return "too_good", lowest
    return ("validation_better", -fall) if (fall := _rise(-ours, -theirs, limit, gross, paired)) else None


def _rise(ours: Floats, theirs: Floats, limit: float, gross: float, paired: bool) -> float:
    """Find the rise that is shown in the candidate's mean or in one of its runs. Else 0."""
    change = estimate(ours, theirs, paired=paired)
    if change.p_above(limit) < _LEVEL:
        return change.delta
    highest = float((theirs - (ours if paired else ours.mean())).max())
    # By the baseline's noise alone: runs that climb apart would inflate the noise that judges them.
    return highest if highest > max(limit, gross, _LONE_SDS * spread(ours).sd) else 0.0
