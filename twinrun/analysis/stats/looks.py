"""Looking at the runs more than once: early, at one pair, and after each added pair.

A look is one test of the runs so far. Each gets a level that keeps false alarms at 5 % over all looks.
"""

from dataclasses import dataclass

from twinrun.analysis.arguments import require_one_of
from twinrun.analysis.stats.estimate import ALPHA, ONE_PAIR_LEVEL

# By the most runs an arm: one constant level (Pocock) for a look after each added pair, from 2 an arm.
LEVELS = {2: ALPHA, 3: 0.0287, 4: 0.0213, 5: 0.0175, 6: 0.0150}

UNDECLARED_LOOK = (
    "Runs were added after a verdict was seen, with no maximum declared first. "
    "Stopping when the answer pleases raises false alarms above the stated 5 %."
)


@dataclass(frozen=True)
class Looks:
    """The looks that were declared before any run was seen."""

    max_runs: int | None = None
    """The most runs an arm, if runs are added until the verdict is clear."""
    from_one_pair: bool = False
    """Whether the first of those looks is at one run an arm."""
    spent_early: float = 0.0
    """The false alarms that looks before the last step may raise."""

    def __post_init__(self) -> None:
        if self.max_runs is not None:
            advice = "For more, fix the number beforehand with `twinrun plan`."
            require_one_of("The most runs an arm", self.max_runs, LEVELS, advice)

    def level(self, runs: int, *, in_family: bool = False) -> float:
        """Return the level of the look at so many runs an arm."""
        if self.max_runs is None:
            return ALPHA
        if runs == 1:
            return ONE_PAIR_LEVEL
        # The table is exact at 5 % only, and Holm tests at smaller levels. Bonferroni holds at all of them.
        return ALPHA / (self.max_runs - 1) if in_family else LEVELS[self.max_runs]

    def share_for_a_difference(self, runs: int) -> float:
        """Return the share of that level which the other kinds of look leave for claiming a difference."""
        if self.max_runs is not None and runs == 1:
            return 1.0
        at_one_pair = ONE_PAIR_LEVEL if self.max_runs is not None and self.from_one_pair else 0.0
        return 1 - (self.spent_early + at_one_pair) / ALPHA
