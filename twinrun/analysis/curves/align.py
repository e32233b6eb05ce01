"""Bring runs onto one grid, without comparing unlike things and without extrapolating."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinrun.analysis.curves.run import Floats, Run
from twinrun.errors import InputError
from twinrun.formats.results import Axis, ShownAxis
from twinrun.wording import place, plural

AXES: tuple[Axis, ...] = ("tokens", "samples", "steps")

# Packed batches hold slightly different token counts from run to run; within this share they are one pace.
_PACE_TOLERANCE = 1e-3
_STEPS_IN_A_BIN = 10


@dataclass(frozen=True, kw_only=True)
class AlignedCurves:
    axis: Axis
    positions: Floats
    """(points,), on `axis`."""
    steps: Floats | None
    """(points,); None where the runs reach a position at different steps."""
    values: Floats
    """(runs, points)."""
    ends: list[float]
    """Where each run ends, on `axis`."""
    alignment_error: Floats | None
    """(runs, points): how far another way of interpolating, or of reading the logs, would move each value."""
    warnings: list[str]


def positions_on(run: Run, axis: Axis) -> Floats | None:
    """Return the run's positions on an axis, if it has them and they can serve as one."""
    positions: Floats | None = getattr(run, axis)
    if positions is None or not (np.isfinite(positions).all() and (positions[1:] > positions[:-1]).all()):
        return None
    return positions


def shown_axis(axis: Axis, runs: Sequence[Run]) -> ShownAxis:
    """Return what a result calls the axis. A log that has no steps may count epochs in their place."""
    return runs[0].step_unit if axis == "steps" else axis


def align(runs: Sequence[Run]) -> AlignedCurves:
    """Align finite runs of one metric on tokens, else samples, else steps."""
    axis, run_positions, warnings = _choose_axis(runs)
    warnings += _check_sampling(runs)
    _refuse_disjoint(runs, run_positions, axis)
    same_pace = axis == "steps" or _same_pace(runs, run_positions)
    shared, coarsest = _shared_points(run_positions)
    steps = error = None
    keys = run_positions
    if same_pace and axis != "steps" and 2 * shared.size < coarsest.size:
        keys = [run.steps for run in runs]
        shared, coarsest = _shared_points(keys)
        steps = shared

    if all(_inside(key, shared).size == shared.size for key in keys) and shared.size == coarsest.size > 0:
        positions, values = shared, _take(runs, keys, shared)
    elif runs[0].kind == "validation_loss" and not _shares_enough_points(shared, coarsest, share=0.5):
        positions, (values, error) = coarsest, _interpolate(runs, keys, coarsest)
        warnings.append(
            f"The runs were validated at different {axis}, so their losses were interpolated. "
            "Validate at the same points for a sharper answer."
        )
    elif runs[0].kind != "validation_loss" and _needs_bins(runs, keys):
        edges = _bin_edges(runs, shared, coarsest)
        positions, values = edges[1:], _bin(runs, keys, edges)
        warnings.append(
            f"The runs were logged at different {axis}, so each was averaged over the same "
            f"{plural(positions.size, 'bin')}."
        )
    else:
        if not _shares_enough_points(shared, coarsest, share=0):
            raise _different_grids(runs, keys, axis)
        positions, values = shared, _take(runs, keys, shared)
        warnings.append(_check_subsample(runs, keys, values, axis))
        error = _shift_if_interval_means(runs, keys, shared, values)

    if steps is not None:
        steps = positions
        positions = np.mean(
            [np.interp(steps, run.steps, x) for run, x in zip(runs, run_positions, strict=True)], axis=0
        )
    elif same_pace:
        steps = positions if axis == "steps" else np.interp(positions, run_positions[0], runs[0].steps)
    return AlignedCurves(
        axis=axis,
        positions=positions,
        steps=steps,
        values=values,
        ends=[float(x[-1]) for x in run_positions],
        alignment_error=error,
        warnings=warnings,
    )


def align_ends(runs: Sequence[Run]) -> AlignedCurves:
    """Return each run's last value, as one point at the end of the longest run."""
    axis, positions, warnings = _choose_axis(runs)
    warnings += _check_sampling(runs)
    unknown = [run for run in runs if run.sampling != "single_step" and not _every_step(run)]
    if runs[0].kind == "training_loss" and unknown and _gaps_differ([run.steps for run in runs]):
        unlike = "The runs were logged at different intervals, so their last values"
        if any(run.sampling == "interval_mean" for run in unknown):
            raise InputError(f"{unlike} are means over different stretches. Compare over a window instead.")
        warnings.append(f"{unlike} are not alike if they are means over those intervals.")
    ends = [float(x[-1]) for x in positions]
    return AlignedCurves(
        axis=axis,
        positions=np.array([max(ends)]),
        steps=None,
        values=np.array([run.values[-1:] for run in runs]),
        ends=ends,
        alignment_error=None,
        warnings=warnings,
    )


