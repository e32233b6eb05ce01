"""Several metrics, or several candidates against one baseline, in one result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from twinrun.analysis.checks import replicates
from twinrun.analysis.comparing.comparison import Comparison
from twinrun.analysis.comparing.family import holm
from twinrun.analysis.comparing.procedure import measured
from twinrun.analysis.curves.run import Run
from twinrun.analysis.stats.floor import Floor
from twinrun.errors import InputError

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
    """Compare the arms on each metric, with the options of `measured`. `holm` corrects them as a family.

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
    # A metric such as memory is often equal in every rerun, and its runs would then count as copies.
    reruns_differ = len(metrics) > 1 and any(
        _all_differ(ours) and _all_differ(theirs) for ours, theirs in zip(baseline, candidate, strict=True)
    )
    comparisons: list[Comparison] = []
    for ours, theirs, metric, fit in zip(baseline, candidate, metrics, fits, strict=True):
        if name is not None:
            options["name"] = f"{name}: {metric}" if comparisons else name
        elif len(metrics) > 1:
            options["name"] = metric
        comparisons.append(
            measured(ours, theirs, floor=floor if fit else None, reruns_differ=reruns_differ, **options)
        )
    return comparisons


def compare_candidates(baseline: Arm, candidates: Mapping[str, Arm], **options: Any) -> list[Comparison]:
    """Compare each candidate with one baseline, with Holm's correction, and rank them by rising delta."""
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
    """Return the sort key: by delta, then the candidates that were cut short, then those that diverged."""
    if comparison.measurement is None:
        return 2, 0.0
    evidence = comparison.measurement.evidence
    return int(bool(evidence.bars)), evidence.window.delta


def _all_differ(runs: Sequence[Run]) -> bool:
    return 1 < len(runs) == len({run.values.tobytes() for run in runs})
