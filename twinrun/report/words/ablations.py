"""What every report says of an ablation's arms, of tuning and of sizes, as plain text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from twinrun.formats.ablations import ArmCost, SizeResult, Trend, TuningResult
from twinrun.formats.results import ROLES, ComparisonResult, Result, Role
from twinrun.formats.spec import spelled_values
from twinrun.wording import amount, between, count, duration, hours, plural

_WORTH_SAYING = 1.02
_AXES = {"flops": "FLOPs", "parameter-steps": "parameters times steps"}


@dataclass(frozen=True)
class ReportSection:
    title: str
    headings: list[str]
    rows: list[list[str]]
    lines: list[str]


def sections(result: Result) -> list[ReportSection]:
    comparisons = primaries(result)
    return [
        *_tuning([c for c in comparisons if c.tuning]),
        *_arms([c for c in comparisons if c.ablation]),
        *(_trend(trend, result) for trend in result.trends),
    ]


def primaries(result: Result) -> list[ComparisonResult]:
    """Return the comparisons of the first metric. Those of further metrics have the same runs."""
    return [c for c in result.comparisons if c.metric == result.comparisons[0].metric]


def arm_name(c: ComparisonResult, role: Role) -> str:
    return c.arms.of(role).name if c.arms else role


def _tuning(comparisons: Sequence[ComparisonResult]) -> Iterator[ReportSection]:
    rows, tunings = [], [c.tuning for c in comparisons if c.tuning]
    for c, tuning in zip(comparisons, tunings, strict=True):
        assert c.tuned
        for role, arm, best in zip(ROLES, tuning.arms, (c.tuned.baseline, c.tuned.candidate), strict=True):
            added, diverged = sum(run.added for run in arm.runs), sum(run.loss is None for run in arm.runs)
            remarks = [f"{added} added"] * bool(added) + [f"{diverged} diverged"] * bool(diverged)
            rows.append(
                [
                    arm_name(c, role),
                    f"{spelled_values(best)}{', at the edge' * bool(arm.at_edge)}" if best else "not tuned",
                    f"{len(arm.runs)} ({', '.join(remarks)})" if remarks else str(len(arm.runs)),
                    f"{arm.possible_gain_pct + arm.luck_pct:.2f} %" if best and not arm.at_edge else "",
                ]
            )
    if tunings:
        yield ReportSection(
            "Tuning", ["arm", "best", "runs", "more tuning may gain"], rows, [_tuning_cost(tunings)]
        )


def _tuning_cost(tunings: Sequence[TuningResult]) -> str:
    runs = len({run.id for tuning in tunings for arm in tuning.arms for run in arm.runs})
    steps, judged = sum(tuning.steps for tuning in tunings), sum(tuning.judged_steps for tuning in tunings)
    seconds, gpu_hours = sum(t.seconds or 0 for t in tunings), sum(t.gpu_hours or 0 for t in tunings)
    spent = f" ({hours(gpu_hours)} GPU-hours)" if gpu_hours else f" ({duration(seconds)})" if seconds else ""
    return (
        f"Tuning took {plural(runs, 'run')} with {plural(steps, 'step')}{spent}, on a seed of its own. "
        f"The verdict comes from other seeds, with {plural(judged, 'step')}."
    )


def _arms(comparisons: Sequence[ComparisonResult]) -> Iterator[ReportSection]:
    rows, lines = [], []
    for c in comparisons:
        assert c.ablation
        ours, theirs = c.ablation.baseline, c.ablation.candidate
        arm_rows = ([arm_name(c, role), *_cost(c.ablation.of(role))] for role in ROLES)
        rows += [row for row in arm_rows if row not in rows]
        lines += [f"Held out: {c.ablation.held_out}."] * bool(c.ablation.held_out)
        ratios = [
            f"{other / of_baseline:.3g}x the {what}"
            for what, of_baseline, other in (
                ("parameters", ours.parameters, theirs.parameters),
                ("FLOPs", ours.flops, theirs.flops),
            )
            if of_baseline and other and max(of_baseline / other, other / of_baseline) > _WORTH_SAYING
        ]
        if ratios:
            lines.append(
                f"{arm_name(c, 'candidate')} has {' and '.join(ratios)} of {arm_name(c, 'baseline')}."
            )
    if rows:
        headings = ["arm", "loss", "parameters", "steps", "tokens", "FLOPs", "step time"]
        yield ReportSection("The arms", headings, rows, list(dict.fromkeys(lines)))


def _cost(cost: ArmCost) -> list[str]:
    return [
        f"{cost.loss:.5g}" if cost.loss else "",
        count(cost.parameters, "tokens") if cost.parameters else "unknown",
        f"{cost.steps:,}",
        count(cost.tokens, "tokens") if cost.tokens else "unknown",
        f"{cost.flops:.3g}" if cost.flops else "unknown",
        f"{cost.step_seconds:.3g} s" if cost.step_seconds else "unknown",
    ]


def _trend(trend: Trend, result: Result) -> ReportSection:
    by_name = {c.name: c for c in result.comparisons}
    rows = [
        [
            size.size,
            c.verdict,
            "" if c.delta is None else amount(c.delta),
            between(c.ci) if c.ci else "",
            _multiple(size, trend),
        ]
        for size in trend.sizes
        for c in [by_name[size.comparison]]
    ]
    lines = [trend.reason]
    if trend.ci_pct and trend.fitted_pct and trend.change_pct is not None:
        lines[0] += (
            f" The fitted delta goes from {trend.fitted_pct[0]:+.2f} % to {trend.fitted_pct[1]:+.2f} %. Its "
            f"magnitude changes by {trend.change_pct:+.2f} points (95 %: {trend.ci_pct[0]:+.2f} to "
            f"{trend.ci_pct[1]:+.2f})."
        )
    if trend.no_multiplier:
        lines.append(f"No compute multiplier. {trend.no_multiplier}")
    else:
        lines.append(
            f"The multiplier is the compute, in {_AXES[trend.axis]}, that the baseline needs to match the "
            "candidate, over the candidate's own."
        )
    lines.append(f"Nothing here holds beyond the size {trend.sizes[-1].size}.")
    title = f"Across sizes: {trend.name}" if len(result.trends) > 1 else "Across sizes"
    return ReportSection(
        title, ["size", "verdict", "delta", "95 % interval", "compute multiplier"], rows, lines
    )


def _multiple(size: SizeResult, trend: Trend) -> str:
    if size.multiplier is None:
        return "" if trend.no_multiplier else "outside the sizes"
    low, high = (f"{end:.3g}" if end else "outside" for end in size.multiplier_ci)
    return f"{size.multiplier:.3g}x ({low} to {high})"
