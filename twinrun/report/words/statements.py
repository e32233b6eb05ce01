"""What a result says, in words. The terminal and both reports share these, so they cannot disagree."""

import math
from collections.abc import Iterator, Sequence

from twinrun.formats import tensor_names
from twinrun.formats.diff import Diff
from twinrun.formats.results import (
    ROLES,
    ComparisonResult,
    GuardResult,
    LagResult,
    LastTenth,
    Role,
    StepTimeResult,
)
from twinrun.wording import amount, between, count, place, plural

_MOST_TENSORS = 3
_SIGNS = {"blow_up": "it blew up", "validation_worse": "validation is worse", "too_good": "it is too good"}
_NOISE_FROM = {
    "replicates": "the replicates",
    "floor": "the floor, pooled with any replicates",
    "public": "public reruns of other recipes",
    "scatter": "these twins' own scatter: the delta ± 2 sd of its points",
}
_VARIED = {
    "rounding": "replicates differ by rounding only",
    "seed": "replicates differ by seed",
    "unknown": "what varied between replicates is not recorded",
}


def objection(c: ComparisonResult) -> str:
    """Word what speaks against the verdict, such as ", but grad_norm moved". Empty if nothing does."""
    failed = [guard.name for guard in c.guards if guard.fails]
    signs = [f"{' and '.join(failed)} moved"] if failed else []
    if lacking := c.guards_in_some_runs:
        signs.append(f"some runs lack {' and '.join(lacking)}")
    signs += dict.fromkeys(_SIGNS[caveat.kind] for caveat in c.caveats if caveat.kind in _SIGNS)
    joint = "but" if c.verdict in ("identical", "equivalent", "better") else "and"
    return f", {joint} {' and '.join(signs)}" if signs else ""


def when(c: ComparisonResult) -> str:
    """Word when an early stop came, such as " by step 10 of 100". Empty without one."""
    return f" by step {stop.step:,} of {stop.last_step:,}" if (stop := c.stopped_early) else ""


def short_objection(c: ComparisonResult) -> str:
    """Word what speaks against the verdict for a table's cell. A warning names the guard."""
    if any(guard.fails for guard in c.guards):
        return "guard moved"
    if c.guards_in_some_runs:
        return "guard missing"
    return next((_SIGNS[caveat.kind] for caveat in c.caveats if caveat.kind in _SIGNS), "")


def facts(c: ComparisonResult) -> Iterator[tuple[str, str]]:
    """Yield each measurement under its label."""
    unit, axis, window = c.unit, c.axis, c.window
    if c.delta is not None:
        yield "delta", f"{with_interval(c, unit, interval_name(c))} in {c.metric}"
    if c.noise_band and c.ci90 and c.noise_multiple is not None:
        yield "noise band", f"{between(c.noise_band, unit)}; the delta is {c.noise_multiple:.1f}x that"
        stop = c.stopped_early
        level, ci = (stop.level, stop.ci) if stop and stop.level and stop.ci else (0.1, c.ci90)
        which = "interval" if c.method == "scatter" else f"{100 * (1 - level):.6g} % interval"
        yield "margin", f"{margin(c)}; the {which} is {between(ci, unit)}"
    if c.noise_from:
        yield "noise from", _NOISE_FROM[c.noise_from]
    if scale := c.public_noise:
        extremes = f"±{scale.quietest_pct:.2g} % in the quietest, ±{scale.noisiest_pct:.2g} % in the noisiest"
        yield "public noise", f"two seeds are within ±{scale.median_pct:.2g} % in the median set, {extremes}"
    if len(c.baseline) == len(c.candidate) == 1:
        yield from _single_pair_facts(c)
    elif c.first_difference and c.first_difference.suggests:
        yield "suggests", c.first_difference.suggests
    if axis and window.ends and window.at_end:
        ends = " to ".join(dict.fromkeys(count(end, axis) for end in window.ends))
        yield "window", f"each run's last value, at {ends} {axis}"
    elif axis and window.ends:
        stretch = f"{count(window.ends[0], axis)} to {count(window.ends[1], axis)} {axis}"
        yield "window", f"{stretch} ({plural(window.points, 'point')})"
        if c.last_tenth:
            yield "last 10 %", with_interval(c.last_tenth, unit, interval_name(c))
    if final(c, "baseline") and final(c, "candidate"):
        yield "final value", ", ".join(f"{final(c, arm)} {given_name(c, arm) or arm}" for arm in ROLES)
    ours, theirs = (sum(run.counted for run in c.of(arm)) for arm in ROLES)
    yield (
        "runs",
        f"{ours} baseline, {theirs} candidate{', paired' if c.paired else ''}; {_VARIED[c.varied]}",
    )
    if c.floor and axis:
        state = "used" if c.floor.used else "not used"
        origin = "public reruns" if c.floor.public else f"{c.floor.runs} runs"
        yield "floor", f"{state} ({origin}, {c.floor.df:.3g} degrees of freedom)"
    if ways := _ways_to_settle(c):
        yield "to settle it", ways
    if axis and (lag := shown_lag(c)):
        yield "lag", _lag(lag, axis, interval_name(c))
    if axis and c.first_detectable is not None:
        yield "detectable by", place(c.first_detectable, axis)
    for guard in c.guards:
        yield guard.name, f"{with_interval(guard, '%')}: {guard.status}"
    if c.guards_not_found:
        yield "guards", _missing_guards_note(c)
    if time := c.step_time:
        seconds = f"{time.baseline_seconds * 1e3:,.1f} to {time.candidate_seconds * 1e3:,.1f} ms"
        verdict = time.verdict or f"no verdict, as {time.reason}"
        yield "step time", f"{seconds}, {with_interval(time, '%')}: {verdict}"


