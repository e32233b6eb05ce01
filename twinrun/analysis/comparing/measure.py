"""Measure a comparison in which no run diverged: its numbers and its caveats, but no verdict."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from twinrun.analysis.checks import replicates
from twinrun.analysis.checks.caveats import Caveat
from twinrun.analysis.checks.copies import copies_across_arms
from twinrun.analysis.checks.divergence import BLOW_UP, restarts
from twinrun.analysis.checks.guards import GUARDS, Guard, compare_guards, guard_levels, with_late_moves
from twinrun.analysis.checks.mixed_arm import mixed_arm
from twinrun.analysis.checks.spikes import lone_blow_ups, spike_warnings
from twinrun.analysis.checks.stalls import stalls
from twinrun.analysis.checks.strays import stray_run
from twinrun.analysis.checks.validation import validation_caveats
from twinrun.analysis.comparing.arms import Arms
from twinrun.analysis.comparing.comparison import Comparison, Measurement, Stretch
from twinrun.analysis.comparing.evidence import Evidence
from twinrun.analysis.comparing.noise import numbers_of, unknown_noise
from twinrun.analysis.curves.coverage import cut_short
from twinrun.analysis.curves.scaled import Span, curves_of
from twinrun.analysis.stats.floor import check_runs
from twinrun.formats.results import ROLES

# A validation loss has no scatter of its own. Between twins it moves by about as much as the training loss.
_VALIDATION_BANDS = 5


def measure(
    declared: Comparison, *, skipped_guards: Sequence[str], reruns_differ: bool
) -> tuple[Comparison, Arms]:
    """Add the measurement and its warnings. `reruns_differ` if another metric shows that none is a copy."""
    runs, split, margin = declared.runs, len(declared.baseline), declared.margin
    curves = curves_of(runs, declared.window, absolute=margin.absolute)
    curves = replace(
        curves, shortfall=curves.shortfall or cut_short(runs[:split], runs[split:], declared.window)
    )
    warnings = [*curves.warnings, *(check_runs(declared.floor, runs, curves) if declared.floor else [])]
    labels = replicates.first_with_equal_curve(runs, curves)
    groups = [range(split), range(split, len(runs))]
    rows, repeats = replicates.distinct(runs, labels, groups, paired=declared.paired)
    arms = Arms(declared, curves, labels, rows)

    evidence, scale = numbers_of(arms, reruns_differ)
    guards, lacking, found = _guards(arms, evidence)
    blow_ups, blown_up = lone_blow_ups(curves, runs, split) if not margin.absolute else ([], [])
    caveats = (
        *_run_caveats(arms, evidence),
        *_curve_caveats(arms, evidence),
        *_guard_caveats(guards, lacking),
        *blown_up,
    )
    evidence = replace(evidence, caveats=caveats)
    warnings += [] if reruns_differ and not declared.lower_is_better else repeats
    warnings += [*_warnings(arms, evidence, guards), *blow_ups]
    means, tails = curves.window.mean(curves.values), curves.last_tenth.mean(curves.values)
    members = [
        replace(member, counted=row in rows[0] + rows[1], window_mean=means[row], last_tenth_mean=tails[row])
        for row, member in enumerate(declared.baseline + declared.candidate)
    ]
    measurement = Measurement(
        axis=curves.axis,
        window=_stretch(curves.window),
        last_tenth=_stretch(curves.last_tenth),
        evidence=evidence,
        guards=guards,
        guards_in_some_runs=tuple(lacking),
        guards_not_found=tuple(name for name in GUARDS if name not in (*found, *lacking, *skipped_guards)),
        public_scale=scale,
    )
    measured = replace(
        declared,
        warnings=[*declared.warnings, *warnings],
        baseline=tuple(members[:split]),
        candidate=tuple(members[split:]),
        measurement=measurement,
    )
    return measured, arms


def _guards(arms: Arms, evidence: Evidence) -> tuple[tuple[Guard, ...], dict[str, str], list[str]]:
    """Compare the guards. Also return why each of those that some runs lack is missing, and all found."""
    declared, curves = arms.declared, arms.curves
    runs, names = declared.runs, [run.name for run in declared.runs]
    levels, lacking = guard_levels(runs, curves)
    # A run whose loss repeats another's can still have norms of its own.
    row_by_level = {
        (arms.labels[row], *(level[row] for level in levels.values())): row
        for row in range(arms.split, len(runs))
    }
    rows = arms.rows if declared.paired else [arms.rows[0], sorted(row_by_level.values())]
    floors = {} if evidence.window.floor_dropped else arms.floors
    guards = compare_guards(levels, rows, names, paired=declared.paired, floors=floors)
    if not declared.early_look:
        late, lost = guard_levels(runs, curves, curves.last_tenth)
        guards = with_late_moves(guards, compare_guards(late, rows, names, paired=declared.paired, floors={}))
        if curves.window.end >= curves.last_tenth.end:
            lacking |= {name: why for name, why in lost.items() if name in levels}
    return guards, lacking, list(levels)


def _run_caveats(arms: Arms, evidence: Evidence) -> Iterator[Caveat]:
    declared, (baseline, candidate) = arms.declared, arms.given
    yield from stalls(declared.runs)
    if shortfall := arms.curves.shortfall:
        yield Caveat("cut_short", shortfall.cause, shortfall.advice)
    for restart in restarts(candidate):
        yield Caveat("restarted", restart.clause)
    yield from copies_across_arms(
        baseline,
        candidate,
        arms.labels,
        paired=declared.paired,
        varied=declared.varied,
        # Where all pairs agree closely, some may well print the same digits.
        are_equal=arms.are_equal or (declared.paired and evidence.agree_closely),
    )
    if (
        declared.paired
        and not arms.are_equal
        and (half := replicates.half_repeated_pair(declared.runs, arms.labels))
    ):
        yield Caveat("copy", half, "One of its runs repeats another.")
    if declared.settings:
        yield from (Caveat("mixed_arm", text) for text in declared.settings.mixed_arms)


def _curve_caveats(arms: Arms, evidence: Evidence) -> Iterator[Caveat]:
    declared, curves, margin, paired = arms.declared, arms.curves, arms.declared.margin, arms.declared.paired
    if arms.are_equal and not any(run.validation for run in declared.runs):
        return
    unknown = unknown_noise(arms)
    names = [[run.name for run in runs] for runs in arms.counted]
    has_repeats = sum(map(len, arms.rows)) < len(declared.runs)
    strays = (
        stray_run(
            [span.mean(values) for values in arms.values],
            names,
            margin,
            paired=paired,
            floor=arms.floors.get(part),
            gross=unknown,
            has_repeats=has_repeats,
        )
        for part, span in (("window", curves.window), ("last_tenth", curves.last_tenth))
        if not arms.are_equal
    )
    if stray := next(filter(None, strays), None):
        yield stray
    # Seeds are the larger part of a paired arm's spread, and may well fall into groups.
    for role, runs, values in () if paired else zip(ROLES, arms.counted, arms.values, strict=True):
        yield from mixed_arm(role, runs, curves.window.mean(values), margin)
    lowest = min(evidence.window.delta, evidence.last_tenth.delta)
    if declared.lower_is_better and not margin.absolute and lowest < -math.log(BLOW_UP):
        yield Caveat(
            "too_good",
            "the candidate's loss is under two thirds of the baseline's",
            "Check for leaked labels, as from a broken mask, and that both losses are averaged alike.",
        )
    if evidence.noise_from == "scatter":
        unknown = min(unknown, margin.limits[1] + _VALIDATION_BANDS * evidence.window.half_width())
    yield from validation_caveats(arms.counted, declared.window, margin, paired=paired, unknown_noise=unknown)


def _guard_caveats(guards: Sequence[Guard], lacking: dict[str, str]) -> Iterator[Caveat]:
    yield from (Caveat("guard_moved", f"the guard {guard.name} moved") for guard in guards if guard.fails)
    for name, why in lacking.items():
        yield Caveat(
            "guard_missing",
            f"the guard {name} was not compared: {why} (`compare --skip-guard {name}` goes without it)",
        )


def _warnings(arms: Arms, evidence: Evidence, guards: Sequence[Guard]) -> Iterator[str]:
    declared, (ours, theirs) = arms.declared, map(len, arms.rows)
    if evidence.window.floor_dropped:
        yield "The floor was dropped: these arms are noisier than it (F-test at 1 %)."
    elif evidence.last_tenth.floor_dropped:
        yield "The floor was dropped for the last 10 %: there the arms are noisier than it."
    if evidence.window.method == "pooled" and ours != theirs:
        yield (
            f"The arms are unbalanced ({ours} runs against {theirs}) and are taken to be "
            "equally noisy. If the smaller arm is noisier, false alarms are well above 5 %."
        )
    for run in declared.runs if not arms.curves.shortfall else ():
        if run.crashed:
            yield f"The log of run {run.name!r} ends in an error, after the steps that were compared."
    if evidence.crossing and not declared.early_look:
        yield evidence.crossing_note
    if not arms.are_equal:
        names = [run.name for run in declared.runs]
        yield from spike_warnings(
            arms.curves, arms.rows[0] + arms.rows[1], names, evidence.window, declared.margin
        )
    yield from (str(guard) for guard in guards if guard.status != "close")
    # The reason names a stray run or a run that was cut short, and these two have warnings of their own.
    said = ("stray_run", "cut_short", "restarted", "guard_moved", "blow_up")
    yield from (caveat.sentence for caveat in evidence.caveats if caveat.kind not in said)


def _stretch(span: Span) -> Stretch:
    return Stretch(span.start, span.end, span.weights.size)
