"""Measure a comparison in which no run diverged: its numbers and its caveats, but no verdict."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from twinrun.analysis.checks import replicates
from twinrun.analysis.checks.caveats import Caveat
from twinrun.analysis.checks.copies import copies_across_arms, trained_apart
from twinrun.analysis.checks.divergence import BLOW_UP, restarts
from twinrun.analysis.checks.ending import final_gap, final_gap_of_one_pair
from twinrun.analysis.checks.guards import GUARDS, Guard, compare_guards, guard_levels, with_late_moves
from twinrun.analysis.checks.mixed_arm import mixed_arm
from twinrun.analysis.checks.spikes import lone_blow_ups, spike_warnings
from twinrun.analysis.checks.stalls import stalls
from twinrun.analysis.checks.strays import stray_run
from twinrun.analysis.checks.validation import worse_validation
from twinrun.analysis.comparing.comparison import Comparison, Measurement, Stretch
from twinrun.analysis.comparing.evidence import Evidence
from twinrun.analysis.curves.coverage import cut_short
from twinrun.analysis.curves.precision import agree_closely, hidden_by_rounding, rounding_error
from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.curves.scaled import Curves, Span, curves_of
from twinrun.analysis.stats import scatter
from twinrun.analysis.stats.estimate import Estimate, Noise, estimate, from_public_noise
from twinrun.analysis.stats.floor import check_runs
from twinrun.analysis.stats.public_noise import PublicScale, cautious_gap, public_scale_of
from twinrun.formats.results import ROLES, NoiseSource

_POINTS_FOR_JITTER = 10
# A validation loss has no scatter of its own. Between twins it moves by about as much as the training loss.
_VALIDATION_BANDS = 5


@dataclass(frozen=True)
class Arms:
    """Both arms on one grid. The baseline's rows come first."""

    declared: Comparison
    curves: Curves
    labels: list[int]
    """For each run, the first row whose curve equals it."""
    rows: list[list[int]]
    """For each arm, the rows that count: those that repeat no other."""

    @property
    def split(self) -> int:
        return len(self.declared.baseline)

    @property
    def given(self) -> tuple[Sequence[Run], Sequence[Run]]:
        return self.declared.runs[: self.split], self.declared.runs[self.split :]

    @property
    def counted(self) -> list[list[Run]]:
        return [[self.declared.runs[row] for row in rows] for rows in self.rows]

    @cached_property
    def values(self) -> list[Floats]:
        """For each arm, (counted runs, points). A view where possible: a copy would double the memory."""
        values = self.curves.values
        return [
            values[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] + 1 == len(rows) else values[rows]
            for rows in self.rows
        ]

    @cached_property
    def delta(self) -> Floats:
        return self.values[1].mean(axis=0) - self.values[0].mean(axis=0)

    @property
    def are_equal(self) -> bool:
        ours, theirs = self.labels[: self.split], self.labels[self.split :]
        return ours == theirs if self.declared.paired else set(ours) == set(theirs)

    @property
    def floors(self) -> dict[str, Noise]:
        return dict(self.declared.floor.noise) if self.declared.floor else {}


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

    evidence, scale = _numbers(arms, reruns_differ)
    guards, lacking, found = _guards(arms, evidence)
    blow_ups, blown_up = lone_blow_ups(curves, runs, split) if not margin.absolute else ([], [])
    caveats = (
        *_of_the_runs(arms, evidence),
        *_of_the_numbers(arms, evidence),
        *_of_the_guards(guards, lacking),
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


def _numbers(arms: Arms, reruns_differ: bool) -> tuple[Evidence, PublicScale | None]:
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
    return _with_ending(arms, evidence), scale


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


def _with_ending(arms: Arms, evidence: Evidence) -> Evidence:
    declared, curves = arms.declared, arms.curves
    ours, theirs = arms.values
    gap = final_gap(curves, ours, theirs, declared.margin, paired=declared.paired, gross=_unknown_noise(arms))
    if evidence.noise_from in ("replicates", "floor") or declared.floor:
        return replace(evidence, final_gap=gap)
    is_twins = evidence.noise_from == "scatter"
    # Reruns that gave one curve leave nothing to luck.
    is_repeated = len(declared.runs) > 2 and not is_twins
    tolerated = declared.margin.limits[1] if is_repeated else _unknown_noise(arms)
    if not curves.at_end:
        gap = final_gap_of_one_pair(
            curves, arms.delta, declared.margin.limits[1] if is_twins else tolerated, twins=is_twins
        )
    return replace(evidence, final_gap=gap, tolerated=tolerated)


def _unknown_noise(arms: Arms) -> float:
    """Return the largest gap that may be luck in a recipe whose own noise is unknown."""
    declared, limit = arms.declared, arms.declared.margin.limits[1]
    if declared.margin.absolute or not declared.lower_is_better:
        return limit
    return max(limit, cautious_gap(declared.runs[0].kind, at_end=declared.window.at_end))


def _guards(arms: Arms, evidence: Evidence) -> tuple[tuple[Guard, ...], dict[str, str], list[str]]:
    """Compare the guards. Also return why each of those that some runs lack is missing, and all found."""
    declared, curves = arms.declared, arms.curves
    runs, names = declared.runs, [run.name for run in declared.runs]
    levels, lacking = guard_levels(runs, curves)
    # A run whose loss repeats another's can still have norms of its own.
    own = {
        (arms.labels[row], *(level[row] for level in levels.values())): row
        for row in range(arms.split, len(runs))
    }
    rows = arms.rows if declared.paired else [arms.rows[0], sorted(own.values())]
    floors = {} if evidence.window.floor_dropped else arms.floors
    guards = compare_guards(levels, rows, names, paired=declared.paired, floors=floors)
    if not declared.early_look:
        late, lost = guard_levels(runs, curves, curves.last_tenth)
        guards = with_late_moves(guards, compare_guards(late, rows, names, paired=declared.paired, floors={}))
        if curves.window.end >= curves.last_tenth.end:
            lacking |= {name: why for name, why in lost.items() if name in levels}
    return guards, lacking, list(levels)


def _of_the_runs(arms: Arms, evidence: Evidence) -> Iterator[Caveat]:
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


def _of_the_numbers(arms: Arms, evidence: Evidence) -> Iterator[Caveat]:
    declared, curves, margin, paired = arms.declared, arms.curves, arms.declared.margin, arms.declared.paired
    if arms.are_equal and not any(run.validation for run in declared.runs):
        return
    unknown = _unknown_noise(arms)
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
    yield from worse_validation(arms.counted, declared.window, margin, paired=paired, unknown_noise=unknown)


def _of_the_guards(guards: Sequence[Guard], lacking: dict[str, str]) -> Iterator[Caveat]:
    yield from (Caveat("guard_moved", f"the guard {guard.name} moved") for guard in guards if guard.fails)
    for name, why in lacking.items():
        yield Caveat(
            "guard_missing", f"the guard {name} was not compared: {why} (--skip-guard {name} goes without it)"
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