def _single_pair_facts(c: ComparisonResult) -> Iterator[tuple[str, str]]:
    if parting := c.first_difference:
        size = "" if parting.delta is None else f", by {amount(parting.delta, c.unit)}"
        yield "first differs", f"at {place(parting.step, c.step_unit)}{size}"
        if parting.suggests:
            yield "suggests", parting.suggests
    if (moved := c.also_moved) == []:
        yield "also moved", "no other metric that both logs hold, by 1 % or more"
    for index, movement in enumerate(moved or []):
        ours, theirs = (
            "non-finite" if value is None else f"{value:.6g}" for value in map(movement.of, ROLES)
        )
        change = "" if movement.delta_pct is None else f" ({movement.delta_pct:+.1f} %)"
        start = place(movement.first_step, c.step_unit)
        yield "" if index else "also moved", f"{movement.metric}: {ours} to {theirs}{change}, from {start}"


def given_name(c: ComparisonResult, arm: Role) -> str | None:
    """Return a launched arm's name, or the one that the command line gave or implied."""
    return c.arms.of(arm).name if c.arms else c.names.of(arm)


def final(c: ComparisonResult, arm: Role) -> str:
    """Return the mean of the arm's last values; empty where there is none."""
    value = c.final.of(arm)
    return "" if value is None else f"{value:.6g}"


def shown_lag(c: ComparisonResult) -> LagResult | None:
    """Return the lag, but only for a difference that was found."""
    return c.lag if c.verdict in ("better", "worse") else None


def with_interval(
    estimate: ComparisonResult | LastTenth | GuardResult | StepTimeResult,
    unit: str,
    name: str = "95 % interval",
) -> str:
    delta = amount(estimate.delta, unit)
    return f"{delta} ({name} {between(estimate.ci, unit)})" if estimate.ci else delta


def interval_name(c: ComparisonResult) -> str:
    """Name the interval. That of twins is a measured bound, with no stated coverage."""
    return "interval" if c.method == "scatter" else "95 % interval"


def margin(c: ComparisonResult) -> str:
    return f"±{c.margin:g}{' %' if c.unit == '%' else ''}"


def notes(c: ComparisonResult) -> Iterator[str]:
    if c.diff:
        yield _describe_recorded_diff(c.diff)
    yield from c.notes
    if c.noise_from == "scatter":
        yield "The noise is from one pair of twins' own scatter, so the verdict holds for their seed."
    if c.family_size > 1:
        yield f"Verdicts are corrected for {c.family_size} comparisons (Holm); intervals are not."
    if c.runs_needed and not c.max_runs:
        yield "Add runs once, to a number fixed now. Testing after each new run needs a declared maximum."
    if c.max_runs and c.tests:
        yield (
            f"Runs may be added up to {c.max_runs} an arm, so this look tests at "
            f"{100 * c.tests.level:.3g} %; intervals are not adjusted."
        )


