"""A candidate arm against a baseline arm, with the runs. `result.py` turns it into what is stored."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from twinrun.analysis.arguments import require_one_of
from twinrun.analysis.checks.caveats import REQUIREMENTS, Caveat
from twinrun.analysis.checks.divergence import Divergence
from twinrun.analysis.checks.guards import Guard
from twinrun.analysis.checks.other_metrics import Movement
from twinrun.analysis.checks.settings import SettingsComparison
from twinrun.analysis.checks.step_time import StepTime
from twinrun.analysis.comparing.evidence import Evidence, Tests
from twinrun.analysis.comparing.gate import no_direction
from twinrun.analysis.comparing.requirements import objections
from twinrun.analysis.comparing.rules import Decision, decide
from twinrun.analysis.curves.lag import Lag
from twinrun.analysis.curves.parting import Parting
from twinrun.analysis.curves.run import Run
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.curves.window import Window
from twinrun.analysis.stats.floor import Floor
from twinrun.analysis.stats.looks import Looks
from twinrun.analysis.stats.onset import Bin
from twinrun.analysis.stats.public_noise import PublicScale
from twinrun.formats.results import Axis, EarlyStop, Requirement, Varied, Verdict


@dataclass(frozen=True)
class Family:
    """A comparison's p-values after Holm's correction for so many comparisons."""

    size: int
    different: float
    equivalent: float
    not_worse: float


@dataclass(frozen=True)
class Replicate:
    """One run's part in a comparison. The means are of the logarithm, unless the margin is absolute."""

    name: str
    identity: str | Run = field(repr=False)
    counted: bool = True
    window_mean: float = float("nan")
    last_tenth_mean: float = float("nan")
    final: float = float("nan")
    """Its last value, in the metric's own units."""


