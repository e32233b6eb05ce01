"""Whether the stretch that all runs share covers the window and reaches the end of training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinrun.analysis.curves.align import Aligned
from twinrun.analysis.curves.run import Run
from twinrun.wording import count, place

END_SHARE = 0.02
# Reruns that stop at a target loss end a little apart, and their spread is still the recipe's noise.
SHORTEST_SHARE = 0.8
_HOLE_INTERVALS = 5


@dataclass(frozen=True)
class Shortfall:
    """Why the runs do not cover what was asked about."""

    cause: str
    advice: str = ""
    far: bool = True
    """Whether it is so large that a floor does not apply to these runs, and cannot be made from them."""


def unfinished(runs: Sequence[Run]) -> Shortfall | None:
    """The run that stopped furthest from the length that its own log planned."""
    share, run = min(((_planned_share(run), run) for run in runs), key=lambda each: each[0])
    if share >= 1 - END_SHARE or run.planned_steps is None:
        return None
    planned = count(run.planned_steps, "steps")
    return Shortfall(
        f"run {run.name!r} stops at {place(run.steps[-1], 'steps')} of a planned {planned}", far=False
    )


def missing_end(runs: Sequence[Run], aligned: Aligned, start: float) -> Shortfall | None:
    """Why the end of training is left out, with the window from `start` that asks for the rest."""
    last, longest = float(aligned.positions[-1]), max(aligned.ends)
    share, stopped = last / longest if longest > 0 else 1.0, unfinished(runs)
    if stopped:
        cause = stopped.cause
    elif share < 1 - END_SHARE:
        shortest = runs[int(np.argmin(aligned.ends))].name
        cause = f"run {shortest!r} shares only the first {int(100 * share)} % of the longest run"
    else:
        return None
    schedules = "" if stopped else " If the schedules differ by design, give --at end."
    return Shortfall(
        cause, f"{_window_advice(aligned, start)}{schedules}".strip(), far=share < SHORTEST_SHARE
    )


def missing_stretch(runs: Sequence[Run], aligned: Aligned, start: float, end: float) -> Shortfall | None:
    """Why most of the window is left out: one run's log starts late, or has a hole."""
    positions = aligned.positions
    edges = np.concatenate([[start], positions[(positions > start) & (positions <= end)]])
    if edges.size < 2 or (gaps := np.diff(edges)).max() <= (end - start) / 2:
        return None
    first, last = edges[gaps.argmax() :][:2]
    own = [getattr(run, aligned.axis) for run in runs]
    inside = [int(x.searchsorted(last) - x.searchsorted(first, "right")) for x in own]
    at = int(np.argmin(inside))
    # A log that is sparse all along has no hole.
    usual = float(np.quantile(np.diff(own[at]), 0.5, method="lower")) if own[at].size > 1 else math.inf
    if not max(inside) or inside[at] or last - first < _HOLE_INTERVALS * usual:
        return None
    cause = f"run {runs[at].name!r} has no points in most of the window, up to {place(last, aligned.axis)}"
    return Shortfall(cause, _window_advice(aligned, float(last)), far=False)


def uneven_lengths(arm: Sequence[Run]) -> Shortfall | None:
    """A run that is much shorter than its replicates. Only different arms may differ in length by design."""
    short, long = (pick(arm, key=lambda run: run.steps[-1]) for pick in (min, max))
    if short.steps[-1] >= SHORTEST_SHARE * long.steps[-1]:
        return None
    early, late = (place(run.steps[-1], "steps") for run in (short, long))
    return Shortfall(f"run {short.name!r} stops at {early}, and its replicate {long.name!r} at {late}")


def _planned_share(run: Run) -> float:
    if run.ended_on_purpose or not run.planned_steps:
        return 1.0
    steps = run.steps
    interval = float(np.median(np.diff(steps[-100:]))) if steps.size > 1 else float(steps[0])
    # A run that finished between two logged points looks the same. Some loops count from 0.
    if steps[-1] + interval > run.planned_steps - (steps[0] == 0):
        return 1.0
    return float(steps[-1] / run.planned_steps)


def _window_advice(aligned: Aligned, start: float) -> str:
    if aligned.steps is not None:
        first = math.ceil(np.interp(start, aligned.positions, aligned.steps))
        window = f"{min(first, aligned.steps[-1]):.15g}:{aligned.steps[-1]:.15g}"
    elif aligned.axis == "tokens":
        window = f"{start / 1e6:.12g}M:{aligned.positions[-1] / 1e6:.12g}M"
    else:
        return ""
    return f"To ask about the stretch that all runs have, give --window {window}."
