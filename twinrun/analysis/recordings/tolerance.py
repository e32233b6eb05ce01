"""How far rounding alone may move a tensor: measured on nudged reruns, or else judged from the precision."""

import collections
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from twinrun.analysis.recordings.assembly import Sketch
from twinrun.analysis.tensors.distance import norm, relative_difference
from twinrun.analysis.tensors.tolerance import MARGIN
from twinrun.formats.tensor_names import pattern

Sketches = Mapping[str, Sketch]

SKETCH_ROUNDING = 2e-6
"""Of its norm. Sums in fp32 put about 3e-7 into each sketch, and an update is compared through four."""
SENSITIVITY = 30
"""Weights that have drifted apart move an output or a gradient by up to this many times as much."""
BF16_BITS = 7
_LEAST_OUTPUT_TOLERANCE, _ROUNDINGS_IN_AN_OUTPUT = 2e-5, 4
_LEAST_GRADIENT_TOLERANCE = 1e-3
_ROUNDINGS_IN_A_GRADIENT = 16
_ELEMENTWISE = re.compile("adam|sgd|lion|lamb|rmsprop|adagrad|adadelta|adafactor", re.IGNORECASE)
_LEAST_UPDATE_TOLERANCE = 1e-3
# Newton-Schulz in bf16 turns the least difference between two gradients into several percent or more.
_MATRIX_ROUNDING, _MATRIX_UPDATE_TOLERANCE, _MATRIX_SCALE_TOLERANCE = 0.1, 0.5, 0.02
# Gradients that were 7e-5 apart have given updates 41 % apart, which is 50 times the square root.
_MATRIX_GAIN = 100


def epsilon(bits: int) -> float:
    return 2.0**-bits


def output_tolerance(bits: int, drift: float = 0.0) -> float:
    """Return how far rounding, and weights that have drifted apart, may move a module's output."""
    return max(_LEAST_OUTPUT_TOLERANCE, _ROUNDINGS_IN_AN_OUTPUT * epsilon(bits), SENSITIVITY * drift)


def token_weight_tolerance(bits: int) -> float:
    """The weights are read from a gradient that is rounded, though never to less than bf16."""
    return max(_LEAST_GRADIENT_TOLERANCE, _ROUNDINGS_IN_AN_OUTPUT * epsilon(max(bits, BF16_BITS)))


def typical_size(sketches: Sketches) -> float:
    """Return the median tensor's root mean square."""
    sizes = [norm(sketch.parts[None]) / math.sqrt(sketch.values or 1) for sketch in sketches.values()]
    return statistics.median([size for size in sizes if math.isfinite(size)] or [0])


def are_elementwise(optimizers: Iterable[str]) -> bool:
    return all(map(_ELEMENTWISE.search, optimizers))


def scale_of(baseline: np.ndarray, candidate: np.ndarray) -> tuple[float, float]:
    """Return the multiple of the baseline that is nearest, and what it leaves, relative to the baseline."""
    size = norm(baseline)
    if not 0 < size < math.inf:
        return 1.0, 0.0
    ratio = float(baseline @ candidate) / size**2
    return ratio, norm(candidate - ratio * baseline) / size


class MeasuredNoise:
    """Tolerances for one stage, from reruns of the baseline."""

    def __init__(self) -> None:
        # A few reruns say little of one tensor, so the same tensor of every layer counts too.
        self._distances: dict[tuple[str, str | None], float] = collections.defaultdict(float)
        self._scales: dict[str, float] = collections.defaultdict(float)
        self._typical = 0.0

    def add(self, baseline: Sketches, reruns: Sequence[Sketches]) -> "MeasuredNoise":
        for rerun in reruns:
            for name in baseline.keys() & rerun.keys():
                self._add(pattern(name), baseline[name], rerun[name])
        self._typical = statistics.median(self._distances.values() or [0])
        return self

    def distance(self, name: str, block: str | None) -> float:
        return MARGIN * max(self._distances[pattern(name), block], self._typical)

    def scale(self, name: str) -> float:
        return MARGIN * self._scales[pattern(name)]

    def _add(self, kind: str, baseline: Sketch, rerun: Sketch) -> None:
        for block, old in baseline.parts.items():
            distance = relative_difference(old, rerun.parts.get(block, old))
            if math.isfinite(distance):
                self._distances[kind, block] = max(self._distances[kind, block], distance)
        ratio, _ = scale_of(baseline.parts[None], rerun.parts[None])
        self._scales[kind] = max(self._scales[kind], abs(ratio - 1))


class AssumedNoise:
    """Tolerances for one stage, without reruns."""

    def __init__(self, distance: float, scale: float = 0.0) -> None:
        self._distance, self._scale = distance, scale

    @classmethod
    def of_gradients(cls, bits: int) -> "AssumedNoise":
        return cls(max(_LEAST_GRADIENT_TOLERANCE, _ROUNDINGS_IN_A_GRADIENT * epsilon(bits)))

    @classmethod
    def of_updates(cls, optimizers: Iterable[str]) -> "AssumedNoise":
        if are_elementwise(optimizers):
            return cls(_LEAST_UPDATE_TOLERANCE, _LEAST_UPDATE_TOLERANCE)
        return cls(_MATRIX_UPDATE_TOLERANCE, _MATRIX_SCALE_TOLERANCE)

    def distance(self, name: str, block: str | None) -> float:
        return self._distance

    def scale(self, name: str) -> float:
        return self._scale


def orthogonalized(gradient_distance: float, *, has_reruns: bool) -> float:
    """Return how far Muon may move an update. It raises noise to full size where a gradient lacks rank.

    Reruns measure that, but a nudge of fp32 weights seldom reaches the bf16 rounding inside the optimizer.
    """
    return _MATRIX_ROUNDING if has_reruns else _MATRIX_GAIN * math.sqrt(gradient_distance)


def orthogonalized_state(gradient_distance: float) -> float:
    """Return how far rounding may move what an optimizer keeps of Muon's updates. Squaring doubles it."""
    return 2 * max(_MATRIX_ROUNDING, orthogonalized(gradient_distance, has_reruns=False))


def flipped_signs(gradient_distance: float, values: int) -> float:
    """Return how far an update may move when noise flips the sign of a few gradients near zero.

    Adam's first steps are as long for those as for any other. Noise of relative size d flips a share d / pi.
    """
    expected = values * min(gradient_distance, math.pi) / math.pi
    if not expected:
        return 0.0
    # The second term is about what a Poisson count exceeds once in 100,000 draws, when few are expected.
    flips = 7 * expected + math.floor(12 / math.log(math.e + 1 / expected))
    return 2 * math.sqrt(flips / values)
