"""Move a rerun's weights and gradients as another layout's rounding might. That gives the tolerances."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch

# About what an fp32 sum of a few thousand terms moves by when its order changes.
_FP32_SUM_ROUNDING = 1e-6
_FLIPPED_WEIGHTS, _FLIPPED_GRADIENTS, _MIN_FLIPPED_VALUES = 1 / 64, 1 / 16, 2
_MUON_MIN_FLIPPED_VALUES, _MUON_MIN_FLIPPED_SHARE = 1024, 1 / 32


def random_stream(name: str, step: int, stream: int) -> np.random.Generator:
    """Return a generator that draws the same numbers on every rank and in every layout."""
    return np.random.default_rng([zlib.crc32(name.encode()), step, stream])


@dataclass(frozen=True)
class RerunNoise:
    """Each method gives a factor for every value of a whole tensor."""

    rerun: int
    step: int

    def of_weight(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
        """Draw the rounding noise that a rerun gives a weight."""
        if dtype == torch.float32:
            return self._uniform(name, shape, _FP32_SUM_ROUNDING)
        return self._last_bit_flips(name, shape, dtype, _FLIPPED_WEIGHTS)

    def of_output_gradient(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
        """Draw the rounding noise that a rerun gives the gradient of a module's output."""
        return self._last_bit_flips(name, shape, dtype, _FLIPPED_GRADIENTS)

    def of_clipped_gradient(
        self, name: str, shape: tuple[int, ...], optimizer: torch.optim.Optimizer, *, is_coarse: bool
    ) -> np.ndarray:
        """Draw the noise for a clipped gradient.

        Newton-Schulz in bf16 ignores a change until some value rounds the other way, then amplifies it.

        A nudge must be sure to tip several values, or a rerun would show no noise where there is much.
        """
        if getattr(optimizer, "fp32_matmul_prec", "highest") == "highest":
            return self._uniform(name, shape, _FP32_SUM_ROUNDING)
        # A gradient made in bf16 has so few distinct mantissas that a small nudge may tip none of them.
        share = 1 if is_coarse else max(_MUON_MIN_FLIPPED_SHARE, _MUON_MIN_FLIPPED_VALUES / math.prod(shape))
        return self._uniform(name, shape, torch.finfo(torch.bfloat16).eps * min(1, share))

    def _uniform(self, name: str, shape: tuple[int, ...], size: float) -> np.ndarray:
        return 1 + size * random_stream(name, self.step, self.rerun).uniform(-1, 1, math.prod(shape))

    def _last_bit_flips(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, share: float
    ) -> np.ndarray:
        """Move a few values by their last bit, which changes much of the rounding after them."""
        share = min(1, max(share, _MIN_FLIPPED_VALUES / math.prod(shape)))
        odds = [share / 2, 1 - share, share / 2]
        signs = random_stream(name, self.step, self.rerun).choice([-1, 0, 1], math.prod(shape), p=odds)
        # Three quarters of epsilon reach the next number, whatever the mantissa.
        return 1 + 0.75 * torch.finfo(dtype).eps * signs