@dataclass(frozen=True)
class Stretch:
    """Where a window fell on the runs' axis."""

    start: float
    end: float
    points: int


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """All that is measured on arms in which no run diverged."""

    axis: Axis
    window: Stretch
    last_tenth: Stretch
    evidence: Evidence
    guards: tuple[Guard, ...] = ()
    guards_in_some_runs: tuple[str, ...] = ()
    guards_not_found: tuple[str, ...] = ()
    bins: tuple[Bin, ...] = ()
    lag: Lag | None = None
    step_time: StepTime | None = None
    public_scale: PublicScale | None = None
    """The delta beside the noise of public reruns. Set only where the runs' own noise is unknown."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What was declared and measured. The verdict is decided from it once, when it is first read.

    `name`, `metric`, `verdict`, `reason`, `delta_pct`, `ci_pct`, `warnings` and `meets` are public.
    """

    name: str
    metric: str
    warnings: list[str]
    notes: list[str] = field(repr=False)
    """Remarks on how far the verdict holds. Unlike warnings, they do not mean that something is wrong."""
    baseline: tuple[Replicate, ...] = field(repr=False)
    candidate: tuple[Replicate, ...] = field(repr=False)
    window: Window = field(repr=False)
    margin: Margin = field(repr=False)
    paired: bool = field(repr=False)
    varied: Varied = field(repr=False)
    lower_is_better: bool = field(repr=False)
    runs: tuple[Run, ...] = field(default=(), repr=False, compare=False)
    """The baseline's, then the candidate's; kept for the plots."""
    floor: Floor | None = field(default=None, repr=False)
    looks: Looks = field(default=Looks(), repr=False)
    family: Family | None = field(default=None, repr=False)
    allowance: tuple[float, float] = field(default=(0.0, 0.0), repr=False)
    """As in `Evidence`. Every claim must clear it."""
    allowance_for: str = field(default="interpolation between the logs' different grids", repr=False)
    settings: SettingsComparison | None = field(default=None, repr=False)
    divergences: tuple[Divergence, ...] = field(default=(), repr=False)
    measurement: Measurement | None = field(default=None, repr=False)
    first_difference: Parting | None = field(default=None, repr=False)
    also_moved: tuple[Movement, ...] | None = field(default=None, repr=False)
    """None where the logs' other metrics were not read."""
    arm_names: tuple[str | None, str | None] = field(default=(None, None), repr=False)
    rank: int | None = field(default=None, repr=False)
    """Among the candidates against one baseline, from the lowest delta."""
    early_look: EarlyStop | None = field(default=None, repr=False)
    """Set if the runs were cut at an early look."""

    @cached_property
    def decision(self) -> Decision:
        return decide(self)

    @property
    def evidence(self) -> Evidence:
        assert self.measurement, "A run diverged, so nothing was measured."
        return self.measurement.evidence

    @property
    def is_tested(self) -> bool:
        """Whether its noise is known, so that it takes part in a family."""
        return bool(self.measurement and self.evidence.window.tested and not self.early_look)

    @cached_property
    def tests(self) -> Tests:
        if (family := self.family) is None:
            return self.tests_alone
        return self._tests(family.different, family.equivalent, family.not_worse, in_family=True)

    @cached_property
    def tests_alone(self) -> Tests:
        found = self.evidence
        return self._tests(found.p_different, found.p_equivalent, found.p_not_worse, in_family=False)

    def _tests(self, different: float, equivalent: float, not_worse: float, *, in_family: bool) -> Tests:
        runs = self.evidence.runs
        different = min(1.0, different / self.looks.share_for_a_difference(runs))
        return Tests(different, equivalent, not_worse, self.looks.level(runs, in_family=in_family))

    @property
    def verdict(self) -> Verdict:
        return self.decision.verdict

    @property
    def reason(self) -> str:
        return self.decision.reason

    @property
    def delta_pct(self) -> float | None:
        """Candidate against baseline over the window. None if a run diverged or the margin is absolute."""
        if self.measurement is None or self.margin.absolute:
            return None
        return self.margin.shown(self.measurement.evidence.window.delta)

    @property
    def ci_pct(self) -> tuple[float, float] | None:
        """The 95 % interval of `delta_pct`. None also where the noise is unknown."""
        if self.measurement is None or self.margin.absolute or not self.measurement.evidence.window.tested:
            return None
        low, high = self.measurement.evidence.window.interval()
        return self.margin.shown(low), self.margin.shown(high)

    def meets(self, requirement: Requirement) -> bool:
        """Tell whether the requirement is shown to hold, and every condition of a pass with it."""
        require_one_of("The requirement", requirement, REQUIREMENTS)
        if requirement != "equivalent" and not self.lower_is_better:
            raise no_direction(self.metric)
        return not objections(self, requirement)

    @property
    def more_runs_help(self) -> bool:
        """Whether more runs could settle the verdict, or clear what one pair cannot tell from noise."""
        if self.measurement is None or self.evidence.deterministic or self.evidence.equal_points:
            return False
        may_be_noise = (
            self.evidence.noise_from == "scatter"
            and self.verdict == "equivalent"
            and any(
                caveat.kind in ("guard_moved", "blow_up", "validation_worse")
                for caveat in self.evidence.caveats
            )
        )
        return self.decision.rule.more_runs_help or may_be_noise

    @property
    def wants_more_runs(self) -> bool:
        """Whether the declared design calls for another run in each arm."""
        most = self.looks.max_runs
        return (
            most is not None and max(len(self.baseline), len(self.candidate)) < most and self.more_runs_help
        )

    def with_warnings(self, *warnings: str) -> Self:
        return replace(self, warnings=[*self.warnings, *warnings])

    def with_caveats(self, *caveats: Caveat) -> Self:
        """Add what was found outside the runs' logs. It changes no test."""
        if self.measurement is None:
            return self
        evidence = replace(self.evidence, caveats=(*self.evidence.caveats, *caveats))
        return replace(self, measurement=replace(self.measurement, evidence=evidence))
