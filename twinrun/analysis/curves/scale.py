"""The scale on which runs are compared: the logarithm, shown in percent, or the metric's own units.

Elsewhere this is called "the scale of the estimates".
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from twinrun.analysis.arguments import require_between, require_percentage

DEFAULT_MARGIN_PCT = 0.1


@dataclass(frozen=True)
class Margin:
    """The largest difference that still counts as none."""

    size: float = DEFAULT_MARGIN_PCT
    absolute: bool = False

    def __post_init__(self) -> None:
        if self.absolute:
            require_between("The margin", self.size, 0)
        else:
            require_percentage("The margin", self.size)

    @property
    def unit(self) -> Literal["%", "absolute"]:
        return "absolute" if self.absolute else "%"

    @property
    def limits(self) -> tuple[float, float]:
        """On the scale of the estimates."""
        if self.absolute:
            return -self.size, self.size
        return math.log1p(-self.size / 100), math.log1p(self.size / 100)

    def shown(self, delta: float) -> float:
        """Return a delta in the unit in which it is reported."""
        return delta if self.absolute else percent(delta)

    def __str__(self) -> str:
        return f"±{self.size:g}{'' if self.absolute else ' %'}"


def percent(log_ratio: float) -> float:
    with np.errstate(over="ignore"):
        return float(100 * np.expm1(log_ratio))
