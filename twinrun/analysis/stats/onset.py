"""Where in training a difference can first be told from noise."""

from dataclasses import dataclass

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.curves.scaled import Curves
from twinrun.analysis.stats.estimate import ALPHA, Estimate, estimate

MOST_BINS = 10


@dataclass(frozen=True)
class Bin:
    start: float
    end: float
    estimate: Estimate


def bins_of(curves: Curves, baseline: Floats, candidate: Floats, *, paired: bool) -> tuple[Bin, ...]:
    """Test the delta in each bin of training. No floor is used: early noise is not the window's."""
    return tuple(
        Bin(span.start, span.end, estimate(span.mean(baseline), span.mean(candidate), paired=paired))
        for span in curves.bins(MOST_BINS)
    )


def first_detectable(bins: tuple[Bin, ...], level: float = ALPHA) -> float | None:
    """Return the end of the first bin that differs, after Bonferroni's correction."""
    return next((part.end for part in bins if part.estimate.p_value < level / len(bins)), None)
