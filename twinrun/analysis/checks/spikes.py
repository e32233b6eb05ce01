"""Name the runs whose window mean a brief spike has moved."""

from collections.abc import Sequence

import numpy as np

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.curves.scaled import Curves
from twinrun.analysis.stats.estimate import Estimate
from twinrun.wording import amount, place

_HEIGHT_SDS = 8
_MAD_TO_SD = 1.4826
_BRIEF_SHARE = 0.35
_MARGIN_SHARE = 0.05


def spike_warnings(
    curves: Curves, rows: Sequence[int], names: Sequence[str], window: Estimate, margin: Margin
) -> list[str]:
    """A spike is far above the other runs, brief, and in sum matters beside the noise and the margin."""
    span = curves.window
    values = curves.values[:, span.points]
    total = sum((values[row] for row in rows), start=np.zeros(values.shape[1]))
    others = len(rows) - 1

    def excess(row: int, stride: int = 1) -> Floats:
        return values[row, ::stride] - (total[::stride] - values[row, ::stride]) / others

    samples = np.array([excess(row, 1 + values.shape[1] // 5000) for row in rows])
    usual = np.median(samples, axis=1)
    jitter = _MAD_TO_SD * np.median(np.abs(samples - usual[:, None]))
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
