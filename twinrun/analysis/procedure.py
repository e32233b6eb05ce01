"""The whole procedure for one comparison: check, align, estimate, decide."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from twinrun.analysis import replicates
from twinrun.analysis.comparison import Comparison, Measurement, Replicate, Stretch
from twinrun.analysis.curves import Curves, Span, curves_of
from twinrun.analysis.divergence import divergences, restarts
from twinrun.analysis.estimate import Estimate
from twinrun.analysis.floor import Floor, check_fit, check_runs
from twinrun.analysis.guards import GUARDS, compare_guards, guard_levels, without_guards
from twinrun.analysis.independence import refuse_one_run
from twinrun.analysis.lag import lag_of
from twinrun.analysis.looks import FIRST_LOOK, level_of
from twinrun.analysis.onset import bins_of
from twinrun.analysis.precision import agree_closely, hidden_by_rounding
from twinrun.analysis.run import Floats, Run
from twinrun.analysis.scale import DEFAULT_MARGIN_PCT, Margin
from twinrun.analysis.settings import compare_settings
from twinrun.analysis.spikes import spike_warnings
from twinrun.analysis.step_time import compare_step_time
from twinrun.analysis.variation import Varied, check_matching, recorded, what_varied
from twinrun.analysis.verdict import Decision, Evidence, crossing_note, decide, tests_of, weigh
from twinrun.analysis.window import parse_window
from twinrun.analysis.wording import amount
from twinrun.errors import InputError


def compare(
    baseline: Sequence[Run],
    candidate: Sequence[Run],
    *,
    name: str = "candidate against baseline",
    floor: Floor | None = None,
    window: str | None = None,
    margin_pct: float = DEFAULT_MARGIN_PCT,
    margin_abs: float | None = None,
    paired: bool = False,
    varied: Varied | None = None,
    max_runs: int | None = None,
    interleaved: bool = False,
    skip_guards: Sequence[str] = (),
) -> Comparison:
    """Say whether the candidate's runs differ from the baseline's by more than run-to-run noise.

    Args:
        window: `START:END` in tokens (`4B:16.8B`), steps (`1000:5000`) or percent; the second half if None.
        margin_pct: the largest difference that counts as `equivalent`.
        margin_abs: a margin in the metric's own units. It replaces `margin_pct` and drops the logarithm.
        paired: the arms hold the same seeds in the same order.
        varied: what differs between replicates, `rounding` or `seed`. Run folders record it themselves.
        max_runs: the most runs an arm, declared beforehand, if runs are added until the answer is clear.
        interleaved: the arms' jobs ran side by side or in turn, so their step times can be compared.
        skip_guards: guards that some of the logs lack, such as `param_norm`, to be left out.

    Raises:
        InputError: the runs or the settings do not allow an answer.
    """
    baseline = replicates.as_runs(baseline, "The baseline")
    candidate = replicates.as_runs(candidate, "The candidate")
    replicates.refuse_repeats(baseline + candidate)
    identities = [replicates.identity(run) for run in baseline + candidate]
    baseline, candidate = replicates.named_apart(baseline, candidate)
    baseline, candidate = (without_guards(arm, skip_guards) for arm in (baseline, candidate))
    runs = baseline + candidate
    members = tuple(Replicate(run.name, identity) for run, identity in zip(runs, identities, strict=True))
    margin = Margin(margin_pct) if margin_abs is None else Margin(margin_abs, absolute=True)
    parsed = parse_window(window)
    level_of(max_runs)
    if max_runs is not None and max(len(baseline), len(candidate)) > max_runs:
        raise InputError(f"An arm has more runs than the declared maximum of {max_runs}.")
    warnings = [f"{run.name}: {warning}" for run in runs for warning in run.warnings]
    warnings += replicates.check_metrics(runs)
    refuse_one_run(baseline, candidate)
    refuse_one_run(candidate, baseline)
    varied = what_varied([baseline, candidate], varied)
    if floor is not None:
        warnings += check_fit(
            floor,
            metric=runs[0].metric,
            window=parsed,
            varied=varied,
            paired=paired,
            absolute=margin.absolute,
        )
    noise_kind = floor.varied if floor and varied == "unknown" else varied
    warnings += check_matching(baseline, candidate, noise_kind, paired=paired)
    settings = compare_settings([run.settings for run in baseline], [run.settings for run in candidate])
    diverged = divergences(runs)
    # One restart can be a bad node. One in every candidate run is the change, unless the baseline has it too.
    if (
        not diverged
        and len(restarts(candidate)) == len(candidate)
        and len(restarts(baseline)) < len(baseline)
    ):
        diverged = restarts(candidate)
    declared = Comparison(
        name=name,
        metric=runs[0].metric,
        warnings=[*warnings, *settings.warnings],
        decision=Decision("diverged", " ".join(map(str, diverged))),
        notes=[*_notes(runs, varied, floor), *(f"The guard {name} was skipped." for name in skip_guards)],
        baseline=members[: len(baseline)],
        candidate=members[len(baseline) :],
        window=parsed,
        margin=margin,
        paired=paired,
        varied=varied,
        lower_is_better=runs[0].kind != "other",
        runs=tuple(runs),
        floor=floor,
        max_runs=max_runs,
        settings=settings,
        divergences=tuple(diverged),
    )
    return declared if diverged else _measure(declared, baseline, candidate, interleaved, skip_guards)


def check_declaration(
    *,
    steps: int,
    tokens_per_step: float | None = None,
    metric: str = "loss",
    floor: Floor | None = None,
    window: str | None = None,
    margin_pct: float = DEFAULT_MARGIN_PCT,
    paired: bool = False,
    varied: Varied = "unknown",
    max_runs: int | None = None,
) -> None:
    """Refuse, before any training, the settings that could give no full answer on runs of this length."""
    Margin(margin_pct)
    level_of(max_runs)
    parsed = parse_window(window)
    if floor is not None:
        check_fit(floor, metric=metric, window=parsed, varied=varied, paired=paired, absolute=False)
    axis = np.arange(1.0, steps + 1)
    tokens = None if tokens_per_step is None else axis * tokens_per_step
    planned = Run.from_arrays(axis, np.ones(steps), name="planned", tokens=tokens)
    if shortfall := curves_of([planned], parsed).shortfall:
        raise InputError(f"The window {parsed.text} does not fit: {shortfall.cause}. Change it or the steps.")


def _measure(
    declared: Comparison, baseline: list[Run], candidate: list[Run], interleaved: bool, skipped: Sequence[str]
) -> Comparison:
    runs, paired, margin = baseline + candidate, declared.paired, declared.margin
    curves = curves_of(runs, declared.window, absolute=margin.absolute)
    warnings = list(curves.warnings)
    floors = declared.floor.noise if declared.floor else {}
    if declared.floor:
        warnings += check_runs(declared.floor, runs, curves)

    groups = [range(len(baseline)), range(len(baseline), len(runs))]
    labels = replicates.first_equal(curves.values)
    rows, repeats = replicates.distinct(runs, labels, groups, paired=paired)
    ours, theirs = (_rows(curves.values, arm) for arm in rows)
    evidence = weigh(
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
    if identical:
        evidence = replace(evidence, window=Estimate(0.0), last_tenth=Estimate(0.0))
    else:
        evidence = _with_bars(evidence, declared, curves, rows)
        copy = next((row for row in rows[1] if labels[row] in groups[0]), None)
        if copy is not None and not paired:
            twins = f"runs {runs[labels[copy]].name!r} and {runs[copy].name!r} have equal curves"
            evidence = replace(evidence, bars_equivalence=twins)
            warnings.append(f"The arms are not independent: {twins}. If they share a seed, declare pairs.")
        if paired and (half := replicates.half_repeated_pair(runs, labels)):
            evidence = replace(evidence, bars_equivalence=half)
        warnings += _evidence_warnings(evidence, rows)
        warnings += spike_warnings(
            curves, rows[0] + rows[1], [run.name for run in runs], evidence.window, margin
        )

    levels, lacking = guard_levels(runs, curves)
    names = [run.name for run in runs]
    has_lag = declared.lower_is_better and not identical
    measurement = Measurement(
        axis=curves.axis,
        window=_stretch(curves.window),
        last_tenth=_stretch(curves.last_tenth),
        evidence=evidence,
        guards=compare_guards(
            levels,
            # A run whose loss repeats another's can still have norms of its own.
            rows if paired else [rows[0], list(groups[1])],
            names,
            paired=paired,
            floors={} if evidence.window.floor_dropped else floors,
        ),
        guards_in_some_runs=tuple(lacking),
        guards_not_found=tuple(name for name in GUARDS if name not in (*levels, *lacking, *skipped)),
        bins=() if identical else bins_of(curves, ours, theirs, paired=paired),
        lag=lag_of(curves, ours, theirs, evidence.window) if has_lag else None,
        step_time=compare_step_time(baseline, candidate, interleaved=interleaved, emulated=_emulated(runs)),
    )
    warnings += [str(guard) for guard in measurement.guards if guard.status != "close"]
    warnings += [f"{name} was not compared: {why}." for name, why in lacking.items()]
    means, tails = curves.window.mean(curves.values), curves.last_tenth.mean(curves.values)
    parts = [
        replace(part, counted=row in rows[0] + rows[1], window_mean=means[row], last_tenth_mean=tails[row])
        for row, part in enumerate(declared.baseline + declared.candidate)
    ]
    tests = tests_of(evidence, level_of(declared.max_runs))
    return replace(
        declared,
        warnings=[*declared.warnings, *repeats, *warnings],
        decision=_identical(evidence, curves) if identical else decide(evidence, tests),
        baseline=tuple(parts[: len(baseline)]),
        candidate=tuple(parts[len(baseline) :]),
        measurement=measurement,
        tests=tests if evidence.window.tested else None,
    )


def _identical(evidence: Evidence, curves: Curves) -> Decision:
    if evidence.bars_passing:
        # `identical` passes a gate, which a run that crashed after its first steps must not.
        advice = f" {evidence.shortfall.advice}".rstrip() if evidence.shortfall else ""
        return Decision(
            "inconclusive", f"The curves are equal as far as they go, but {evidence.bars_passing}.{advice}"
        )
    if (hidden := hidden_by_rounding(curves)) > evidence.margin.limits[1]:
        size = amount(evidence.margin.shown(hidden), evidence.margin.unit)
        return Decision(
            "inconclusive",
            f"The curves are equal as printed, but so few digits could hide a difference of {size}. "
            "Log more digits, or more points.",
        )
    return Decision("identical", "The arms' curves are equal at every point.", not_worse=True)


def _with_bars(evidence: Evidence, declared: Comparison, curves: Curves, rows: list[list[int]]) -> Evidence:
    bar = None
    if not evidence.window.tested and len(declared.baseline) == len(declared.candidate) == 1:
        bar = (
            "One run against one says nothing about run-to-run noise. "
            "Train 3 runs an arm (2 at the least), or give a floor."
        )
    elif not evidence.window.tested and declared.paired:
        bar = "Every pair differs by the same amount, so the noise is unknown. Check that the seeds differ."
    elif not evidence.window.tested and declared.varied == "seed":
        bar = "The runs have different seeds and no variance, so the noise is unknown. Log more digits."
    elif not evidence.window.tested:
        bar = (
            "The reruns have no variance, so the noise is unknown. Give each pair of runs a new seed "
            "and compare them as paired, with 3 pairs or more."
        )
    elif declared.max_runs is not None and evidence.runs < FIRST_LOOK:
        bar = f"The first declared look is at {FIRST_LOOK} runs an arm."
    error = 0.0
    if curves.doubt is not None:
        ours, theirs = (curves.window.mean(curves.doubt[arm]).mean() for arm in rows)
        error = float(abs(theirs - ours))
    split = len(declared.baseline)
    agree = (
        min(split, len(declared.candidate)) > 1
        and error < declared.margin.limits[1] / 2
        and agree_closely(curves, split, declared.margin, paired=declared.paired)
    )
    return replace(evidence, bars_verdict=bar, doubt=error, agree_closely=agree)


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
    if evidence.crossing:
        warnings.append(crossing_note(evidence))
    return warnings


def _notes(runs: Sequence[Run], varied: Varied, floor: Floor | None) -> list[str]:
    notes = []
    if varied == "rounding":
        notes.append("The verdict holds for one seed: every run has the same init and data order.")
    if _emulated(runs):
        notes.append("Ranks were emulated in one process.")
    if floor and floor.sets > 1:
        notes.append("A floor from related recipes is right on average, not for each recipe.")
    return notes


def _emulated(runs: Sequence[Run]) -> bool:
    return "emulated" in recorded(runs, "twinrun.ranks")


def _rows(values: Floats, rows: list[int]) -> Floats:
    """A view where the rows are adjacent, since a copy would double the memory."""
    return values[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] + 1 == len(rows) else values[rows]


def _stretch(span: Span) -> Stretch:
    return Stretch(span.start, span.end, span.weights.size)
