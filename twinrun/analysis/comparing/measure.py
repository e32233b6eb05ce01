"""Align, estimate and decide, for a comparison whose runs have been checked and none diverged."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from twinrun.analysis.checks import replicates
from twinrun.analysis.checks.divergence import restarts
from twinrun.analysis.checks.guards import GUARDS, compare_guards, guard_levels, with_late_moves
from twinrun.analysis.checks.mixed_arm import mixed_arm_warnings
from twinrun.analysis.checks.spikes import spike_warnings
from twinrun.analysis.checks.step_time import compare_step_time
from twinrun.analysis.checks.variation import emulated
from twinrun.analysis.comparing.comparison import Comparison, Measurement, Stretch
from twinrun.analysis.curves.coverage import uneven_lengths
from twinrun.analysis.curves.lag import lag_of
from twinrun.analysis.curves.parting import first_difference
from twinrun.analysis.curves.precision import agree_closely, hidden_by_rounding
from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.curves.scaled import Curves, Span, curves_of
from twinrun.analysis.stats.estimate import Estimate
from twinrun.analysis.stats.floor import check_runs
from twinrun.analysis.stats.looks import FIRST_LOOK, level_of
from twinrun.analysis.stats.onset import bins_of
from twinrun.analysis.stats.public_noise import PublicScale, public_scale_of
from twinrun.analysis.stats.verdict import (
    Decision,
    Evidence,
    crossing_note,
    decide,
    gather_evidence,
    tests_of,
)
from twinrun.wording import amount, plural


def measure(
    declared: Comparison, baseline: list[Run], candidate: list[Run], interleaved: bool, skipped: Sequence[str]
) -> Comparison:
    runs, paired, margin = baseline + candidate, declared.paired, declared.margin
    curves = curves_of(runs, declared.window, absolute=margin.absolute)
    if curves.at_end:
        curves = replace(
            curves, shortfall=curves.shortfall or uneven_lengths(baseline) or uneven_lengths(candidate)
        )
    warnings = list(curves.warnings)
    floors = declared.floor.noise if declared.floor else {}
    if declared.floor:
        warnings += check_runs(declared.floor, runs, curves)

    groups = [range(len(baseline)), range(len(baseline), len(runs))]
    labels = replicates.first_with_equal_curve(runs, curves)
    rows, repeats = replicates.distinct(runs, labels, groups, paired=paired)
    ours, theirs = (_rows(curves.values, arm) for arm in rows)
    evidence = gather_evidence(
        curves,
        ours,
        theirs,
        margin=margin,
        lower_is_better=declared.lower_is_better,
        paired=paired,
        floors=(floors.get("window"), floors.get("last_tenth")),
    )
    if restarted := restarts(candidate):
        evidence = replace(evidence, restarted=f"r{str(restarted[0])[1:-1]}")
    first, second = labels[: len(baseline)], labels[len(baseline) :]
    identical = first == second if paired else set(first) == set(second)
    unknown_noise = not (identical or evidence.window.tested or margin.absolute)
    scale = public_scale_of(evidence.window.delta, runs[0].kind, declared.window) if unknown_noise else None
    if identical:
        evidence = replace(evidence, window=Estimate(0.0), last_tenth=Estimate(0.0))
        warnings += replicates.copied_logs(baseline, candidate)
    else:
        evidence = _with_limits_on_the_verdict(evidence, declared, curves, rows, scale)
        copy = next((row for row in rows[1] if labels[row] in groups[0]), None)
        if copy is not None and not paired:
            twins = f"runs {runs[labels[copy]].name!r} and {runs[copy].name!r} have equal curves"
            evidence = replace(evidence, why_no_equivalence=twins)
            warnings.append(f"The arms are not independent: {twins}. If they share a seed, declare pairs.")
        if paired and (half := replicates.half_repeated_pair(runs, labels)):
            evidence = replace(evidence, why_no_equivalence=half)
        warnings += _evidence_warnings(evidence, rows)
        warnings += spike_warnings(
            curves, rows[0] + rows[1], [run.name for run in runs], evidence.window, margin
        )

    levels, lacking = guard_levels(runs, curves)
    guarded = partial(
        compare_guards,
        # A run whose loss repeats another's can still have norms of its own.
        rows=rows if paired else [rows[0], list(groups[1])],
        names=[run.name for run in runs],
        paired=paired,
    )
    guards = with_late_moves(
        guarded(levels, floors={} if evidence.window.floor_dropped else floors),
        guarded(guard_levels(runs, curves, curves.last_tenth)[0], floors={}),
    )
    has_lag = declared.lower_is_better and not (identical or curves.at_end)
    measurement = Measurement(
        axis=curves.axis,
        window=_stretch(curves.window),
        last_tenth=_stretch(curves.last_tenth),
        evidence=evidence,
        guards=guards,
        guards_in_some_runs=tuple(lacking),
        guards_not_found=tuple(name for name in GUARDS if name not in (*levels, *lacking, *skipped)),
        bins=() if identical or curves.at_end else bins_of(curves, ours, theirs, paired=paired),
        lag=lag_of(curves, ours, theirs, evidence.window) if has_lag else None,
        step_time=compare_step_time(baseline, candidate, interleaved=interleaved, emulated=emulated(runs)),
        public_scale=scale,
    )
    warnings += [str(guard) for guard in measurement.guards if guard.status != "close"]
    warnings += [f"{name} was not compared: {why}." for name, why in lacking.items()]
    means, tails = curves.window.mean(curves.values), curves.last_tenth.mean(curves.values)
    for arm, own in zip(("baseline", "candidate"), rows, strict=True):
        # Seeds are the larger part of a paired arm's spread, and may well fall into groups.
        warnings += [] if paired else mixed_arm_warnings(arm, [runs[row] for row in own], means[own], margin)
    parting = None
    if not (identical or curves.at_end):
        parting = first_difference(curves, runs, len(baseline), absolute=margin.absolute)
    parts = [
        replace(part, counted=row in rows[0] + rows[1], window_mean=means[row], last_tenth_mean=tails[row])
        for row, part in enumerate(declared.baseline + declared.candidate)
    ]
    tests = tests_of(evidence, level_of(declared.max_runs))
    return replace(
        declared,
        warnings=[*declared.warnings, *repeats, *warnings],
        decision=_identical(evidence, curves, runs) if identical else decide(evidence, tests),
        baseline=tuple(parts[: len(baseline)]),
        candidate=tuple(parts[len(baseline) :]),
        measurement=measurement,
        first_difference=parting,
        tests=tests if evidence.window.tested else None,
    )


def _identical(evidence: Evidence, curves: Curves, runs: Sequence[Run]) -> Decision:
    if evidence.why_no_pass:
        # `identical` passes a gate, which a run that crashed after its first steps must not.
        advice = f" {evidence.shortfall.advice}".rstrip() if evidence.shortfall else ""
        return Decision(
            "inconclusive", f"The curves are equal as far as they go, but {evidence.why_no_pass}.{advice}"
        )
    if (hidden := hidden_by_rounding(curves)) > evidence.margin.limits[1]:
        size = amount(evidence.margin.shown(hidden), evidence.margin.unit)
        return Decision(
            "inconclusive",
            f"The curves are equal as printed, but so few digits could hide a difference of {size}. "
            "Log more digits, or more points.",
        )
    points = "every point"
    if not curves.at_end and any(run.steps.size > curves.positions.size for run in runs):
        points = f"all {plural(curves.positions.size, 'shared point')}"
    return Decision("identical", f"The arms' curves are equal at {points}.", not_worse=True)


def _with_limits_on_the_verdict(
    evidence: Evidence, declared: Comparison, curves: Curves, rows: list[list[int]], scale: PublicScale | None
) -> Evidence:
    """Add why there can be no verdict, the error of aligning the logs, and whether all runs agree closely."""
    obstacle = None
    if not evidence.window.tested and len(declared.baseline) == len(declared.candidate) == 1:
        public = ", such as --floor public" if scale else ""
        obstacle = (
            f"{_public_noise_note(evidence, scale)}One run against one does not measure this recipe's own "
            f"noise. Train 3 runs an arm (2 at the least), or give a floor{public}."
        )
    elif not evidence.window.tested and declared.paired:
        obstacle = (
            "Every pair differs by the same amount, so the noise is unknown. Check that the seeds differ."
        )
    elif not evidence.window.tested and declared.varied == "seed":
        obstacle = "The runs have different seeds and no variance, so the noise is unknown. Log more digits."
    elif not evidence.window.tested:
        obstacle = (
            "The reruns have no variance, so the noise is unknown. Give each pair of runs a new seed "
            "and compare them as paired, with 3 pairs or more."
        )
    elif declared.max_runs is not None and evidence.runs < FIRST_LOOK:
        obstacle = f"The first declared look is at {FIRST_LOOK} runs an arm."
    error = 0.0
    if curves.alignment_error is not None:
        ours, theirs = (curves.window.mean(curves.alignment_error[arm]).mean() for arm in rows)
        error = float(abs(theirs - ours))
    split, one_arm_is_copies = len(declared.baseline), (len(rows[0]) == 1) != (len(rows[1]) == 1)
    agree = (
        min(split, len(declared.candidate)) > 1
        and not curves.at_end
        and error < declared.margin.limits[1] / 2
        and agree_closely(
            curves, split, declared.margin, paired=declared.paired, one_arm_is_copies=one_arm_is_copies
        )
    )
    return replace(evidence, why_no_verdict=obstacle, alignment_error=error, agree_closely=agree)


def _public_noise_note(evidence: Evidence, scale: PublicScale | None) -> str:
    if scale is None:
        return ""
    delta = f"The delta of {amount(evidence.margin.shown(evidence.window.delta))}"
    sets = f"{scale.sets} public sets of reruns"
    if scale.exceeded == scale.sets:
        return f"{delta} is beyond the noise of all {sets}, so it is hardly luck. "
    if scale.exceeded == 0:
        return f"{delta} is within the noise of even the quietest of {sets}. "
    return f"{delta} is beyond the noise of {scale.exceeded} of {sets}, and within that of the rest. "


def _evidence_warnings(evidence: Evidence, rows: list[list[int]]) -> list[str]:
    warnings = []
    if evidence.window.floor_dropped:
        warnings.append("The floor was dropped: these arms are noisier than it (F-test at 1 %).")
    elif evidence.last_tenth.floor_dropped:
        warnings.append("The floor was dropped for the last 10 %: there the arms are noisier than it.")
    if evidence.window.method == "pooled" and len(rows[0]) != len(rows[1]):
        warnings.append(
            f"The arms are unbalanced ({len(rows[0])} runs against {len(rows[1])}) and are taken to be "
            "equally noisy. If the smaller arm is noisier, false alarms are well above 5 %."
        )
    if evidence.collapsed:
        warnings.append(
            "The candidate's loss is under two thirds of the baseline's. Check for leaked labels, as from a "
            "broken mask, and that both losses are averaged alike."
        )
    if evidence.crossing:
        warnings.append(crossing_note(evidence))
    return warnings


def _rows(values: Floats, rows: list[int]) -> Floats:
    """A view where the rows are adjacent, since a copy would double the memory."""
    return values[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] + 1 == len(rows) else values[rows]


def _stretch(span: Span) -> Stretch:
    return Stretch(span.start, span.end, span.weights.size)
