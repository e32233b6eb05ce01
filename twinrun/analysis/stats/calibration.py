"""How often the procedure is wrong on one recipe, measured by splitting its reruns into two arms."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from twinrun.analysis.arguments import require_percentage
from twinrun.analysis.checks import replicates
from twinrun.analysis.checks.divergence import divergences
from twinrun.analysis.checks.independence import refuse_dependent_runs
from twinrun.analysis.checks.variation import what_varied
from twinrun.analysis.curves.run import Run
from twinrun.analysis.curves.scale import DEFAULT_MARGIN_PCT, Margin, percent
from twinrun.analysis.curves.scaled import Curves, curves_of
from twinrun.analysis.curves.window import parse_window
from twinrun.analysis.stats.estimate import Noise, spread
from twinrun.analysis.stats.floor import Floor, check_fit, check_runs
from twinrun.analysis.stats.verdict import DIFFERENT, Evidence, decide, gather_evidence, tests_of
from twinrun.errors import InputError
from twinrun.formats.noise import Calibration, Rates
from twinrun.formats.results import Verdict

ARM_SIZES = (1, 2, 3, 5)
EFFECT_SDS = 3
MOST_SPLITS = 400
# Bounds the work on long curves: splits x points.
_MOST_SPLIT_POINTS = 20_000_000
_FEWEST_SPLITS = 40

Split = tuple[list[int], list[int]]


def calibrate(
    runs: Sequence[Run],
    *,
    window: str | None = None,
    margin_pct: float = DEFAULT_MARGIN_PCT,
    effect_pct: float | None = None,
    floor: Floor | None = None,
) -> Calibration:
    """Apply the verdict to splits of `runs`. The effect is 3 sd unless it is given."""
    margin, parsed = Margin(margin_pct), parse_window(window)
    if effect_pct is not None:
        require_percentage("The effect", effect_pct)
    replicates.refuse_repeats(runs)
    warnings = [f"{run.name}: {warning}" for run in runs for warning in run.warnings]
    warnings += replicates.check_metrics(runs)
    refuse_dependent_runs(runs)
    for divergence in divergences(runs):
        raise InputError(f"{divergence} Calibration needs reruns that all finished.")
    curves = curves_of(runs, parsed)
    if curves.shortfall and curves.shortfall.far:
        raise InputError(f"Calibration needs reruns that all cover the window, and {curves.shortfall.cause}.")
    # The rates are those of the stretch that the reruns share, which a warning names.
    curves = replace(curves, shortfall=None)
    if floor:
        varied = what_varied([runs], None)
        warnings += check_fit(
            floor, metric=runs[0].metric, window=parsed, varied=varied, paired=False, absolute=False
        )
        warnings += check_runs(floor, runs, curves)
    [rows], repeats = replicates.distinct(
        runs, replicates.first_with_equal_curve(runs, curves), [range(len(runs))], paired=False
    )
    sizes = [size for size in ARM_SIZES if (floor or size > 1) and 2 * size <= len(rows)]
    sd = spread(curves.window.mean(curves.values)[rows]).sd
    if not sizes or sd == 0:
        raise InputError(
            f"Calibration needs {2 if floor else 4} or more reruns that differ in the window, and has "
            f"{len(rows) if sd else 1} (the first is {runs[0].name!r})."
        )
    effect = EFFECT_SDS * sd if effect_pct is None else math.log1p(effect_pct / 100)
    floors = (floor.noise["window"], floor.noise.get("last_tenth")) if floor else (None, None)
    most = int(np.clip(_MOST_SPLIT_POINTS // curves.positions.size, _FEWEST_SPLITS, MOST_SPLITS))
    if len(rows) < 8:
        warnings.append(
            f"{len(rows)} runs split in few ways, so these rates are coarse. 8 or more are better."
        )
    return Calibration(
        metric=runs[0].metric,
        window=parsed.text,
        runs=len(rows),
        sd_pct=100 * sd,
        effect_pct=percent(effect),
        margin_pct=margin.size,
        rates=[_rates(curves, splits_of(rows, size, most), margin, effect, floors) for size in sizes],
        warnings=[*warnings, *curves.warnings, *repeats],
    )


def splits_of(rows: Sequence[int], size: int, most: int, seed: int = 0) -> list[Split]:
    """Every way to draw a baseline and a candidate of `size` runs, or `most` ways at random."""
    if math.comb(len(rows), size) * math.comb(len(rows) - size, size) <= most:
        return [
            (list(first), list(second))
            for first in itertools.combinations(rows, size)
            for second in itertools.combinations([row for row in rows if row not in first], size)
        ]
    random = np.random.default_rng(seed)
    orders = (random.permutation(rows).tolist() for _ in range(most))
    return [(order[:size], order[size : 2 * size]) for order in orders]


def _rates(
    curves: Curves,
    splits: list[Split],
    margin: Margin,
    effect: float,
    floors: tuple[Noise | None, Noise | None],
) -> Rates:
    outcomes = []
    for first, second in splits:
        baseline, candidate = curves.values[first], curves.values[second]
        unshifted, shifted, at_margin = (
            gather_evidence(
                curves, baseline, candidate + shift, margin=margin, lower_is_better=True, floors=floors
            )
            for shift in (0.0, effect, margin.limits[1])
        )
        outcomes.append(
            (
                _detected(unshifted) in DIFFERENT,
                _detected(shifted) == "worse",
                decide(unshifted, tests_of(unshifted)).verdict == "equivalent",
                decide(at_margin, tests_of(at_margin)).verdict == "equivalent",
            )
        )
    return Rates(len(splits[0][0]), len(splits), *(100 * np.mean(outcomes, axis=0)).tolist())


def _detected(evidence: Evidence) -> Verdict:
    """A difference inside the margin is `equivalent`, but it was still detected, rightly or wrongly."""
    return decide(evidence, replace(tests_of(evidence), equivalent=1.0)).verdict
