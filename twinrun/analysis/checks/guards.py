"""Grad norm and parameter norm, which can show a fault that the loss hides."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import special

from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.curves.scaled import Curves, Span
from twinrun.analysis.stats.estimate import ALPHA, Estimate, Noise, estimate, pool, spread
from twinrun.errors import InputError

GUARDS = ("grad_norm", "param_norm")
VALIDATION = "validation"
TOLERANCE = math.log(1.1)
_LONE_TOLERANCE, _LONE_SDS = math.log(1.5), 6
# With one degree of freedom, t would let two runs that are 10 % apart explain a factor of 2.
_FEWEST_DF = 2
_LAST_TENTH, _LONGEST_HOLE = 0.9, 0.2


@dataclass(frozen=True)
class Guard:
    name: str
    estimate: Estimate
    explained: bool = False
    """Whether the baseline's noise alone could give the delta. The candidate's may be the fault itself."""
    lone_run: tuple[str, float] | None = None
    """A candidate run that is far from the baseline, with its delta. The arm's mean can hide it."""
    late: float | None = None
    """The delta in the last 10 %, where the guard is far away there. The window's mean can hide that too."""

    @property
    def status(self) -> Literal["close", "noisy", "differs", "untested"]:
        """All but `close` are more than 10 % apart; `untested` has no noise to hold that against."""
        if self.late is not None:
            return "differs"
        if abs(self.estimate.delta) <= TOLERANCE:
            return "differs" if self.lone_run else "close"
        if not self.estimate.tested:
            return "untested"
        noisy = self.explained and self.estimate.p_value >= ALPHA and not self.lone_run
        return "noisy" if noisy else "differs"

    @property
    def fails(self) -> bool:
        return self.status in ("differs", "untested")

    def __str__(self) -> str:
        delta, where = self.estimate.delta, ""
        if self.late is not None:
            delta, where = self.late, " in the last 10 %"
        elif self.lone_run and abs(delta) <= TOLERANCE:
            delta, where = self.lone_run[1], f" in run {self.lone_run[0]!r}"
        doubt = {
            "noisy": ", which the baseline's own noise could explain",
            "untested": ", and these runs cannot show whether that is noise",
        }
        ratio = f"{np.exp(delta):.3g}x"
        return f"The guard {self.name} is {ratio} the baseline's{where}{doubt.get(self.status, '')}."


def without_guards(runs: list[Run], skipped: Sequence[str]) -> list[Run]:
    known = sorted({*GUARDS, VALIDATION, *(name for run in runs for name in run.guards)})
    if isinstance(skipped, str) or not set(skipped) <= set(known):
        raise InputError(f"The guards to skip must be among {', '.join(known)}, not {skipped!r}.")
    if not skipped:
        return runs
    return [
        replace(
            run,
            guards={name: values for name, values in run.guards.items() if name not in skipped},
            validation=() if VALIDATION in skipped else run.validation,
        )
        for run in runs
    ]


def guard_levels(
    runs: Sequence[Run], curves: Curves, span: Span | None = None
) -> tuple[dict[str, Floats], dict[str, str]]:
    """Return each guard's mean logarithm over the window by run, and which run lacks each other guard."""
    levels, lacking = {}, {}
    for name in sorted({name for run in runs for name in run.guards}):
        means, ends, holes = np.transpose([_level(run, name, curves, span or curves.window) for run in runs])
        if np.isnan(means).all():
            continue
        if np.isnan(means).any():
            lacking[name] = f"run {runs[int(np.isnan(means).argmax())].name!r} has none above 0 in the window"
        elif np.ptp(ends) > 0.5:
            lacking[name] = f"run {runs[int(ends.argmin())].name!r} has none above 0 late in the window"
        elif (np.ptp(holes) if len(runs) > 1 else holes[0]) > _LONGEST_HOLE:
            lacking[name] = (
                f"run {runs[int(holes.argmax())].name!r} has no finite one in a part of the window"
            )
        else:
            levels[name] = means
    return levels, lacking


def compare_guards(
    levels: Mapping[str, Floats],
    rows: Sequence[list[int]],
    names: Sequence[str],
    *,
    paired: bool,
    floors: Mapping[str, Noise],
) -> tuple[Guard, ...]:
    guards = []
    for name, level in levels.items():
        ours, theirs, floor = level[rows[0]], level[rows[1]], floors.get(name)
        change = estimate(ours, theirs, paired=paired, floor=floor)
        noise = pool([spread(ours), floor]) if floor else spread(ours)
        critical = special.stdtrit(max(noise.df, _FEWEST_DF), 1 - ALPHA / 2)
        explained = abs(change.delta) <= critical * noise.sd * math.sqrt(1 / ours.size + 1 / theirs.size)
        gaps = theirs - (ours if paired else ours.mean())
        worst = int(np.abs(gaps).argmax())
        far = abs(gaps[worst]) > max(_LONE_TOLERANCE, _LONE_SDS * noise.sd)
        lone_run = (names[rows[1][worst]], float(gaps[worst])) if far else None
        guards.append(Guard(name, change, bool(explained), lone_run))
    return tuple(guards)


def with_late_moves(guards: Sequence[Guard], in_last_tenth: Sequence[Guard]) -> tuple[Guard, ...]:
    far = {
        guard.name: guard.estimate.delta
        for guard in in_last_tenth
        if guard.fails and abs(guard.estimate.delta) > _LONE_TOLERANCE
    }
    return tuple(guard if guard.fails else replace(guard, late=far.get(guard.name)) for guard in guards)


def _level(run: Run, name: str, curves: Curves, span: Span) -> tuple[float, float, float]:
    """Return the mean logarithm, and the shares of the window before its last value and in its holes."""
    if name not in run.guards:
        return math.nan, math.nan, math.nan
    positions = getattr(run, curves.axis)
    start, end = span.start, span.end
    if curves.at_end:
        start, end = _LAST_TENTH * positions[-1], positions[-1]
    inside = slice(positions.searchsorted(start), positions.searchsorted(end, "right"))
    values = run.guards[name][inside]
    # A step that the loss scaler skipped logs a norm of 0, NaN or infinity.
    measured = np.flatnonzero(np.isfinite(values) & (values > 0))
    if not measured.size:
        return math.nan, math.nan, math.nan
    gaps = np.diff(measured) if measured.size > 1 else np.ones(1)
    # A guard that is logged every few points has equal gaps. Steps that were skipped leave longer ones.
    hole = max(gaps.max() - 1, gaps.sum() - gaps.size * gaps.min())
    return float(np.log(values[measured]).mean()), (measured[-1] + 1) / values.size, hole / values.size
