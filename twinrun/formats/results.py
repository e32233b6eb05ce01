"""The result of `compare` or of an experiment, as `result.json` stores it and every report shows it.

Each field is a key of the JSON. A field with a default is missing from the results of older releases.
A comparison's `delta`, `ci`, `ci90`, `margin`, `noise_band` and `sd` are in its `unit`.
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from pydantic import NonNegativeFloat

from twinrun.formats.ablations import Ablation, Trend, Tuned, TuningResult
from twinrun.formats.audit import Audit
from twinrun.formats.diff import Diff
from twinrun.formats.spec import Flags
from twinrun.formats.stored_files import (
    FINITE_NUMBERS,
    as_json,
    only_with,
    read_as,
    write_json,
)

Verdict = Literal["diverged", "identical", "equivalent", "better", "worse", "higher", "lower", "inconclusive"]
Varied = Literal["rounding", "seed", "unknown"]
"""What differs between the replicates of an arm."""
Requirement = Literal["equivalent", "not-worse", "no-regression"]
Condition = Literal["ended", "alive", "distinct", "agree", "unopposed"]
"""What must be shown of the runs before any requirement is met."""
NoiseSource = Literal["replicates", "floor", "public", "scatter"]
Axis = Literal["tokens", "samples", "steps"]
ShownAxis = Literal["tokens", "samples", "steps", "epochs"]
"""What measures how far training has come."""
Role = Literal["baseline", "candidate"]
ROLES: tuple[Role, Role] = ("baseline", "candidate")
END = "end"
"""The window that is each run's own last value."""

Number = float | None
"""None where it is unknown or not finite."""
Interval = tuple[Number, Number]

_T = TypeVar("_T")


class _TwoArms(Generic[_T]):
    """For a record that has the fields `baseline` and `candidate`."""

    def of(self, role: Role) -> _T:
        return getattr(self, role)


@dataclass(frozen=True)
class ArmNames(_TwoArms[str | None]):
    baseline: str | None = None
    candidate: str | None = None


@dataclass(frozen=True)
class FinalValues(_TwoArms[Number]):
    """The mean of each arm's last values."""

    baseline: Number = None
    candidate: Number = None


@dataclass(frozen=True, kw_only=True)
class LaunchedArm:
    name: str
    trainer: str
    ranks: str
    device: str
    world_size: int
    flags: Flags
    env: dict[str, str]
    versions: dict[str, str]


@dataclass(frozen=True)
class LaunchedArms(_TwoArms[LaunchedArm]):
    baseline: LaunchedArm
    candidate: LaunchedArm


@dataclass(frozen=True, kw_only=True)
class RunResult:
    name: str
    counted: bool
    """False if it repeats another run."""
    window_mean: Number
    final: Number = None
    id: str | None = field(default=None, metadata=only_with("id"))
    """Of its run folder, in an experiment."""


@dataclass(frozen=True, kw_only=True)
class CaveatResult:
    """Something that was found against a pass."""

    kind: str
    condition: Condition
    text: str


@dataclass(frozen=True)
class DivergedRun:
    run: str
    step: float
    cause: str


@dataclass(frozen=True)
class SettingDifference:
    """One setting, with its value in each arm."""

    name: str
    baseline: str
    candidate: str


@dataclass(frozen=True, kw_only=True)
class FirstDifference:
    step: int | float
    delta_pct: Number
    delta: Number
    pattern: str | None
    suggests: str | None


@dataclass(frozen=True, kw_only=True)
class MovedMetric(_TwoArms[Number]):
    metric: str
    first_step: float
    baseline: Number
    candidate: Number
    delta_pct: Number


@dataclass(frozen=True, kw_only=True)
class PValues:
    """After any correction, with the level that they must be under."""

    different: Number
    equivalent: Number
    not_worse: Number
    level: float


@dataclass(frozen=True, kw_only=True)
class FloorResult:
    sd_pct: Number
    df: int | float
    runs: int
    public: bool = False
    used: bool


@dataclass(frozen=True, kw_only=True)
class WindowResult:
    """Where the window fell on the axis. It has no ends and no points if a run diverged."""

    text: str
    start: Number
    end: Number
    points: int

    @property
    def ends(self) -> tuple[float, float] | None:
        return None if self.start is None or self.end is None or not self.points else (self.start, self.end)

    @property
    def at_end(self) -> bool:
        return self.text == END


@dataclass(frozen=True, kw_only=True)
class LastTenth:
    start: float
    end: float
    points: int
    delta: Number
    ci: Interval | None
    ci90: Interval | None
    p_value: Number


@dataclass(frozen=True, kw_only=True)
class BinResult:
    start: float
    end: float
    delta: Number
    ci: Interval | None
    ci90: Interval | None
    p_value: Number


@dataclass(frozen=True, kw_only=True)
class GuardResult:
    """In percent."""

    name: str
    status: str
    fails: bool
    delta: Number
    ci: Interval | None
    ci90: Interval | None
    p_value: Number


