"""Several comparisons at once: Holm's correction keeps the chance of any false verdict at 5 %."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from twinrun.analysis.comparing.comparison import Comparison
from twinrun.analysis.curves.run import Floats
from twinrun.analysis.stats.looks import level_of
from twinrun.analysis.stats.verdict import Tests, decide


def holm(comparisons: Sequence[Comparison], *, stopped: int = 0) -> list[Comparison]:
    """Decide each comparison again as one of a family. Intervals stay unadjusted.

    Claims of a difference are one family and claims of equivalence another. Holm needs no independence, so
    comparisons may share a baseline. `stopped` more were found to differ at an early look: they count as
    different, and as not equivalent.
    """
    family = list(comparisons)
    tested = {i: c.measurement.evidence for i, c in enumerate(family) if c.measurement and c.tests}
    if (size := len(tested) + stopped) < 2:
        return family
    raw = np.array(
        [(e.p_different, e.p_equivalent, e.p_not_worse) for e in tested.values()] + [(0, 1, 1)] * stopped
    )
    adjusted = np.transpose([holm_adjusted(column) for column in raw.T]).tolist()[: len(tested)]
    for (i, evidence), (different, equivalent, not_worse) in zip(tested.items(), adjusted, strict=True):
        tests = Tests(different, equivalent, not_worse, level_of(family[i].max_runs, in_family=True))
        family[i] = replace(family[i], tests=tests, decision=decide(evidence, tests), family_size=size)
    return family


def holm_adjusted(p_values: ArrayLike) -> Floats:
    """As statsmodels' `multipletests(method="holm")`, whose import takes longer than a whole comparison."""
    raw = np.asarray(p_values, dtype=np.float64)
    order = raw.argsort()
    adjusted = np.empty_like(raw)
    adjusted[order] = np.maximum.accumulate(raw[order] * np.arange(raw.size, 0, -1))
    return adjusted.clip(max=1)
