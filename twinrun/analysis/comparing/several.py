"""Several metrics, or several candidates against one baseline, in one result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from twinrun.analysis.checks import replicates
from twinrun.analysis.comparing.comparison import Comparison
from twinrun.analysis.comparing.family import holm
from twinrun.analysis.comparing.procedure import compare
from twinrun.analysis.curves.run import Run
from twinrun.analysis.stats.floor import Floor
from twinrun.analysis.stats.verdict import Decision
from twinrun.errors import InputError
from twinrun.formats.results import Verdict

Arm = Sequence[Sequence[Run]]
"""For each metric, the arm's runs. The first metric is the primary one."""


def compare_metrics(
    baseline: Arm,
    candidate: Arm,
    *,
    name: str | None = None,
    floor: Floor | str | None = None,
    **options: Any,
) -> list[Comparison]:
    """One comparison for each metric, with the options of `compare`. `holm` corrects them as a family.

    The first is called `name`, and the others `name: metric`. The floor serves the metrics that it fits.
    """
    metrics = [runs[0].metric for runs in baseline]
    if twice := [metric for metric in metrics if metrics.count(metric) > 1]:
        raise InputError(f"The metric {twice[0]!r} is asked for twice. Give each --metric once.")
    fits = [
        replicates.same_metric(floor.metric, runs[0].metric)
        if isinstance(floor, Floor)
        else runs[0].kind != "other"
        for runs in baseline
    ]
    # If the floor fits no metric, give it to the first anyway, whose comparison refuses it with the reason.
    fits[0] |= not any(fits)
    comparisons: list[Comparison] = []
    for ours, theirs, metric, fit in zip(baseline, candidate, metrics, fits, strict=True):
        if name is not None:
            options["name"] = f"{name}: {metric}" if comparisons else name
        elif len(metrics) > 1:
            options["name"] = metric
        comparisons.append(compare(ours, theirs, floor=floor if fit else None, **options))
    reruns = any(each.measurement and each.measurement.evidence.runs > 1 for each in comparisons)
    return [_judged_without_noise(each) if reruns else each for each in comparisons]


def compare_candidates(baseline: Arm, candidates: Mapping[str, Arm], **options: Any) -> list[Comparison]:
    """Each candidate against one baseline, with Holm's correction, from the lowest delta to the highest."""
    replicates.refuse_repeats([run for arm in (baseline, *candidates.values()) for run in arm[0]])
    groups = [compare_metrics(baseline, arm, name=name, **options) for name, arm in candidates.items()]
    groups.sort(key=lambda group: _rank_key(group[0]))
    ranked = [
        replace(group[metric], rank=rank if metric == 0 else None, arm_names=(None, group[0].name))
        for metric in range(len(baseline))
        for rank, group in enumerate(groups, 1)
    ]
    return holm(ranked)


def _rank_key(comparison: Comparison) -> tuple[int, float]:
    """The sort key: by delta, then the candidates that were cut short, then those that diverged."""
    if comparison.measurement is None:
        return 2, 0.0
    evidence = comparison.measurement.evidence
    return int(bool(evidence.why_no_pass)), evidence.window.delta


def _judged_without_noise(comparison: Comparison) -> Comparison:
    """Judge a metric that is equal in every rerun, as memory often is, by the margin alone.

    Equal curves would otherwise count as copies of one run. Here another metric shows that they are not.
    """
    if comparison.lower_is_better or comparison.measurement is None:
        return comparison
    evidence, (low, high) = comparison.measurement.evidence, comparison.margin.limits
    warnings = [warning for warning in comparison.warnings if replicates.EQUAL_CURVES not in warning]
    comparison = replace(comparison, warnings=warnings)
    if evidence.window.tested or evidence.why_no_pass or low <= evidence.window.delta <= high:
        return comparison
    side: Verdict = "higher" if evidence.window.delta > 0 else "lower"
    reason = f"The candidate is {side}, and the metric does not vary between reruns."
    return replace(comparison, decision=Decision(side, reason))
