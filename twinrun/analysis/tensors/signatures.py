"""Put the pattern of a difference into words, where it has one."""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from twinrun.analysis.tensors.distance import EPSILON, Pair, norm, relative_difference

# A scaled copy explains a difference if it leaves less than this share of it.
_UNEXPLAINED = 0.15
_SAME_NUMBER = 0.02
_PARALLEL = 0.99
_MOST_PLACES = 6
_SAMPLED_ROWS = 64
# Fewer values than this might fit in bf16, or repeat, by chance.
_ENOUGH_VALUES = 16


def of_values(pair: Pair, degrees: Mapping[str, int]) -> Iterator[str]:
    """Describe how a tensor differs, if it is not finite, all zeros, rounded or scaled."""
    if not np.isfinite(pair.candidate).all():
        yield "not finite"
    elif not pair.candidate.any():
        yield "all zeros"
    elif not pair.baseline.any():
        yield "all zeros in the baseline"
    elif is_rounded_to_bf16(pair):
        yield "rounded to bf16"
    elif scaled := _scale_signature(pair, degrees):
        yield scaled


def of_gradient(pair: Pair) -> Iterator[str]:
    """Point out a gradient whose error has the size of bf16's rounding."""
    if EPSILON["bfloat16"] / 16 < pair.distance() < EPSILON["bfloat16"]:
        yield "an error the size of bf16's rounding"


def of_rows(baseline: np.ndarray, candidate: np.ndarray, distance: float) -> Iterator[str]:
    """Tell rows in another order, as some layouts save those of a gated weight."""
    if baseline.shape[1] < _ENOUGH_VALUES or not _UNEXPLAINED < distance < math.inf:
        return
    sample = baseline[:: math.ceil(len(baseline) / _SAMPLED_ROWS)]
    nearest = (np.einsum("ij,ij->i", candidate, candidate) - 2 * sample @ candidate.T).argmin(axis=1)
    if relative_difference(sample, candidate[nearest]) < _UNEXPLAINED * distance:
        yield "nearly the same rows, in another order"


def of_init(pair: Pair) -> Iterator[str]:
    """Point out an initial weight whose shards are copies of each other."""
    shards = [pair.candidate[pair.shards == shard] for shard in np.unique(pair.shards)]
    if any(np.array_equal(one, other) and np.ptp(one) for one, other in itertools.pairwise(shards)):
        yield "its shards are copies of each other"


def of_batch(pair: Pair) -> Iterator[str]:
    """Describe how two batches differ: in the sequences read, or only at a few positions."""
    if len(pair.shape) == 1:
        counts = np.zeros(pair.shape)
        counts[pair.positions] = pair.candidate
        unread, repeated = (counts == 0).sum(), (counts > 1).sum()
        yield f"of {counts.size} sequences, {unread} were not read and {repeated} were read again"
        return
    places = np.unique(pair.positions[pair.baseline != pair.candidate] % pair.shape[1])
    if len(places) <= min(_MOST_PLACES, pair.shape[1] // 2):
        yield f"only at position {', '.join(map(str, places))} of each sequence"


def of_update(pair: Pair, gradient: np.ndarray) -> Iterator[str]:
    """Point out an update that is parallel to the gradient in the candidate alone."""
    descent = -gradient[pair.positions].astype(np.float64)
    if _cosine(pair.candidate, descent) > _PARALLEL > _cosine(pair.baseline, descent):
        yield "parallel to the gradient, as plain SGD would be"


def is_rounded_to_bf16(pair: Pair) -> bool:
    is_close = pair.distance() < EPSILON["bfloat16"] and pair.candidate.size >= _ENOUGH_VALUES
    return is_close and _fits_bf16(pair.candidate) and not _fits_bf16(pair.baseline)


def _scale_signature(pair: Pair, degrees: Mapping[str, int]) -> str | None:
    ratio = float((pair.candidate * pair.baseline).sum()) / norm(pair.baseline) ** 2
    left = relative_difference(pair.baseline, pair.candidate - (ratio - 1) * pair.baseline)
    if left > _UNEXPLAINED * min(pair.distance(), abs(ratio)):
        return None
    return scale_in_words(ratio, degrees, has_direction=pair.baseline.size > 1)


def scale_in_words(ratio: float, degrees: Mapping[str, int], *, has_direction: bool = True) -> str:
    direction = f"{'same' if ratio > 0 else 'opposite'} direction, " if has_direction else ""
    digits = 2 if math.isclose(ratio, round(ratio, 2), rel_tol=1e-3) and abs(abs(ratio) - 1) > 0.01 else 3
    digits = max(digits, 1 - math.floor(math.log10(min(abs(ratio), abs(abs(ratio) - 1)) or 1)))
    matches = [
        f"{prefix}{name}"
        for name, degree in degrees.items()
        for prefix, number in (("", degree), ("1 over ", 1 / degree))
        if degree > 1 and math.isclose(ratio, number, rel_tol=_SAME_NUMBER)
    ]
    equal = f", equal to {' and to '.join(matches)}" if matches else ""
    return f"{direction}{abs(ratio):.{digits}f}x the size{equal}"


def _fits_bf16(values: np.ndarray) -> bool:
    return not (values.astype(np.float32).view(np.uint32) & 0xFFFF).any()


def _cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float((one * other).sum()) / (norm(one) * norm(other) or math.inf)