def _choose_axis(runs: Sequence[Run]) -> tuple[Axis, list[Floats], list[str]]:
    warnings: list[str] = []
    for axis in AXES:
        run_positions = [positions_on(run, axis) for run in runs]
        lacking = [run.name for run, positions in zip(runs, run_positions, strict=True) if positions is None]
        if not lacking:
            if axis == "steps":
                _refuse_epochs_against_steps(runs)
            return axis, [positions for positions in run_positions if positions is not None], warnings
        if any(getattr(run, axis) is not None for run in runs):
            warnings.append(
                f"Run {lacking[0]!r} has no rising count of {axis}, so the runs are not aligned on {axis}. "
                "That is right only if they all have the same batch size and sequence length."
            )
    raise InputError(f"Run {lacking[0]!r}: steps must be finite and strictly increasing.")


def _refuse_epochs_against_steps(runs: Sequence[Run]) -> None:
    by_unit = {run.step_unit: run.name for run in runs}
    if len(by_unit) > 1:
        raise InputError(
            f"Run {by_unit['epochs']!r} is logged by epoch and run {by_unit['steps']!r} by step, so their "
            "points cannot be matched. Give the same kind of log for every run."
        )


def _check_sampling(runs: Sequence[Run]) -> list[str]:
    means = [run for run in runs if run.sampling == "interval_mean" and not _every_step(run)]
    if not means or runs[0].kind == "validation_loss":
        return []
    for run in runs:
        if run.sampling == "single_step":
            raise InputError(
                f"Run {means[0].name!r} logs means over an interval and run {run.name!r} logs single steps. "
                "These differ even for one training. Give the same kind of log for every run."
            )
    return [
        f"Run {means[0].name!r} logs means over an interval, and run {run.name!r} does not say what it logs. "
        "If it logs single steps, the delta is wrong."
        for run in runs
        if run.sampling is None and not _every_step(run)
    ][:1]


def _refuse_disjoint(runs: Sequence[Run], run_positions: Sequence[Floats], axis: Axis) -> None:
    starts, ends = np.array([x[0] for x in run_positions]), np.array([x[-1] for x in run_positions])
    late, short = runs[int(starts.argmax())].name, runs[int(ends.argmin())].name
    if starts.max() > ends.min():
        raise InputError(
            f"The runs do not overlap: {short!r} ends at {place(ends.min(), axis)} and {late!r} starts at "
            f"{place(starts.max(), axis)}. Segments of a restarted run are one run; join them with --stitch."
        )


def _same_pace(runs: Sequence[Run], run_positions: Sequence[Floats]) -> bool:
    first, last = max(run.steps[0] for run in runs), min(run.steps[-1] for run in runs)
    if first > last:
        return False
    probes = np.linspace(first, last, 64)
    reached = np.array([np.interp(probes, run.steps, x) for run, x in zip(runs, run_positions, strict=True)])
    return bool(np.ptp(reached, axis=0).max() <= _PACE_TOLERANCE * reached.max())


def _inside(key: Floats, ends: Floats) -> Floats:
    """Return the part of `key` from the first of `ends` to the last."""
    return key[key.searchsorted(ends[0]) : key.searchsorted(ends[-1], "right")] if ends.size else ends


def _shared_points(keys: Sequence[Floats]) -> tuple[Floats, Floats]:
    """Return the points that every run has, and the sparsest run's points where all of them overlap."""
    overlap = np.array([max(key[0] for key in keys), min(key[-1] for key in keys)])
    grids = [_inside(key, overlap) for key in keys]
    # The sum breaks ties, so that the order of the runs does not matter.
    shared = coarsest = min(grids, key=lambda grid: (grid.size, -grid.sum()))
    for grid in grids:
        if not np.array_equal(grid, shared):
            shared = shared[grid[grid.searchsorted(shared).clip(max=grid.size - 1)] == shared]
    return shared, coarsest


def _shares_enough_points(shared: Floats, coarsest: Floats, share: float) -> bool:
    """Tell whether the shared points are that share of the sparsest run's, and reach its last tenth."""
    return bool(shared.size >= max(1, share * coarsest.size) and shared[-1] >= 0.9 * coarsest[-1])


def _take(runs: Sequence[Run], keys: Sequence[Floats], shared: Floats) -> Floats:
    values = np.empty((len(runs), shared.size))
    for row, run, key in zip(values, runs, keys, strict=True):
        first = key.searchsorted(shared[0])
        block = slice(first, first + shared.size)
        row[:] = run.values[block if np.array_equal(key[block], shared) else key.searchsorted(shared)]
    return values


def _interpolate(runs: Sequence[Run], keys: Sequence[Floats], grid: Floats) -> tuple[Floats, Floats]:
    from scipy.interpolate import PchipInterpolator

    if grid.size == 0 or min(key.size for key in keys) < 2:
        raise _different_grids(runs, keys, "points")
    curved, straight = [], []
    for run, key in zip(runs, keys, strict=True):
        # Its rounding must not carry a tiny loss to 0.
        curved.append(PchipInterpolator(key, run.values)(grid).clip(min=run.values.min()))
        straight.append(np.interp(grid, key, run.values))
    return np.array(curved), np.array(straight) - np.array(curved)


