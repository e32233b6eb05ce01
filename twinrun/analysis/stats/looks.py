"""Adding runs until the verdict is clear.

A look is one test of the runs so far. Each gets a level that keeps false alarms at 5 % over all looks.
"""

from twinrun.analysis.arguments import require_one_of
from twinrun.analysis.stats.estimate import ALPHA

FIRST_LOOK = 2
# By the most runs an arm: one constant level (Pocock) for a look after each added pair.
LEVELS = {2: ALPHA, 3: 0.0287, 4: 0.0213, 5: 0.0175, 6: 0.0150}

UNDECLARED_LOOK = (
    "Runs were added after a verdict was seen, with no maximum declared first. "
    "Stopping when the answer pleases raises false alarms above the stated 5 %."
)


def level_of(max_runs: int | None, *, in_family: bool = False) -> float:
    if max_runs is None:
        return ALPHA
    require_one_of(
        "The most runs an arm", max_runs, LEVELS, "For more, fix the number beforehand with `twinrun plan`."
    )
    # The table is exact at 5 % only, and Holm tests at smaller levels. Bonferroni holds at all of them.
    return ALPHA / (max_runs - FIRST_LOOK + 1) if in_family else LEVELS[max_runs]
