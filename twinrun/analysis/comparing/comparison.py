"""A candidate arm against a baseline arm, with the runs. `result.py` turns it into what is stored."""

from dataclasses import dataclass, field, replace
from typing import Self

from twinrun.analysis.checks.divergence import Divergence
from twinrun.analysis.checks.guards import Guard
from twinrun.analysis.checks.other_metrics import Movement
from twinrun.analysis.checks.settings import SettingsComparison
from twinrun.analysis.checks.step_time import StepTime
from twinrun.analysis.comparing.gates import objections
from twinrun.analysis.curves.lag import Lag
from twinrun.analysis.curves.parting import Parting
from twinrun.analysis.curves.run import Run
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.curves.window import Window
from twinrun.analysis.stats.floor import Floor
from twinrun.analysis.stats.onset import Bin
from twinrun.analysis.stats.public_noise import PublicScale
from twinrun.analysis.stats.verdict import Decision, Evidence, Tests
from twinrun.formats.results import Axis, EarlyStop, Requirement, Varied, Verdict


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
    """A verdict and its evidence.

    `name`, `metric`, `verdict`, `reason`, `delta_pct`, `ci_pct`, `warnings` and `meets` are public.
    """

    name: str
    metric: str
    warnings: list[str]
    decision: Decision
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
    max_runs: int | None = field(default=None, repr=False)
    family_size: int = field(default=1, repr=False)
    settings: SettingsComparison | None = field(default=None, repr=False)
    divergences: tuple[Divergence, ...] = field(default=(), repr=False)
    measurement: Measurement | None = field(default=None, repr=False)
    tests: Tests | None = field(default=None, repr=False)
    """None where the verdict needed no test, or none was possible."""
    first_difference: Parting | None = field(default=None, repr=False)
    also_moved: tuple[Movement, ...] | None = field(default=None, repr=False)
    """None where the logs' other metrics were not read."""
    arm_names: tuple[str | None, str | None] = field(default=(None, None), repr=False)
    rank: int | None = field(default=None, repr=False)
    """Among the candidates against one baseline, from the lowest delta."""
    early_stop: EarlyStop | None = field(default=None, repr=False)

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

    @property
    def failed_guards(self) -> list[str]:
        return [guard.name for guard in self.measurement.guards if guard.fails] if self.measurement else []

    def meets(self, requirement: Requirement) -> bool:
        """Whether the requirement is shown to hold, with no guard against it."""
        return not objections(self, requirement)

    @property
    def wants_more_runs(self) -> bool:
        """Whether the declared design calls for another run in each arm."""
        room = self.max_runs is not None and max(len(self.baseline), len(self.candidate)) < self.max_runs
        return room and self.decision.more_runs_help

    def with_warnings(self, *warnings: str) -> Self:
        return replace(self, warnings=[*self.warnings, *warnings])