def _gap(key: Floats) -> float:
    return float(np.median(np.diff(key))) if key.size > 1 else float(key[0])


def _gaps_differ(keys: Sequence[Floats]) -> bool:
    gaps = [_gap(key) for key in keys]
    return max(gaps) > min(gaps) * (1 + _PACE_TOLERANCE)


def _every_step(run: Run) -> bool:
    return run.steps.size > 1 and bool((np.diff(run.steps) == 1).all())


def _logs_every_loss(run: Run) -> bool:
    """Tell whether every step's loss is in the log, alone or in a mean."""
    if run.sampling == "interval_mean":
        return bool((np.diff(run.steps) <= _gap(run.steps)).all())
    return _every_step(run)


def _needs_bins(runs: Sequence[Run], keys: Sequence[Floats]) -> bool:
    if not _gaps_differ(keys):
        return False
    partial = [run for run in runs if not _logs_every_loss(run)]
    means = [run for run in runs if run.sampling == "interval_mean" and not _every_step(run)]
    if partial and means:
        raise InputError(
            f"Run {means[0].name!r} logs means over intervals that are not those of the other runs, and the "
            f"log of {partial[0].name!r} has gaps, so they cannot be averaged alike. Log at one interval."
        )
    return not partial


def _bin_edges(runs: Sequence[Run], shared: Floats, coarsest: Floats) -> Floats:
    if shared.size > 2 and _shares_enough_points(shared, coarsest, share=1 / _STEPS_IN_A_BIN):
        return shared
    if coarsest.size > 2 * _STEPS_IN_A_BIN and all(map(_every_step, runs)):
        # A step that straddles an edge is shared between two bins. Wide bins make that a small part.
        return coarsest[::-_STEPS_IN_A_BIN][::-1]
    fine, *_, coarse = sorted(runs, key=lambda run: run.steps.size)[::-1]
    raise InputError(
        f"Runs {fine.name!r} and {coarse.name!r} log over intervals that seldom end together, so they "
        "cannot be averaged alike. Log at one interval."
    )


def _bin(runs: Sequence[Run], keys: Sequence[Floats], edges: Floats) -> Floats:
    values = np.empty((len(runs), edges.size - 1))
    for row, run, key in zip(values, runs, keys, strict=True):
        area = np.cumsum(run.values * np.diff(run.steps, prepend=run.steps[0]))
        row[:] = np.diff(np.interp(edges, key, area)) / np.diff(np.interp(edges, key, run.steps))
    return values


def _check_subsample(runs: Sequence[Run], keys: Sequence[Floats], values: Floats, axis: Axis) -> str:
    note = (
        f"The runs were logged at different {axis}; only the {plural(values.shape[1], 'point')} "
        "that all of them have were compared."
    )
    known = all(run.sampling is not None for run in runs)
    if known or runs[0].kind == "validation_loss" or not _gaps_differ(keys):
        return note
    gaps = np.array([_gap(key) for key in keys])
    if values.shape[1] >= 20:
        # Means over longer intervals are smoother than single steps of the same training.
        roughness = np.median(np.abs(np.diff(values, n=2)), axis=1)
        if 2 * roughness[gaps == gaps.max()].mean() < roughness[gaps == gaps.min()].mean():
            sparse, dense = runs[int(gaps.argmax())], runs[int(gaps.argmin())]
            raise InputError(
                f"Run {sparse.name!r} is logged less often than {dense.name!r} and is much smoother, so it "
                "seems to log means over an interval. Log every run at one interval."
            )
    return f"{note} If these logs hold means over an interval and not single steps, the delta is wrong."


def _shift_if_interval_means(
    runs: Sequence[Run], keys: Sequence[Floats], shared: Floats, values: Floats
) -> Floats | None:
    """Return how far the values would move if logs of unknown sampling held means over intervals."""
    unknown = any(run.sampling is None and not _every_step(run) for run in runs)
    if not unknown or runs[0].kind == "validation_loss" or shared.size < 2 or not _gaps_differ(keys):
        return None
    binned = _bin(runs, keys, shared)
    gaps = np.array([_gap(key) for key in keys])

    def roughness(rows: Floats) -> float:
        delta = rows[gaps == gaps.max()].mean(axis=0) - rows[gaps == gaps.min()].mean(axis=0)
        return float(np.median(np.abs(np.diff(delta))))

    # Runs on the same batches are close point by point. If they are so as single steps, they are no means.
    if shared.size >= 10 and 2 * roughness(values[:, 1:]) < roughness(binned):
        return None
    return np.pad(binned - values[:, 1:], ((0, 0), (1, 0)))


def _different_grids(runs: Sequence[Run], keys: Sequence[Floats], axis: str) -> InputError:
    other = next(
        (run for run, key in zip(runs, keys, strict=True) if not np.array_equal(key, keys[0])), runs[-1]
    )
    return InputError(
        f"Runs {runs[0].name!r} and {other.name!r} were logged at different {axis} and share too few points. "
        f"Interpolating {other.metric!r} would add more error than the noise. Log at the same points."
    )
