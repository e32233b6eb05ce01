"""The noise of public reruns, for a sense of scale where a recipe's own is unknown.

`public_noise.csv` states the method and the credits, and `benchmarks/public_noise.py` writes it.
"""

import csv
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import numpy as np
from scipy import special

from twinrun.analysis.curves.run import Run
from twinrun.analysis.curves.window import Window, parse_window
from twinrun.analysis.stats.estimate import ALPHA, Noise
from twinrun.analysis.stats.floor import MOST_BORROWED_DF, Floor
from twinrun.errors import InputError

PUBLIC = "public"
TABLE = "public_noise.csv"
_CAUTIOUS_QUANTILE = 0.9
# Two reruns are within this many sd of each other 95 times in 100.
_GAP_SDS = 1.96 * math.sqrt(2)
# More than 2, since a few points can estimate the jitter badly.
_JITTER_ERRORS = 4


@dataclass(frozen=True)
class PublicSet:
    """One set of reruns. Each sd is that of a run's mean log loss."""

    family: str
    series: str
    kind: str
    window: float
    last_tenth: float
    end: float


@dataclass(frozen=True)
class PublicScale:
    """How a delta stands beside the gaps between two public reruns, on the scale of the estimates."""

    sets: int
    exceeded: int
    """The sets in which two reruns are closer than the delta 95 times in 100."""
    quietest: float
    median: float
    noisiest: float
    delta: float
    jitter_error: float
    """The standard error that the runs' own jitter from point to point gives to the delta."""

    @property
    def within_jitter(self) -> bool:
        return abs(self.delta) < _JITTER_ERRORS * self.jitter_error

    @property
    def beyond_all(self) -> bool:
        return abs(self.delta) > math.hypot(self.noisiest, _JITTER_ERRORS * self.jitter_error)


@functools.cache
def public_sets() -> tuple[PublicSet, ...]:
    lines = (files(__package__) / TABLE).read_text(encoding="utf-8").splitlines()
    _, *rows = csv.reader(line for line in lines if not line.startswith("#"))
    return tuple(
        PublicSet(family, series, kind, *(float(sd) / 100 for sd in sds))
        for family, series, kind, *sds in rows
    )


def public_scale_of(delta: float, kind: str, window: Window, jitter_error: float = 0.0) -> PublicScale | None:
    """Place a delta among the gaps between public reruns. None for a metric that is no loss."""
    if kind == "other":
        return None
    # Window means are about as noisy for either loss. A last training loss is one batch's, and far noisier.
    sds = (
        [run_set.end for run_set in public_sets() if run_set.kind == kind]
        if window.at_end
        else [run_set.window for run_set in public_sets()]
    )
    gaps = _GAP_SDS * np.array(sds)
    quietest, median, noisiest = np.quantile(gaps, [0, 0.5, 1]).tolist()
    exceeded = int((gaps < abs(delta)).sum())
    return PublicScale(gaps.size, exceeded, quietest, median, noisiest, delta, jitter_error)


@functools.cache
def cautious_gap(kind: str, *, at_end: bool = False) -> float:
    """Return the gap between two runs that the public floor calls a difference."""
    noise = _cautious(
        [public for public in public_sets() if public.kind == kind], "end" if at_end else "window"
    )
    return float(special.stdtrit(noise.df, 1 - ALPHA / 2)) * math.sqrt(2) * noise.sd


def _cautious(sets: Sequence[PublicSet], part: str) -> Noise:
    families = {public.family for public in sets}
    sds = ([getattr(public, part) for public in sets if public.family == family] for family in families)
    return Noise(max(float(np.quantile(set_sds, _CAUTIOUS_QUANTILE)) for set_sds in sds), MOST_BORROWED_DF)


def public_floor(run: Run, window: Window, sets: Sequence[PublicSet] | None = None) -> Floor:
    """Return a floor for runs like this one: the 90th percentile of the noisiest family of recipes."""
    alike = [run_set for run_set in (public_sets() if sets is None else sets) if run_set.kind == run.kind]
    if not alike:
        raise InputError(
            f"The public floor is for losses, and {run.metric!r} is none. Use reruns of your own."
        )
    if not window.at_end and window != parse_window(None):
        raise InputError(
            f"The public floor is for the default window and for --at end, not for {window.text}. "
            "Leave out --window, or make a floor of your own with `twinrun floor`."
        )
    return Floor(
        metric=run.metric,
        window=window.text,
        varied="seed",
        paired=False,
        absolute=False,
        sets=len(alike),
        noise={part: _cautious(alike, "end" if window.at_end else part) for part in ("window", "last_tenth")},
        lengths={},
        window_points=0,
        runs=(),
    )
