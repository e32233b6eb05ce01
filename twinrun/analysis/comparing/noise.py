"""The delta of two arms, and the noise that it is held against."""

import math
from dataclasses import replace

import numpy as np

from twinrun.analysis.checks.copies import trained_apart
from twinrun.analysis.checks.ending import final_gap, final_gap_of_one_pair
from twinrun.analysis.comparing.arms import Arms
from twinrun.analysis.comparing.evidence import Evidence
from twinrun.analysis.curves.precision import agree_closely, hidden_by_rounding, rounding_error
from twinrun.analysis.curves.scaled import Span
from twinrun.analysis.stats import scatter
from twinrun.analysis.stats.estimate import Estimate, Noise, estimate, from_public_noise
from twinrun.analysis.stats.public_noise import PublicScale, cautious_gap, public_scale_of
from twinrun.formats.results import NoiseSource

_POINTS_FOR_JITTER = 10
_GROSS_LEVEL = 0.1


def numbers_of(arms: Arms, reruns_differ: bool) -> tuple[Evidence, PublicScale | None]:
    """Estimate the delta and its noise. Where that is unknown, also place the delta among public reruns."""
    declared, curves, margin = arms.declared, arms.curves, arms.declared.margin
    runs = min(map(len, arms.rows))
    if arms.are_equal:
        hidden, points = hidden_by_rounding(curves), curves.positions.size
        none = Estimate(0.0)
        equal = Evidence(
            window=none,
            last_tenth=none,
            margin=margin,
            runs=runs,
            equal_points=points,
            hidden_by_rounding=hidden,
        )
        return equal, None
    evidence, scale = _with_noise(
        arms, Evidence(window=Estimate(0.0), last_tenth=Estimate(0.0), margin=margin, runs=runs)
    )
    window, span = evidence.window, curves.window
    error = 0.0
    if curves.alignment_error is not None:
        ours, theirs = (span.mean(curves.alignment_error[rows]).mean() for rows in arms.rows)
        error = float(abs(theirs - ours))
    # Equal curves may be one file and its copy, so they are reruns only where their logs show it.
    were_rerun = all(
        len(rows) > 1 or (len(given) > 1 and (reruns_differ or trained_apart(given)))
        for rows, given in zip(arms.rows, arms.given, strict=True)
    )
    allowance = error + declared.allowance[0], error + declared.allowance[1]
    is_close = were_rerun and not curves.at_end and max(allowance) < margin.limits[1] / 2
    # The difference lasts if it exceeds half the noise band over most of the window, by weight.
    past = np.sign(window.delta) * arms.delta[span.points] > window.half_width() / 2
    evidence = replace(
        evidence,
        lasting=bool(span.weights[past].sum() > 0.5 + 1e-9),
        allowance=allowance,
        deterministic=were_rerun and max(map(len, arms.rows)) == 1,
        agree_closely=is_close and agree_closely(curves, arms.values, margin, paired=declared.paired),
    )
    return _with_final_gap(arms, evidence), scale


def _with_noise(arms: Arms, evidence: Evidence) -> tuple[Evidence, PublicScale | None]:
    """Take the noise from the first that has it: replicates or a floor, one pair's scatter, public reruns."""
    declared, curves = arms.declared, arms.curves

    def over(span: Span, floor: Noise | None) -> Estimate:
        error = rounding_error(curves, span, *arms.values)
        return estimate(
            *map(span.mean, arms.values), paired=declared.paired, floor=floor, rounding_error=error
        )

    window = over(curves.window, arms.floors.get("window"))
    tail = over(curves.last_tenth, None if window.floor_dropped else arms.floors.get("last_tenth"))
    evidence = replace(evidence, window=window, last_tenth=tail)
    if window.tested:
        borrowed: NoiseSource = "public" if declared.floor and declared.floor.public else "floor"
        return replace(evidence, noise_from=borrowed if window.floor_df else "replicates"), None

    pair, rows = [runs[0] for runs in arms.counted], [rows[0] for rows in arms.rows]
    is_one_pair = max(map(len, arms.rows)) == 1
    if is_one_pair and not (out_of_reach := scatter.reach(pair, curves, rows)):
        window, tail = scatter.scatter_estimates(pair, curves, rows)
        evidence = replace(evidence, window=window, last_tenth=tail, noise_from="scatter")
    elif is_one_pair:
        evidence = replace(evidence, out_of_reach=out_of_reach)
    if declared.margin.absolute or declared.early_look or window.p_value < 1:
        return evidence, None
    scale = public_scale_of(window.delta, pair[0].kind, declared.window, _jitter_error(arms, curves.window))
    if (
        scale
        and scale.beyond_all
        and not declared.margin.limits[0] <= window.delta <= declared.margin.limits[1]
    ):
        tail_error = _jitter_error(arms, curves.last_tenth)
        window = from_public_noise(window.delta, scale.noisiest, scale.jitter_error)
        tail = from_public_noise(tail.delta, scale.noisiest, tail_error)
        evidence = replace(evidence, window=window, last_tenth=tail, noise_from="public")
    return evidence, None if evidence.noise_from == "scatter" else scale


def _jitter_error(arms: Arms, span: Span) -> float:
    """Estimate the standard error that the batches' own jitter gives to the delta over a span."""
    if arms.curves.at_end:
        recent = [np.log(runs[0].values[-2 * _POINTS_FOR_JITTER :]) for runs in arms.counted]
        is_noisy = (
            arms.declared.runs[0].kind == "training_loss" and min(map(len, recent)) >= _POINTS_FOR_JITTER
        )
        return math.hypot(*map(scatter.jitter_of, recent)) if is_noisy else 0.0
    start = max(0, min(span.points.start, span.points.stop - _POINTS_FOR_JITTER))
    return scatter.jitter_of(arms.delta[start : span.points.stop]) * float(np.linalg.norm(span.weights))


def _with_final_gap(arms: Arms, evidence: Evidence) -> Evidence:
    declared, curves = arms.declared, arms.curves
    ours, theirs = arms.values
    gap = final_gap(curves, ours, theirs, declared.margin, paired=declared.paired, gross=unknown_noise(arms))
    if evidence.noise_from in ("replicates", "floor") or declared.floor:
        # Two noisy runs an arm must not pass a rise that would fail one pair, unless it is plainly luck.
        is_likely = evidence.window.p_above(0) < _GROSS_LEVEL
        return replace(evidence, final_gap=gap, tolerated=unknown_noise(arms) if is_likely else math.inf)
    is_twins = evidence.noise_from == "scatter"
    # Reruns that gave one curve leave nothing to luck.
    is_repeated = len(declared.runs) > 2 and not is_twins
    tolerated = declared.margin.limits[1] if is_repeated else unknown_noise(arms)
    if not curves.at_end:
        gap = final_gap_of_one_pair(
            curves, arms.delta, declared.margin.limits[1] if is_twins else tolerated, twins=is_twins
        )
    return replace(evidence, final_gap=gap, tolerated=tolerated)


def unknown_noise(arms: Arms) -> float:
    """Return the largest gap that may be luck in a recipe whose own noise is unknown."""
    declared, limit = arms.declared, arms.declared.margin.limits[1]
    if declared.margin.absolute or not declared.lower_is_better:
        return limit
    return max(limit, cautious_gap(declared.runs[0].kind, at_end=declared.window.at_end))
