"""The numbers and the caveats that a verdict rests on. `rules.py` decides from them."""

from dataclasses import dataclass

from twinrun.analysis.checks.caveats import Caveat
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.stats.estimate import ALPHA, Estimate
from twinrun.analysis.stats.scatter import OutOfReach
from twinrun.formats.results import NoiseSource
from twinrun.wording import amount


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Deltas are log ratios or, with an absolute margin, differences."""

    window: Estimate
    last_tenth: Estimate
    margin: Margin
    runs: int
    """The number of distinct runs in the smaller arm."""
    noise_from: NoiseSource | None = None
    """None where the noise is unknown."""
    out_of_reach: OutOfReach | None = None
    """Why one pair's own scatter was not used."""
    caveats: tuple[Caveat, ...] = ()
    lasting: bool = True
    """Whether most of the window shows the difference, and not a spike alone."""
    final_gap: float = 0.0
    """The delta at the very end, where it is shown to be beyond the margin."""
    tolerated: float = float("inf")
    """The largest rise that may be put down to luck without being shown to be."""
    equal_points: int = 0
    """The number of points that the arms share, if their curves are equal at all of them."""
    hidden_by_rounding: float = 0.0
    """The largest difference that could leave equal curves as they were printed."""
    agree_closely: bool = False
    """Whether all runs agree point by point, far inside the margin."""
    deterministic: bool = False
    """Whether both arms were trained more than once, and each gave one curve."""
    allowance: tuple[float, float] = (0.0, 0.0)
    """How much higher and how much lower the true delta may be for a reason other than noise."""

    @property
    def bars(self) -> list[Caveat]:
        """The caveats that leave only `worse` and `inconclusive`, whatever the numbers."""
        return [caveat for caveat in self.caveats if caveat.effect.bars_the_verdict]

    @property
    def can_show_equivalence(self) -> bool:
        """One run has no spread of its own, so it might be a lucky draw from a far noisier arm."""
        return not self.bars and (self.runs > 1 or self.noise_from == "scatter")

    @property
    def p_different(self) -> float:
        higher, lower = self.allowance
        return min(1.0, 2 * min(self.window.p_below(-higher), self.window.p_above(lower)))

    @property
    def p_not_worse(self) -> float:
        if not self.can_show_equivalence or self.final_gap > 0:
            return 1.0
        high = self.margin.limits[1] - self.allowance[0]
        return max(self.window.p_below(high), self.last_tenth.p_below(high))

    @property
    def p_equivalent(self) -> float:
        """Two one-sided tests, in the window and in the last tenth."""
        if self.final_gap:
            return 1.0
        low = self.margin.limits[0] + self.allowance[1]
        return max(self.p_not_worse, self.window.p_above(low), self.last_tenth.p_above(low))

    @property
    def crossing(self) -> int:
        """0 if the window and the last tenth agree in sign; else how many of the two are significant."""
        if self.window.delta * self.last_tenth.delta >= 0:
            return 0
        return (self.window.p_value < ALPHA) + (self.last_tenth.p_value < ALPHA)

    @property
    def ends_opposite(self) -> bool:
        """Whether the end is shown to lie on the other side than the window."""
        return self.crossing == 2 or self.final_gap * self.window.delta < 0

    def lasts(self, level: float) -> bool:
        """Tell whether most of the window, or else the last tenth, shows the window's difference."""
        tail = self.last_tenth
        return self.lasting or (tail.p_value < level and tail.delta * self.window.delta > 0)

    def shown(self, delta: float) -> str:
        return amount(self.margin.shown(delta), self.margin.unit)

    @property
    def crossing_note(self) -> str:
        window, tail = self.shown(self.window.delta), self.shown(self.last_tenth.delta)
        return f"The curves cross: the delta is {window} in the window and {tail} in the last 10 %."


@dataclass(frozen=True)
class Tests:
    """The p-values that decide, after any correction, and the level that they must be under."""

    different: float
    equivalent: float
    not_worse: float
    level: float

    @property
    def show_a_difference(self) -> bool:
        return self.different < self.level

    @property
    def show_equivalence(self) -> bool:
        return self.equivalent < self.level
