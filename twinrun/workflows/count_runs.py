"""The runs and GPU-hours that it takes to find an effect or to show a margin: `twinrun plan`."""

import math
from functools import partial

from twinrun.analysis.arguments import require_between
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.stats.floor import Floor
from twinrun.analysis.stats.planning import MOST_RUNS, POWER, Design
from twinrun.errors import InputError
from twinrun.formats.noise import RunCount, RunsNeeded

DEFAULT_POWER_PCT = 100 * POWER
_RUNS_SHOWN = (1, 2, 3, 5, 10)


def count_runs(
    *,
    floor: str | None = None,
    sd_pct: float | None = None,
    effect_pct: float | None = None,
    margin_pct: float | None = None,
    power_pct: float = DEFAULT_POWER_PCT,
    gpu_hours: float | None = None,
) -> RunsNeeded:
    """Give the noise as a floor's file or an sd, and the goal as an effect or a margin.

    `gpu_hours` is the cost of one run.
    """
    for flag, value, low, high in (
        ("--sd", sd_pct, 1e-12, 100),
        ("--effect", effect_pct, -100, 1e6),
        ("--power", power_pct, 5, 100),
        ("--gpu-hours", gpu_hours, 0, 1e12),
    ):
        if value is not None:
            require_between(flag, value, low, high)
    design = _design(floor, sd_pct, for_a_margin=margin_pct is not None)
    if effect_pct is not None and margin_pct is None:
        goal, effect = f"find a difference of {effect_pct:g} %", math.log1p(effect_pct / 100)
        fewest, power = design.fewest_runs, partial(design.power_to_find, effect)
        needed = design.runs_to_find(effect, power_pct / 100)
    elif margin_pct is not None and effect_pct is None:
        margin = Margin(margin_pct)
        goal = f"show that equal arms are within {margin}"
        fewest, power = 2, partial(design.power_to_show, margin.limits)
        needed = design.runs_to_show(margin.limits, power=power_pct / 100)
    else:
        raise InputError("Give either an effect to find or a margin to show.")
    if needed is None:
        raise InputError(
            f"It would take more than {MOST_RUNS:,} runs an arm to {goal}. Aim for a larger one."
        )

    def option(runs: int) -> RunCount:
        hours = gpu_hours and 2 * runs * gpu_hours
        return RunCount(runs_per_arm=runs, runs=2 * runs, power_pct=100 * power(runs), gpu_hours=hours)

    caveats = [f"This takes the sd to be {100 * design.sd:.3g} %. Twice the sd needs up to 4x the runs."]
    if margin_pct is not None and floor is None:
        caveats.append("`equivalent` also needs the last 10 %, which is often noisier.")
    return RunsNeeded(
        goal=goal,
        needed=option(needed),
        options=[option(runs) for runs in sorted({*_RUNS_SHOWN, needed}) if runs >= fewest],
        sd_pct=100 * design.sd,
        floor_df=design.floor_df,
        caveats=caveats,
    )


def _design(path: str | None, sd_pct: float | None, *, for_a_margin: bool) -> Design:
    if path is None and sd_pct is not None:
        return Design(sd_pct / 100)
    if path is None or sd_pct is not None:
        raise InputError("Give the noise either as a floor or as an sd.")
    floor = Floor.load(path)
    if floor.absolute:
        raise InputError("This floor is in the metric's own units. Plan with one made without --absolute.")
    noise = floor.noise["window"]
    if for_a_margin:
        # The margin must hold in the last 10 % too, so the noisier of the two decides.
        noise = max(noise, floor.noise.get("last_tenth", noise), key=lambda part: part.sd)
    return Design(noise.sd, noise.df, floor.paired)
