"""Several comparisons at once: Holm's correction keeps the chance of any false verdict at 5 %."""

from collections.abc import Sequence
from dataclasses import replace

from twinrun.analysis.comparing.comparison import Comparison, Family


def holm(comparisons: Sequence[Comparison], *, stopped: int = 0) -> list[Comparison]:
    """Adjust each comparison's p-values as one of a family. Intervals stay unadjusted.

    Claims of a difference are one family and claims of equivalence another. Holm needs no independence, so
    comparisons may share a baseline. `stopped` more were found to differ at an early look: they count as
    different, and as not equivalent.
    """
    family = list(comparisons)
    tested = {index: member.evidence for index, member in enumerate(family) if member.is_tested}
    if (size := len(tested) + stopped) < 2:
        return family
    # Imported here, since it takes longer than a whole comparison.
    from statsmodels.stats.multitest import multipletests

    raw = [(found.p_different, found.p_equivalent, found.p_not_worse) for found in tested.values()]
    claims = zip(*raw, *[(0, 1, 1)] * stopped, strict=True)
    adjusted = [multipletests(p_values, method="holm")[1].tolist() for p_values in claims]
    for index, p_values in zip(tested, zip(*adjusted, strict=True), strict=False):
        family[index] = replace(family[index], family=Family(size, *p_values))
    return family
