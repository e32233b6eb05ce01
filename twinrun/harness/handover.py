"""Give a module's successors the baseline's output, and its backward pass the baseline's gradient.

Rounding then stays what one module makes of it. It neither grows from layer to layer nor tips a router.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from twinrun.formats.trace import Piece

# In units of the dtype's epsilon. One module's backward pass errs by about a quarter.
_ROUNDING = 2
_SAME_SCALE = 2**-9


@dataclass(frozen=True)
class Handover:
    """One step of the baseline. It is empty for the baseline itself."""

    outputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    gradients: Mapping[str, np.ndarray] = field(default_factory=dict)

    def replace_output(self, name: str, piece: Piece, tensor: torch.Tensor) -> None:
        """Overwrite an output with the baseline's, unseen by autograd. `piece` was recorded from `tensor`."""
        if (theirs := _share(self.outputs, name, piece)) is not None:
            tensor.data.copy_(torch.from_numpy(theirs).view(tensor.shape))

    def replace_gradient(self, name: str, piece: Piece, gradient: torch.Tensor) -> torch.Tensor:
        """Return the baseline's direction at this run's scale, if the two differ only by rounding.

        Each layout scales its loss in its own way, so the scale cannot be judged here. A wrong scale and a
        wrong direction both flow on into the weights' gradients, which are compared.
        """
        theirs = _share(self.gradients, name, piece)
        if theirs is None or not theirs.any():
            return gradient
        theirs, ours = theirs.astype(np.float64), piece.values.astype(np.float64)
        scale = float(ours @ theirs / (theirs @ theirs))
        if not 0 < scale < math.inf:
            return gradient
        if abs(scale / (exact := 2.0 ** round(math.log2(scale))) - 1) < _SAME_SCALE:
            scale = exact
        rounding = _ROUNDING * torch.finfo(gradient.dtype).eps
        if np.linalg.norm(ours - scale * theirs) > rounding * np.linalg.norm(ours):
            return gradient
        return torch.from_numpy(scale * theirs).view(gradient.shape).to(gradient)


def _share(tensors: Mapping[str, np.ndarray], name: str, piece: Piece) -> np.ndarray | None:
    tensor = tensors.get(name)
    return None if tensor is None or tensor.shape != piece.shape else tensor.ravel()[piece.positions]