@dataclass(frozen=True, kw_only=True)
class StepTimeResult:
    """The delta is in percent."""

    baseline_seconds: float
    candidate_seconds: float
    verdict: str | None
    reason: str | None
    delta: Number
    ci: Interval | None
    ci90: Interval | None
    p_value: Number


@dataclass(frozen=True, kw_only=True)
class PublicNoise:
    """How far apart two seeds are in public sets of reruns, and how many of the sets the delta exceeds."""

    sets: int
    exceeded: int
    quietest_pct: float
    median_pct: float
    noisiest_pct: float


@dataclass(frozen=True, kw_only=True)
class LagResult:
    """On the comparison's axis, positive when the candidate is behind."""

    value: Number
    ci: Interval
    reason: str | None


@dataclass(frozen=True, kw_only=True)
class RunCurve:
    """A long run is thinned to the mean of each stretch, and then has each stretch's extremes too."""

    min: list[Number] | None = None
    max: list[Number] | None = None
    x: list[float]
    mean: list[Number]
    diverged_at: Number


@dataclass(frozen=True, kw_only=True)
class DeltaCurve(_TwoArms[list[list[Number]]]):
    """The arms' difference, and each run's distance from the baseline's mean or from its partner."""

    start: float
    end: float
    x: list[float]
    mean: list[Number]
    baseline: list[list[Number]]
    candidate: list[list[Number]]


@dataclass(frozen=True, kw_only=True)
class PlotCurves(_TwoArms[list[RunCurve]]):
    axis: ShownAxis
    baseline: list[RunCurve]
    candidate: list[RunCurve]
    delta: DeltaCurve | None


@dataclass(frozen=True, kw_only=True)
class EarlyStop:
    """The early look that ended a comparison. Its verdict says nothing of the steps after that."""

    step: int
    """Every run reached it, unless it diverged."""
    last_step: int
    """The planned end."""
    level: float | None = None
    """Of the look's test, after any correction. None if a run diverged."""
    ci: Interval | None = None
    """The delta's interval at that level. All of it lies beyond the margin."""


@dataclass(frozen=True, kw_only=True)
class ComparisonResult(_TwoArms[list[RunResult]]):
    """One verdict, with every number that is shown beside it."""

    name: str
    metric: str
    verdict: Verdict
    reason: str
    rule: str | None = None
    """The name of the rule that decided."""
    noise_from: NoiseSource | None = None
    out_of_reach: str | None = None
    """The condition under which one pair's own scatter would have given its noise, and which failed."""
    meets: dict[Requirement, bool] = field(default_factory=dict)
    objections: dict[Requirement, list[str]] = field(default_factory=dict)
    """Why each requirement is not met."""
    caveats: list[CaveatResult] = field(default_factory=list)
    delta_pct: Number
    """Candidate against baseline over the window. None if a run diverged or the margin is absolute."""
    ci_pct: Interval | None
    """Its 95 % interval. None also where the noise is unknown."""
    first_difference: FirstDifference | None = None
    also_moved: list[MovedMetric] | None = None
    """None where the logs' other metrics were not read."""
    largest_regression: Number = None
    rank: int | None = None
    """Among several candidates against one baseline."""
    names: ArmNames = ArmNames()
    final: FinalValues = FinalValues()
    warnings: list[str]
    notes: list[str]
    unit: Literal["%", "absolute"]
    delta: Number
    ci: Interval | None
    ci90: Interval | None
    p_value: Number
    margin: float
    noise_band: Interval | None
    noise_multiple: Number
    sd: Number
    df: int | float | None
    method: str
    tests: PValues | None
    family_size: int
    max_runs: int | None
    runs_needed: int | None
    margin_settled: NonNegativeFloat | None = None
    """For `inconclusive`, the narrowest margin within which these runs show equivalence."""
    paired: bool
    varied: Varied
    baseline: list[RunResult]
    candidate: list[RunResult]
    diverged: list[DivergedRun]
    floor: FloorResult | None
    settings: list[SettingDifference]
    axis: ShownAxis | None
    """None if a run diverged. Nothing below is measured then, but for the curves."""
    window: WindowResult
    last_tenth: LastTenth | None
    bins: list[BinResult]
    first_detectable: Number
    guards: list[GuardResult]
    guards_in_some_runs: list[str] = field(default_factory=list)
    guards_not_found: list[str] = field(default_factory=list)
    public_noise: PublicNoise | None = None
    lag: LagResult | None
    step_time: StepTimeResult | None
    curves: PlotCurves | None = field(default=None, metadata=only_with("curves"), repr=False)
    audit: Audit | None = field(default=None, metadata=only_with("audit", "arms"))
    """Of the update rules. Only an experiment has one, and `arms`."""
    arms: LaunchedArms | None = field(default=None, metadata=only_with("arms"))
    diff: Diff | None = field(default=None, metadata=only_with("diff"))
    """Of the recordings of each arm's first run, where the launch made them."""
    stopped_early: EarlyStop | None = field(default=None, metadata=only_with("stopped_early"))
    size: str | None = field(default=None, metadata=only_with("size"))
    ablation: Ablation | None = field(default=None, metadata=only_with("ablation"))
    tuned: Tuned | None = field(default=None, metadata=only_with("tuned"))
    tuning: TuningResult | None = field(default=None, metadata=only_with("tuning"))

    @property
    def step_unit(self) -> str:
        return "epochs" if "epochs" in (self.axis, self.curves and self.curves.axis) else "steps"