def _describe_recorded_diff(diff: Diff) -> str:
    matched = "weights and batches" if any(stage.stage == "batch" for stage in diff.stages) else "weights"
    start = f"In the recorded first steps, the arms' {matched} match"
    if not diff.stage:
        return f"{start}, and no tensor differs by more than rounding would."
    names = list(tensor_names.grouped(diff.parameters))
    more = f" and {len(names) - _MOST_TENSORS} more" if len(names) > _MOST_TENSORS else ""
    pattern = f" ({diff.findings[0].signature})" if diff.findings[0].signature else ""
    return f"{start}. They first differ in the {diff.stage} of {names[0]}{pattern}" + "".join(
        [*(f", {name}" for name in names[1:_MOST_TENSORS]), more, "."]
    )


def family_notes(comparisons: Sequence[ComparisonResult]) -> list[str]:
    def basis(c: ComparisonResult) -> str:
        stretch = "at the end of each run" if c.window.at_end else f"over {c.window.text}"
        return f"{c.metric} {stretch}, margin {margin(c)}; {_VARIED[c.varied]}."

    def unguarded(c: ComparisonResult) -> list[str]:
        return [f"Guards: {_missing_guards_note(c)}."] if c.guards_not_found else []

    return grouped(comparisons, [[basis(c), *notes(c), *unguarded(c)] for c in comparisons])


def warnings(comparisons: Sequence[ComparisonResult]) -> list[str]:
    return grouped(comparisons, [c.warnings for c in comparisons])


def open_questions(comparisons: Sequence[ComparisonResult]) -> Iterator[str]:
    """Yield the reason for each `inconclusive`, `diverged` or early stop. A table of verdicts lacks it."""
    for c in comparisons:
        if c.verdict in ("inconclusive", "diverged") or c.stopped_early:
            more = f" To settle it: {ways}." if (ways := _ways_to_settle(c)) else ""
            yield f"{c.name}: {c.reason}{more}"


def grouped(comparisons: Sequence[ComparisonResult], remarks: Sequence[Sequence[str]]) -> list[str]:
    """Return each remark once, with the comparisons that it is about unless it is about all."""
    lines = []
    for remark in dict.fromkeys(remark for comparison_remarks in remarks for remark in comparison_remarks):
        names = [
            c.name
            for c, comparison_remarks in zip(comparisons, remarks, strict=True)
            if remark in comparison_remarks
        ]
        lines.append(remark if len(names) == len(comparisons) else f"{', '.join(names)}: {remark}")
    return lines


def _missing_guards_note(c: ComparisonResult) -> str:
    return f"{' and '.join(c.guards_not_found)} not found in the logs, so not checked"


def _ways_to_settle(c: ComparisonResult) -> str:
    ways = (
        [f"about {c.runs_needed:,} runs an arm, if the delta and the noise are as measured"]
        if c.runs_needed
        else []
    )
    if c.margin_settled:
        # Rounded up, so that the margin that is shown is enough.
        unit = 10.0 ** (math.floor(math.log10(c.margin_settled)) - 1)
        enough = (math.floor(c.margin_settled / unit) + 1) * unit
        ways.append(
            f"the runs in hand settle a margin of ±{enough:.3g}{' %' * (c.unit == '%')}, in the last 10 % too"
        )
    return "; ".join(ways)


def _lag(lag: LagResult, axis: str, interval: str) -> str:
    if lag.value is None:
        return f"none, as {lag.reason}"
    ends = lag.ci if lag.value > 0 else lag.ci[::-1]
    low, high = ("unbounded" if end is None else count(abs(end), axis) for end in ends)
    side = "behind" if lag.value > 0 else "ahead"
    return f"the candidate is {count(abs(lag.value), axis)} {axis} {side} ({interval} {low} to {high})"
