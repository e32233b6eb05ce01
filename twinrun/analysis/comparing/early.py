"""Early looks: the windows that they test, and which comparisons stop there."""

import itertools
from collections.abc import Sequence

from twinrun.analysis.comparing.comparison import Comparison


def early_windows(first_step: int, step: int, *, is_first: bool) -> list[str]:
    """List the second half of the steps so far. The first look also takes the quarter and the eighth.

    Early on a delta often changes its sign, and would cancel in one long window.
    """
    ends = [first_step + (step - first_step) // 2**halvings for halvings in range(4 if is_first else 2)]
    latest, *earlier = ((start + 1, end) for end, start in itertools.pairwise(ends))
    return [f"{start}:{end}" for start, end in (latest, *(span for span in earlier if span[0] < span[1]))]


def early_stop(windows: Sequence[Comparison]) -> Comparison | None:
    """Pick the first of one look's comparisons that stops the runs. None if they must go on."""
    return next(filter(_stops, windows), None)


def needs_another_pair(windows: Sequence[Comparison]) -> bool:
    """Tell whether a delta lies beyond the margin, so that more runs to this look could stop them all."""
    return any(
        not window.margin.limits[0] <= window.evidence.window.delta <= window.margin.limits[1]
        for window in windows
        if window.measurement and not window.evidence.deterministic
    )


def _stops(so_far: Comparison) -> bool:
    if not so_far.divergences:
        return so_far.verdict != "inconclusive"
    # A rise that began inside the window may be a spike, from which the run would recover.
    return not all(found.is_rise and found.step > so_far.window.start.value for found in so_far.divergences)
