"""How coarsely a log wrote its numbers."""

import numpy as np
from numpy.typing import NDArray

_MOST_DIGITS = 10
_POINTS_SAMPLED = 1000


def resolution_of(values: NDArray[np.float64], digits: int | None = None) -> float | None:
    """Return one unit of the last digit in a curve's second half; None if the numbers were not rounded.

    `digits` are the significant digits, where the format fixes them. Otherwise the numbers show it.
    """
    sample = np.abs(values[:: -1 - values.size // _POINTS_SAMPLED])  # The latest first.
    sample = sample[np.isfinite(sample) & (sample > 1e-30)]
    if sample.size == 0:
        return None
    exponents = np.floor(np.log10(sample))
    late = int(np.sort(exponents[: (sample.size + 1) // 2])[sample.size // 4])
    if digits is not None:
        return float(f"1e{late + 1 - digits}")
    if (sample == np.rint(sample)).all():
        return None
    # A log has either fixed decimals, as in `.4f`, or fixed significant digits, as in `.4g`.
    for count in range(1, _MOST_DIGITS + 1):
        last = late + 1 - count
        if _are_multiples(sample, 10.0**last) or _are_multiples(sample, 10.0 ** (exponents + 1 - count)):
            return float(f"1e{last}")
    return None


def _are_multiples(values: NDArray[np.float64], unit: float | NDArray[np.float64]) -> bool:
    rounded = np.rint(values / unit) * unit
    # TensorBoard stores a rounded number as the nearest float32.
    with np.errstate(over="ignore"):
        return bool(
            ((np.abs(rounded - values) <= 1e-14 * values) | (rounded.astype(np.float32) == values)).all()
        )
