"""How often the procedure is wrong on one recipe, measured by splitting its reruns into two arms."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from twinrun.analysis.arguments import require_percentage
from twinrun.analysis.checks import replicates
from twinrun.analysis.checks.divergence import divergences
from twinrun.analysis.checks.independence import refuse_dependent_runs
from twinrun.analysis.checks.variation import what_varied
from twinrun.analysis.comparing.comparison import Comparison
from twinrun.analysis.comparing.procedure import measured
from twinrun.analysis.comparing.rules import DIFFERENT
from twinrun.analysis.curves.run import Run
from twinrun.analysis.curves.scale import DEFAULT_MARGIN_PCT, Margin, percent
from twinrun.analysis.curves.scaled import Curves, curves_of
from twinrun.analysis.curves.window import parse_window
from twinrun.analysis.stats.estimate import spread
from twinrun.analysis.stats.floor import Floor, check_fit, check_runs
from twinrun.analysis.stats.scatter import reach
from twinrun.errors import InputError
from twinrun.formats.noise import Calibration, Rates
from twinrun.formats.results import Verdict

ARM_SIZES = (1, 2, 3, 5)
EFFECT_SDS = 3
MOST_SPLITS = 400
# A difference inside the margin is `equivalent`, but it was still detected, rightly or wrongly.
_NO_MARGIN = 1e-9
_UNSHIFTED_POINTS = 4
# Bounds the work on long curves: splits x points.
_MOST_SPLIT_POINTS = 5_000_000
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
    if floor:
        varied = what_varied([runs], None)
        warnings += check_fit(
            floor, metric=runs[0].metric, window=parsed, varied=varied, paired=False, absolute=False
        )
        warnings += check_runs(floor, runs, curves)
    [rows], repeats = replicates.distinct(
        runs, replicates.first_with_equal_curve(runs, curves), [range(len(runs))], paired=False
    )
    one_is_enough = floor or (len(rows) > 1 and not reach([runs[row] for row in rows[:2]], curves, rows[:2]))
    sizes = [size for size in ARM_SIZES if (one_is_enough or size > 1) and 2 * size <= len(rows)]
    sd = spread(curves.window.mean(curves.values)[rows]).sd
    if not sizes or sd == 0:
        raise InputError(
            f"Calibration needs {2 if floor else 4} or more reruns that differ in the window, and has "
            f"{len(rows) if sd else 1} (the first is {runs[0].name!r})."
        )
    effect = EFFECT_SDS * sd if effect_pct is None else math.log1p(effect_pct / 100)
    # The rates are those of the stretch that the reruns share, which a warning names.
    shared = [_cut_to_shared_end(run, curves) for run in runs]
    compare = partial(measured, window=window, floor=floor, described=False)
    shifted = [[_shifted(run, shift, curves) for run in shared] for shift in (0.0, effect, margin.limits[1])]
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
        rates=[_rates(compare, shifted, splits_of(rows, size, most), margin) for size in sizes],
        warnings=[*warnings, *curves.warnings, *repeats],
    )


def splits_of(rows: Sequence[int], size: int, most: int, seed: int = 0) -> list[Split]:
    """Return every way to draw a baseline and a candidate of `size` runs, or `most` ways at random."""
    if math.comb(len(rows), size) * math.comb(len(rows) - size, size) <= most:
        return [
            (list(first), list(second))
            for first in itertools.combinations(rows, size)
            for second in itertools.combinations([row for row in rows if row not in first], size)
        ]
    random = np.random.default_rng(seed)
    orders = (random.permutation(rows).tolist() for _ in range(most))
    return [(order[:size], order[size : 2 * size]) for order in orders]


def _cut_to_shared_end(run: Run, curves: Curves) -> Run:
    kept = slice(int(getattr(run, curves.axis).searchsorted(curves.positions[-1] * (1 + 1e-9), "right")))
    return replace(run.part(kept), planned_steps=None, crashed=False, validation=())


def _shifted(run: Run, shift: float, curves: Curves) -> Run:
    """Let the shift grow in before the window, so that twins stay twins."""
    positions = getattr(run, curves.axis)
    share = np.ones(positions.size)
    if (first := positions[min(_UNSHIFTED_POINTS, positions.size) - 1]) < (start := curves.window.start):
        share = ((positions - first) / (start - first)).clip(0, 1)
    return replace(run, values=run.values * np.exp(shift * share))


def _rates(
    compare: Callable[..., Comparison], shifted: Sequence[Sequence[Run]], splits: list[Split], margin: Margin
) -> Rates:
    """Judge each split. `shifted` has the runs as they are, with the effect, and at the margin."""
    plain, with_effect, at_margin = shifted

    def verdicts(candidates: Sequence[Run], margin_pct: float) -> Iterator[Verdict]:
        for first, second in splits:
            arms = [plain[row] for row in first], [candidates[row] for row in second]
            yield compare(*arms, margin_pct=margin_pct).verdict

    shares = [
        [verdict in DIFFERENT for verdict in verdicts(plain, _NO_MARGIN)],
        [verdict in ("worse", "higher") for verdict in verdicts(with_effect, _NO_MARGIN)],
        [verdict == "equivalent" for verdict in verdicts(plain, margin.size)],
        [verdict == "equivalent" for verdict in verdicts(at_margin, margin.size)],
    ]
    return Rates(len(splits[0][0]), len(splits), *(100 * np.mean(shares, axis=1)).tolist())
