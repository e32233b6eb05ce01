"""What a result holds beside its verdicts for `ablation`, `tune` and `sizes`."""

from dataclasses import dataclass
from typing import Literal

from twinrun.formats.spec import Values

Direction = Literal["shrinks", "holds", "grows", "unclear"]
SizeAxis = Literal["flops", "parameter-steps", "order"]


@dataclass(frozen=True, kw_only=True)
class ArmCost:
    """Of one judged run. A number is None where neither the trainer nor its log gives it."""

    loss: float | None
    """The arm's mean over the window, in the comparison's metric."""
    parameters: int | None
    steps: int
    tokens: float | None
    flops: float | None
    step_seconds: float | None

    def compute(self, axis: SizeAxis) -> float | None:
        if axis == "parameter-steps":
            return float(self.parameters * self.steps) if self.parameters else None
        return self.flops if axis == "flops" else None


@dataclass(frozen=True, kw_only=True)
class Ablation:
    """What each arm is, so that a gain can be weighed against its price."""

    held_out: str | None
    """The data on which the arms were judged. None for matched arms at one of several sizes."""
    baseline: ArmCost
    candidate: ArmCost

    def of(self, role: Literal["baseline", "candidate"]) -> ArmCost:
        return self.baseline if role == "baseline" else self.candidate


@dataclass(frozen=True, kw_only=True)
class Tuned:
    """The best value of each tuned setting."""

    baseline: Values
    candidate: Values


@dataclass(frozen=True, kw_only=True)
class TuningRun:
    id: str
    values: Values
    loss: float | None
    """None if it diverged."""
    added: bool
    """Whether the grid was widened to it."""


@dataclass(frozen=True, kw_only=True)
class ArmTuning:
    runs: list[TuningRun]
    at_edge: list[str]
    """The settings whose best value is still at an end of the grid."""
    possible_gain_pct: float
    """How much lower the loss may get between the values that were tried."""
    luck_pct: float = 0.0
    """How much lower it may be at another of them, since one seed chose."""


@dataclass(frozen=True, kw_only=True)
class TuningResult:
    """Every run that tuning took, and what they cost together."""

    baseline: ArmTuning
    candidate: ArmTuning
    steps: int
    judged_steps: int
    """Of the runs that the verdict comes from."""
    seconds: float | None
    """The sum of their step times."""
    gpu_hours: float | None

    @property
    def arms(self) -> tuple[ArmTuning, ArmTuning]:
        return self.baseline, self.candidate


@dataclass(frozen=True, kw_only=True)
class SizeResult:
    size: str
    comparison: str
    """The name of the comparison at this size."""
    multiplier: float | None
    """The baseline's compute to reach the candidate's loss, over the candidate's own.

    None where the baseline reaches that loss outside the measured sizes, or compute is unknown.
    """
    multiplier_ci: tuple[float | None, float | None]
    """Its 95 % interval. An end is None if it lies outside the measured sizes."""


@dataclass(frozen=True, kw_only=True)
class Trend:
    """How the delta's magnitude moves from the smallest size to the largest. It says nothing beyond them."""

    name: str
    direction: Direction
    reason: str
    change_pct: float | None
    """Of the delta's magnitude, in points of percent."""
    ci_pct: tuple[float, float] | None
    fitted_pct: tuple[float, float] | None
    """The fitted delta at the smallest size and at the largest."""
    axis: SizeAxis
    """What measures the sizes. With `order` their compute is unknown, and they count as evenly spaced."""
    positions: list[float]
    """The baseline's place on that axis, for each of `sizes`."""
    sizes: list[SizeResult]
    """From the smallest."""
    no_multiplier: str | None
    """Why no size has a multiplier, if none has."""
