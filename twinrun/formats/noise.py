"""The results of `floor`, `plan` and `calibrate`: how large the noise is, and what can be found in it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from twinrun.formats.results import Varied


@dataclass(frozen=True, kw_only=True)
class FloorSummary:
    """A floor that was stored. Sizes are in percent or, if it is `absolute`, in the metric's own units."""

    path: Path
    metric: str
    window: str
    absolute: bool
    paired: bool
    varied: Varied
    runs: int
    df: float
    sd: float
    smallest_effect: float
    """What one run against one finds with this floor, at `power_pct`."""
    power_pct: float
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class RunCount:
    """What a number of runs achieves, and what it costs."""

    runs_per_arm: int
    runs: int
    power_pct: float
    gpu_hours: float | None


@dataclass(frozen=True, kw_only=True)
class RunsNeeded:
    goal: str
    """Such as "find a difference of 0.1 %"."""
    needed: RunCount
    options: list[RunCount]
    sd_pct: float
    floor_df: float
    caveats: list[str]

    def to_json(self) -> dict[str, Any]:
        options = [asdict(option) for option in self.options]
        return {**asdict(self.needed), "sd_pct": self.sd_pct, "floor_df": self.floor_df, "options": options}


@dataclass(frozen=True)
class Rates:
    """In percent of the splits."""

    runs_per_arm: int
    splits: int
    false_alarms_pct: float
    """A difference found where there is none."""
    power_pct: float
    """The effect, added to the candidate, found with the right sign."""
    equivalent_pct: float
    """`equivalent` where there is no difference."""
    false_equivalent_pct: float
    """`equivalent` where the true difference is the margin."""


@dataclass(frozen=True, kw_only=True)
class Calibration:
    metric: str
    window: str
    runs: int
    sd_pct: float
    effect_pct: float
    margin_pct: float
    rates: list[Rates]
    warnings: list[str]
