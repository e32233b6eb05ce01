"""Runs that are given as one arm and look like several, as after a glob that matched too much."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
from scipy import special

from twinrun.analysis.checks.caveats import Caveat
from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.stats.estimate import pool, spread
from twinrun.wording import amount, count

_LEVEL = 0.002
_CONSEQUENCE = "Their spread is then not run-to-run noise. Give each variant its own --candidate."


def mixed_arm(arm: str, runs: Sequence[Run], means: Floats, margin: Margin) -> list[Caveat]:
    """Find a sign that these runs are not replicates. `means` has one number for each."""
    totals = sorted({run.planned_steps for run in runs if run.planned_steps and not run.ended_on_purpose})
    if len(totals) > 1:
        sign: str | None = (
            f"they planned from {count(totals[0], 'steps')} to {count(totals[-1], 'steps')} steps"
        )
    elif np.ptp(means) > margin.limits[1] / 2:
        sign = _split_by_folder(runs, means) or _split_at_widest_gap(runs, means, margin)
    else:
        sign = None
    return (
        [Caveat("mixed_arm", f"the {arm}'s runs look like several arms: {sign}", _CONSEQUENCE)]
        if sign
        else []
    )


def _split_by_folder(runs: Sequence[Run], means: Floats) -> str | None:
    """Describe a difference between the runs' folders, if a one-way analysis of variance finds one."""
    folders = defaultdict(list)
    for run, mean in zip(runs, means, strict=True):
        folders[PurePath(run.location or "").parent].append(mean)
    within = pool([spread(np.array(group)) for group in folders.values()])
    if len(folders) < 2 or not within.sd:
        return None
    between = sum(len(group) * (np.mean(group) - means.mean()) ** 2 for group in folders.values())
    if special.fdtrc(len(folders) - 1, within.df, between / (len(folders) - 1) / within.sd**2) >= _LEVEL:
        return None
    ranked = sorted(folders, key=lambda folder: float(np.mean(folders[folder])))
    return f"those in {ranked[0].name!r} differ from those in {ranked[-1].name!r}"


def _split_at_widest_gap(runs: Sequence[Run], means: Floats, margin: Margin) -> str | None:
    """Describe two groups of runs, if a t-test across their widest gap holds for all ways to split them."""
    if len(runs) < 4:
        return None
    order = means.argsort()
    split = 2 + int(np.diff(means[order])[1:-1].argmax())
    low, high = means[order[:split]], means[order[split:]]
    noise = pool([spread(low), spread(high)])
    if not noise.sd:
        return None
    gap = float(high.mean() - low.mean())
    p_value = 2 * special.stdtr(noise.df, -gap / noise.sd / math.sqrt(1 / low.size + 1 / high.size))
    if p_value and math.log(p_value) + (len(runs) - 1) * math.log(2) >= math.log(5 * _LEVEL):
        return None
    size, example = amount(margin.shown(gap), margin.unit), runs[order[-1]].name
    return f"{high.size} of them, such as {example!r}, lie {size} from the other {low.size}"
