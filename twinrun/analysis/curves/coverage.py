"""Whether the stretch that all runs share covers the window and reaches the end of training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinrun.analysis.curves.align import AXES, AlignedCurves, shown_axis
from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.curves.window import Window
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
    """Return the run that stopped furthest from the length that its own log planned."""
    share, run = min(((_planned_share(run), run) for run in runs), key=lambda pair: pair[0])
    if share >= 1 or run.planned_steps is None:
        return None
    planned = count(run.planned_steps, "steps")
    return Shortfall(
        f"run {run.name!r} stops at {place(run.steps[-1], run.step_unit)} of a planned {planned}", far=False
    )


def missing_end(runs: Sequence[Run], aligned: AlignedCurves, start: float) -> Shortfall | None:
    """Say why the end of training is left out, with the window from `start` that asks for the rest."""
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


def missing_stretch(
    runs: Sequence[Run], aligned: AlignedCurves, start: float, end: float, share: float
) -> Shortfall | None:
    """Say why much of a stretch is left out: one run's log starts late, or has a hole."""
    positions = aligned.positions
    edges = np.concatenate([[start], positions[(positions > start) & (positions <= end)]])
    if edges.size < 2 or (gaps := np.diff(edges)).max() <= share * (end - start):
        return None
    first, last = edges[gaps.argmax() :][:2]
    run_positions = [getattr(run, aligned.axis) for run in runs]
    inside = [int(x.searchsorted(last) - x.searchsorted(first, "right")) for x in run_positions]
    at = int(np.argmin(inside))
    # A log that is sparse all along has no hole.
    usual = (
        float(np.quantile(np.diff(run_positions[at]), 0.5, method="lower"))
        if run_positions[at].size > 1
        else math.inf
    )
    if not max(inside) or inside[at] or last - first < _HOLE_INTERVALS * usual:
        return None
    reached = place(last, shown_axis(aligned.axis, runs))
    cause = f"run {runs[at].name!r} has no points in much of the window, up to {reached}"
    return Shortfall(cause, _window_advice(aligned, float(last)), far=False)


def cut_short(baseline: Sequence[Run], candidate: Sequence[Run], window: Window) -> Shortfall | None:
    """Find a run that is not shown to have ended as planned, although it reaches the points compared."""
    if window.end.unit != "percent":
        return None
    runs = [*baseline, *candidate]
    for run in runs:
        if run.crashed and not _is_whole(run, runs):
            last = (run.training or run).steps[-1]
            cause = f"the log of run {run.name!r} ends in an error after {place(last, run.step_unit)}"
            advice = "" if window.at_end else "To ask about the steps before it, give a --window in steps."
            return Shortfall(cause, advice, far=False)
    if window.at_end:
        return uneven_lengths(baseline) or uneven_lengths(candidate) or _unexplained_lengths(runs)
    ends, candidate_rows = _ends(runs), slice(len(baseline), None)
    # Reruns that meet a time limit end a little apart, but not all of one arm before the same last step.
    is_systematic = (
        len(candidate) > 1
        and np.ptp(ends[: candidate_rows.start]) == 0
        and ends[candidate_rows].max() < ends[0]
    )
    last = candidate[int(ends[candidate_rows].argmax())]
    is_due = last.steps[-1] + _interval(last.steps) <= last.steps[-1] * ends[0] / max(
        ends[candidate_rows].max(), 1e-300
    )
    if is_systematic and is_due and not _ended_as_planned(last):
        cause = f"every candidate run ends before the baseline's, by {place(last.steps[-1], last.step_unit)}"
        return Shortfall(cause, "To ask about the steps before that, give a --window in steps.", far=False)
    return None


def _ends(runs: Sequence[Run]) -> Floats:
    axis = next(axis for axis in AXES if all(getattr(run, axis) is not None for run in runs))
    return np.array([getattr(run, axis)[-1] for run in runs])


def _ended_as_planned(run: Run) -> bool:
    return run.ended_on_purpose or bool(run.planned_steps and _planned_share(run) >= 1)


def _is_whole(run: Run, runs: Sequence[Run]) -> bool:
    """Tell whether a run had taken its last step when it crashed, as one that fails to shut down has."""
    steps = (run.training or run).steps
    if run.ended_on_purpose:
        return True
    if run.planned_steps:
        return bool(steps[-1] >= run.planned_steps - (steps[0] == 0))
    # A loop that counts from 0 trains on for a whole interval after its last line.
    logs_its_end = steps[0] > 0 or _interval(steps) <= 1
    ends = [(other.training or other).steps[-1] for other in runs if not other.crashed]
    return bool(logs_its_end and ends and steps[-1] >= max(ends))


def _unexplained_lengths(runs: Sequence[Run]) -> Shortfall | None:
    """Find a far shorter arm whose log does not say that it was meant to be. A crash looks the same."""
    ends = _ends(runs)
    for run, end in zip(runs, ends, strict=True):
        if end < SHORTEST_SHARE * ends.max() and not _ended_as_planned(run):
            return Shortfall(
                f"run {run.name!r} stops at {place(run.steps[-1], run.step_unit)}, "
                f"{int(100 * end / ends.max())} % of the longest run, and its log does not say that this was "
                "planned",
                "If it was, log the planned length too, as in `step 400/400`.",
                far=False,
            )
    return None


def uneven_lengths(arm: Sequence[Run]) -> Shortfall | None:
    """Find a run that is much shorter than its replicates. Only different arms may differ so by design."""
    short, long = (pick(arm, key=lambda run: run.steps[-1]) for pick in (min, max))
    if short.steps[-1] >= SHORTEST_SHARE * long.steps[-1]:
        return None
    early, late = (place(run.steps[-1], run.step_unit) for run in (short, long))
    return Shortfall(f"run {short.name!r} stops at {early}, and its replicate {long.name!r} at {late}")


def _planned_share(run: Run) -> float:
    if run.ended_on_purpose or not run.planned_steps:
        return 1.0
    steps, interval = run.steps, _interval(run.steps)
    # A run that finished between two logged points looks the same. Some loops count from 0.
    if steps[-1] + interval > run.planned_steps - (steps[0] == 0):
        return 1.0
    share = float(steps[-1] / run.planned_steps)
    # Many loops leave out the line of their very last step.
    return 1.0 if share >= 1 - END_SHARE and steps[-1] + interval >= run.planned_steps else share


def _interval(steps: Floats) -> float:
    return float(np.median(np.diff(steps[-100:]))) if steps.size > 1 else float(steps[0])


def _window_advice(aligned: AlignedCurves, start: float) -> str:
    if aligned.steps is not None:
        first = math.ceil(np.interp(start, aligned.positions, aligned.steps))
        window = f"{min(first, aligned.steps[-1]):.15g}:{aligned.steps[-1]:.15g}"
    elif aligned.axis == "tokens":
        window = f"{start / 1e6:.12g}M:{aligned.positions[-1] / 1e6:.12g}M"
    else:
        return ""
    return f"To ask about the stretch that all runs have, give --window {window}."
