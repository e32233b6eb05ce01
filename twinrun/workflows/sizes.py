"""From the comparisons at several sizes to their trend, and to the compute that the gap is worth."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.stats.scaling import HOLDS_WITHIN, TrendFit, fit_trend, matching_compute
from twinrun.formats.ablations import ArmCost, SizeAxis, SizeResult, Trend
from twinrun.formats.results import ROLES, ComparisonResult, Result, Role
from twinrun.launch.plan.experiment import Experiment


def with_trends(result: Result, experiment: Experiment) -> Result:
    by_name = {comparison.name: comparison for comparison in result.comparisons}
    trends = [
        trend_of(name, [by_name[planned.name] for planned in series])
        for name, series in experiment.size_series().items()
    ]
    return dataclasses.replace(result, trend=trends[0], other_trends=trends[1:] or None) if trends else result


def trend_of(name: str, comparisons: Sequence[ComparisonResult]) -> Trend:
    """Fit the comparisons of one pair of arms at several sizes."""
    axis = _axis(comparisons)
    ordered = _from_the_smallest(comparisons, axis)
    positions = [_cost(c, "baseline").compute(axis) or float(rank) for rank, c in enumerate(ordered, 1)]
    unmeasured = next((c.size for c in ordered if not all(_cost(c, role).loss for role in ROLES)), None)
    fit = None
    if unmeasured is None:
        deltas = [100 * np.expm1(_log_losses(c, "candidate") - _log_losses(c, "baseline")) for c in ordered]
        places = positions if axis == "order" else list(map(math.log, positions))
        fit = fit_trend(places, deltas, ordered[0].margin, np.array([_luck_pct(c) for c in ordered]))
    obstacle = f"A run diverged at size {unmeasured}." if unmeasured else _why_no_multiplier(ordered, axis)
    sizes = [_size(c, ordered, axis, is_readable=obstacle is None) for c in ordered]
    if not obstacle and not any(size.multiplier for size in sizes):
        obstacle = "At every size, the baseline would match the candidate outside the measured sizes."
    return Trend(
        name=name,
        direction=fit.direction if fit else "unclear",
        reason=f"A run diverged at size {unmeasured}, so no line was fitted."
        if unmeasured
        else _reason(fit, ordered),
        change_pct=fit.change.value if fit else None,
        ci_pct=(fit.change.low, fit.change.high) if fit else None,
        fitted_pct=(fit.smallest.value, fit.largest.value) if fit else None,
        axis=axis,
        positions=positions,
        sizes=sizes,
        no_multiplier=obstacle,
    )


def _cost(comparison: ComparisonResult, role: Role) -> ArmCost:
    assert comparison.ablation
    return comparison.ablation.of(role)


def _axis(comparisons: Sequence[ComparisonResult]) -> SizeAxis:
    """Return the best measure of compute that both arms have at every size, and in which the sizes differ."""
    axes: list[SizeAxis] = ["flops"]
    # Without a count of tokens, other steps may well mean another batch.
    if all(_cost(c, "baseline").steps == _cost(c, "candidate").steps for c in comparisons):
        axes.append("parameter-steps")
    for axis in axes:
        ours, theirs = ([_cost(c, role).compute(axis) for c in comparisons] for role in ROLES)
        if all(ours) and all(theirs) and len(set(ours)) == len(ours):
            return axis
    return "order"


def _from_the_smallest(comparisons: Sequence[ComparisonResult], axis: SizeAxis) -> list[ComparisonResult]:
    if axis != "order":
        return sorted(comparisons, key=lambda c: _cost(c, "baseline").compute(axis) or 0)
    with contextlib.suppress(ValueError):
        return sorted(comparisons, key=lambda c: float(str(c.size)))
    return list(comparisons)


def _luck_pct(comparison: ComparisonResult) -> list[float]:
    return [arm.luck_pct for arm in comparison.tuning.arms] if comparison.tuning else [0.0, 0.0]


def _log_losses(comparison: ComparisonResult, role: Role) -> Floats:
    return np.log([run.window_mean or math.nan for run in comparison.of(role)])


def _reason(fit: TrendFit | None, ordered: Sequence[ComparisonResult]) -> str:
    span = f"from {ordered[0].size} to {ordered[-1].size}"
    if fit is None:
        return "The noise of the gap is unknown. That takes two pairs or more at each size, which differ."
    if fit.direction == "holds":
        share = f"{100 * HOLDS_WITHIN:.0f} %"
        return f"The gap holds {span}: it changes by less than {share} of itself, or than the margin."
    if fit.direction != "unclear":
        return f"The gap {fit.direction} {span}."
    if fit.changes_sign:
        return f"The gap changes its sign {span}."
    return f"These runs cannot tell whether the gap shrinks, holds or grows {span}. More replicates would."


def _why_no_multiplier(ordered: Sequence[ComparisonResult], axis: SizeAxis) -> str | None:
    if axis == "order":
        return (
            "The compute of each size is unknown. Have the trainer print its size, as in `parameters: 124M`."
        )
    if len({(c.metric, c.ablation and c.ablation.held_out) for c in ordered}) > 1:
        return "The sizes were evaluated on other sequences, so their losses cannot be compared."
    seeds = min(len(c.baseline) for c in ordered)
    for smaller, larger in itertools.pairwise(ordered):
        if _log_losses(larger, "baseline")[:seeds].mean() >= _log_losses(smaller, "baseline")[:seeds].mean():
            return f"The baseline's loss does not fall from {smaller.size} to {larger.size}."
    return None


def _size(
    comparison: ComparisonResult, ordered: Sequence[ComparisonResult], axis: SizeAxis, *, is_readable: bool
) -> SizeResult:
    multiples: list[float | None] = [None] * 3
    if is_readable and (compute := _cost(comparison, "candidate").compute(axis)):
        seeds = min(len(c.baseline) for c in ordered)
        needed = matching_compute(
            [_cost(c, "baseline").compute(axis) or math.nan for c in ordered],
            np.array([_log_losses(c, "baseline")[:seeds] for c in ordered]),
            _log_losses(comparison, "candidate")[:seeds],
            ([_luck_pct(c)[0] / 100 for c in ordered], _luck_pct(comparison)[1] / 100),
        )
        multiples = [
            end / compute if 0 < end < math.inf else None for end in (needed.value, needed.low, needed.high)
        ]
    return SizeResult(
        size=str(comparison.size),
        comparison=comparison.name,
        multiplier=multiples[0],
        multiplier_ci=(multiples[1], multiples[2]),
    )