@dataclass(frozen=True)
class ExperimentName:
    name: str


@dataclass(frozen=True, kw_only=True)
class Result:
    """The verdicts of one `compare` or one experiment. The primary comparison comes first."""

    comparisons: list[ComparisonResult]
    contrasts: list[ComparisonResult] = field(default_factory=list)
    """Differences between two comparisons' deltas."""
    command: list[str] | None = field(default=None, metadata=only_with("command"))
    """The words that give this result again."""
    versions: dict[str, str] | None = field(default=None, metadata=only_with("versions"))
    """Of the packages that analysed the runs."""
    experiment: ExperimentName | None = field(default=None, metadata=only_with("experiment"))
    trend: Trend | None = field(default=None, metadata=only_with("trend"))
    """With `sizes`, of the primary comparison's arms."""
    other_trends: list[Trend] | None = field(default=None, metadata=only_with("other_trends"))

    @property
    def trends(self) -> list[Trend]:
        return [self.trend, *(self.other_trends or [])] if self.trend else []

    @property
    def comparisons_and_contrasts(self) -> list[ComparisonResult]:
        return [*self.comparisons, *self.contrasts]

    def without_curves(self) -> "Result":
        return replace(
            self, comparisons=[replace(comparison, curves=None) for comparison in self.comparisons]
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(Path(path), as_json(self))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Result":
        """Open a `result.json`. Whatever this returns can be shown, so it refuses a damaged file."""
        return Result(**vars(read_as(_ResultFile, Path(path), upgrade=_complete_audits)))


@dataclass(frozen=True, kw_only=True)
class _ResultFile(Result):
    __pydantic_config__ = FINITE_NUMBERS

    def __post_init__(self) -> None:
        if not self.comparisons:
            raise ValueError("it has no comparison")
        for comparison in self.comparisons_and_contrasts:
            for fault in _contradictions(comparison):
                raise ValueError(f"in {comparison.name!r}, {fault}")
        sized = {comparison.name for comparison in self.comparisons if comparison.ablation}
        for trend in self.trends:
            named = [size.comparison for size in trend.sizes]
            if not named or len(named) != len(trend.positions) or not sized.issuperset(named):
                raise ValueError(f"the trend {trend.name!r} lacks one of its sizes")


def _complete_audits(content: dict[str, Any]) -> None:
    """Fill in the fields that an old result's audits lack.

    The first results hold only an audit's findings and what it did not check.
    """
    match content:
        case {"comparisons": list(comparisons)}:
            for comparison in comparisons:
                match comparison:
                    case {"audit": {"findings": list(findings)} as audit} if "baseline" not in audit:
                        audit |= {
                            "baseline": "baseline",
                            "candidate": "candidate",
                            "notes": [],
                            "records": [],
                        }
                        audit.setdefault("parameters_compared", len(findings))
                        for finding in findings:
                            if isinstance(finding, dict):
                                finding.setdefault("parameters", [finding.get("parameter")])


def _contradictions(c: ComparisonResult) -> Iterator[str]:
    """Yield each inconsistency of a stored comparison that its types alone cannot rule out."""
    if c.margin <= 0:
        yield "the margin is not above 0"
    counts = [c.floor.df if c.floor else 0, c.first_difference.step if c.first_difference else 0]
    if max(map(abs, counts)) > sys.float_info.max:
        yield "a number is too large"
    if c.noise_band and (c.ci90 is None or c.noise_multiple is None):
        yield "an interval is missing"
    if bool(c.tuned) != bool(c.tuning):
        yield "a part of its tuning is missing"
    if c.tuned and c.tuning:
        for best, arm in zip((c.tuned.baseline, c.tuned.candidate), c.tuning.arms, strict=True):
            if (best or arm.runs) and not any(run.values == best and run.loss for run in arm.runs):
                yield "its tuned values are not among those that were tried"
    if c.curves is None:
        return
    if not (c.curves.baseline and c.curves.candidate):
        yield "an arm has no curves"
    for run in (*c.curves.baseline, *c.curves.candidate):
        if any(values is not None and len(values) != len(run.x) for values in (run.mean, run.min, run.max)):
            yield "a run's curve is cut short"
    if delta := c.curves.delta:
        rows = (delta.mean, *delta.baseline, *delta.candidate)
        if not delta.x or any(len(row) != len(delta.x) for row in rows):
            yield "the delta's curve is cut short"
        if len(delta.x) > 1 and delta.start >= delta.end:
            yield "the delta's curve ends before it starts"
