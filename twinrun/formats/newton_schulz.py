"""What Muon's orthogonalization does to a fused weight, and to rounding."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Precision = Literal["tf32", "fp32", "bf16"]


@dataclass(frozen=True)
class Amplification:
    condition: float
    factor: float


@dataclass(frozen=True, kw_only=True)
class NewtonSchulz:
    code: str
    test_matrix: str
    rows: list[int]
    """Of q, k and v."""
    columns: int
    precision: Precision
    options: dict[str, Any]
    """Those that Megatron's Muon was given."""
    condition: float
    change: float
    """The relative change whose amplification was measured."""
    split_against_whole: dict[str, float]
    amplification: list[Amplification]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
