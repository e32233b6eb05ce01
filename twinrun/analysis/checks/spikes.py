"""Name the runs whose loss had a spike or a passing blow-up that the other runs lack."""

import math
from collections.abc import Sequence

import numpy as np

from twinrun.analysis.checks.caveats import Caveat
from twinrun.analysis.checks.divergence import BLOW_UP
from twinrun.analysis.curves.align import shown_axis
from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.curves.scaled import Curves
from twinrun.analysis.stats.estimate import MAD_TO_SD, Estimate
from twinrun.analysis.stats.scatter import jitter_of
from twinrun.wording import amount, place

_HEIGHT_SDS = 8
_BRIEF_SHARE = 0.35
_MARGIN_SHARE = 0.05


def spike_warnings(
    curves: Curves, rows: Sequence[int], names: Sequence[str], window: Estimate, margin: Margin
) -> list[str]:
    """Warn of each run whose spike moves its window mean.

    A spike is far above the other runs, brief, and in sum matters beside the noise and the margin.
    """
    span = curves.window
    values = curves.values[:, span.points]
    total = sum((values[row] for row in rows), start=np.zeros(values.shape[1]))
    others = len(rows) - 1

    def excess(row: int, stride: int = 1) -> Floats:
        return values[row, ::stride] - (total[::stride] - values[row, ::stride]) / others

    samples = np.array([excess(row, 1 + values.shape[1] // 5000) for row in rows])
    usual = np.median(samples, axis=1)
    jitter = MAD_TO_SD * np.median(np.abs(samples - usual[:, None]))
    matters = 2 * window.sd if window.tested else abs(window.delta) / 2
    warnings = []
    for row, level in zip(rows, usual, strict=True):
        height = excess(row) - level
        high = height > _HEIGHT_SDS * jitter
        moved = float(height[high] @ span.weights[high])
        # A rise that is still there at the window's end, after several points, is a change and no spike.
        lasts = high.size > 1 and high[-2:].all()
        if (
            moved > max(matters, _MARGIN_SHARE * margin.limits[1], 1e-9)
            and span.weights[high].sum() < _BRIEF_SHARE
            and not lasts
        ):
            peak = int(height.argmax())
            warnings.append(
                f"Run {names[row]!r} has a spike of {amount(margin.shown(height[peak]), margin.unit)} at "
                f"{place(curves.positions[span.points][peak], curves.axis)}, which moves its window mean by "
                f"{amount(margin.shown(moved), margin.unit)}."
            )
    return warnings


def lone_blow_ups(curves: Curves, runs: Sequence[Run], split: int) -> tuple[list[str], list[Caveat]]:
    """Name each blow-up that the other arm lacks, at any point of training. The values are logarithms.

    It counts against the candidate if each of its runs has one of several points, and no baseline run has.
    """
    if runs[0].kind == "other" or curves.at_end:
        return [], []
    highest = curves.values[:split].max(axis=0), curves.values[split:].max(axis=0)
    found = {row: _blow_up(values, highest[row < split]) for row, values in enumerate(curves.values)}
    warnings = []
    for row, points in found.items():
        if points:
            losses, other = curves.values[row], "candidate" if row < split else "baseline"
            peak = points[int(losses[points].argmax())]
            ends = (
                place(curves.positions[point], shown_axis(curves.axis, runs))
                for point in (points[0], points[-1])
            )
            warnings.append(
                f"Run {runs[row].name!r} blew up at {' to '.join(dict.fromkeys(ends))}: its loss reached "
                f"{math.exp(losses[peak]):.4g}, {math.exp(losses[peak] - losses[0]):.2g}x its first and "
                f"{math.exp(losses[peak] - highest[row < split][peak]):.2g}x the {other}'s."
            )
    is_the_change = all(len(points) > 1 if row >= split else not points for row, points in found.items())
    return warnings, [Caveat("blow_up", "the loss blew up in the candidate alone")] * is_the_change


def _blow_up(values: Floats, other_arm: Floats) -> list[int]:
    """Find the points of a run's highest stretch far above both its own earlier loss and the other arm's."""
    excess = values - other_arm
    if excess.max() < math.log(BLOW_UP):
        return []
    height = np.minimum(excess - np.median(excess).clip(min=0), values - np.minimum.accumulate(values))
    # A short log has few calm points, and the quieter half of it shows the jitter.
    jitter = min(jitter_of(excess), jitter_of(excess[excess.size // 2 :])) if excess.size > 5 else 0.0
    high, peak = height > max(math.log(BLOW_UP), _HEIGHT_SDS * jitter), int(height.argmax())
    if not high[peak]:
        return []
    calm = np.flatnonzero(~high)
    return list(range(calm[calm < peak].max(initial=-1) + 1, calm[calm > peak].min(initial=high.size)))
