"""Choose the best point of a grid, widen the grid where that lies at its edge, and say what it may miss."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

Place = tuple[int, ...]
"""An index into each axis of a grid."""
_NOISE_CONFIDENCE = 0.9


@dataclass(frozen=True, kw_only=True)
class Search:
    tried: list[Place]
    """The part of the grid that the search has reached."""
    waiting: list[Place]
    """Those that have no loss yet. The search has ended once there are none."""
    best: Place | None = None
    """None while it waits, and if every run diverged."""
    edges: tuple[int, ...] = ()
    """The axes on which the best lies at an end that could not be moved further."""


def search(losses: Mapping[Place, float | None], given: Sequence[range], ordered: Sequence[bool]) -> Search:
    """Follow the best point outwards from the given part of the grid, by one value at a time.

    Args:
        losses: of every point that may be tried: infinite if it diverged, None if it has yet to run.
        given: for each axis, the indexes that the user asked for.
        ordered: for each axis, whether its values have an order, and so an edge.
    """
    spans = list(given)
    while True:
        tried = [place for place in itertools.product(*spans) if place in losses]
        known = {place: loss for place in tried if (loss := losses[place]) is not None}
        if len(known) < len(tried):
            return Search(tried=tried, waiting=[place for place in tried if place not in known])
        # Of equal losses, the one furthest from the edges.
        best = min(tried, key=lambda place: (known[place], _ends_at(place, spans)))
        has_best = math.isfinite(known[best])
        wider, edges = list(spans), []
        for axis, span in enumerate(spans):
            for step in (-1, 1) if ordered[axis] else ():
                end = span[0] if step < 0 else span[-1]
                if (not has_best or best[axis] == end) and _with_coordinate(best, axis, end + step) in losses:
                    wider[axis] = range(
                        min(wider[axis].start, end + step), max(wider[axis].stop, end + step + 1)
                    )
                elif _with_coordinate(best, axis, best[axis] + step) not in known:
                    edges.append(axis)
        if wider == spans:
            return Search(
                tried=tried, waiting=[], best=best if has_best else None, edges=tuple(dict.fromkeys(edges))
            )
        spans = wider


def gain_between_values(
    losses: Mapping[Place, float], best: Place, axes: Sequence[Sequence[float] | None]
) -> float:
    """Estimate how much lower the loss gets between the best point and its neighbours.

    On each axis, a parabola goes through the best point and the two nearest ones that did not diverge.

    Args:
        losses: the logarithm of the loss at each point that was tried.
        axes: the values of each axis, or None where they have no order.
    """
    gain = 0.0
    for axis, values in enumerate(axes):
        if values is None:
            continue
        positions = np.log(values) if min(values) > 0 else np.asarray(values, dtype=float)
        line = {
            index: losses[place]
            for index in range(len(values))
            if (place := _with_coordinate(best, axis, index)) in losses
        }
        nearest = sorted(
            (index for index, loss in line.items() if math.isfinite(loss)),
            key=lambda index: abs(index - best[axis]),
        )[:3]
        if len(nearest) < 3:
            continue
        parabola = np.polynomial.Polynomial.fit(positions[nearest], [line[index] for index in nearest], 2)
        around = [index for index in line if abs(index - best[axis]) <= 1]
        between = np.linspace(positions[min(around)], positions[max(around)], 201)
        gain += max(0.0, losses[best] - float(parabola(between).min()))
    return gain


def gain_from_luck(losses: Sequence[float], deltas: Sequence[float]) -> float:
    """Estimate how much lower the truly best value's loss is than that of the one that won on one seed.

    Args:
        losses: the logarithm of the loss at each point that was tried.
        deltas: the same of the candidate less the baseline, in each judged pair. They give a run's noise.
    """
    finite = np.array([loss for loss in losses if math.isfinite(loss)])
    if finite.size < 2 or len(set(deltas)) < 2:
        return 0.0
    # A false alarm comes where a few pairs happen to look quiet, so take an upper bound of their noise.
    df = len(deltas) - 1
    sd = math.sqrt(np.var(deltas, ddof=1) / 2 * df / special.chdtri(df, _NOISE_CONFIDENCE))
    # The expected minimum, if each true loss lies around the measured one. Levels are in units of the noise.
    levels, gaps = np.linspace(-8, 8, 801), (finite - finite.min()) / sd
    first_is_above, others_are_above = (
        special.ndtr(-levels),
        special.ndtr(np.sort(gaps)[1:, None] - levels).prod(axis=0),
    )
    return sd * float((first_is_above * (1 - others_are_above)).sum() * (levels[1] - levels[0]))


def _with_coordinate(place: Place, axis: int, index: int) -> Place:
    return (*place[:axis], index, *place[axis + 1 :])


def _ends_at(place: Place, spans: Sequence[range]) -> int:
    return sum(index in (span[0], span[-1]) for index, span in zip(place, spans, strict=True))
