"""The verdict on runs that the user already has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from twinrun.analysis.checks.other_metrics import movements
from twinrun.analysis.checks.replicates import implied_name
from twinrun.analysis.comparing.comparison import Comparison
from twinrun.analysis.comparing.family import holm
from twinrun.analysis.comparing.gate import Gate, gate_of
from twinrun.analysis.comparing.result import result_of
from twinrun.analysis.comparing.several import Arm, compare_candidates, compare_metrics
from twinrun.analysis.nightly import history
from twinrun.analysis.readers.arms import read_arms
from twinrun.analysis.readers.other_metrics import read_other_metrics
from twinrun.analysis.stats.floor import Floor
from twinrun.analysis.stats.public_noise import PUBLIC
from twinrun.formats.results import Requirement, Result
from twinrun.secrets import redacted


@dataclass(frozen=True)
class CompareOutcome:
    result: Result
    gate: Gate | None
    """Whether the requirement is met, if there was one."""


def compare_logs(
    baseline: Sequence[str],
    candidates: Sequence[str] | Mapping[str, Sequence[str]],
    *,
    metrics: Sequence[str] = (),
    pattern: str | None = None,
    stitch: bool = False,
    floor: str | None = None,
    require: Requirement | None = None,
    curves: bool = True,
    **options: Any,
) -> CompareOutcome:
    """Read the logs, and judge each metric of each candidate.

    Args:
        candidates: one candidate's logs, or several candidates' under their names, to be ranked.
        metrics: the first is the primary one. With none, it is the training loss.
        floor: a floor's file, a history's folder, or `"public"`.
        curves: whether the result holds what the plots need.
        options: those of `twinrun.compare`.
    """
    asked: list[str | None] = [*metrics] or [None]
    stored = None if floor is None or floor == PUBLIC else Path(floor)
    nightly = history.load(stored) if stored and history.exists(stored) else None
    options["floor"] = Floor.load(stored) if stored and not nightly else floor

    logs = [baseline, *(candidates.values() if isinstance(candidates, Mapping) else [candidates])]
    arms = read_arms(logs, asked, pattern=pattern, stitch=stitch)
    if nightly:
        # Tonight's run is often tracked and compared, and its noise must not count twice.
        options["floor"] = nightly.floor(without=[run for arm in arms for runs in arm for run in runs])

    if isinstance(candidates, Mapping):
        comparisons = _ranked(arms[0], dict(zip(candidates, arms[1:], strict=True)), options)
    else:
        comparisons = _one_candidate(arms[0], arms[1], options)
        if len(comparisons) == 1 and len((only := comparisons[0]).runs) == 2:
            pairs, notes = read_other_metrics(logs, asked[0], only.metric, pattern=pattern, stitch=stitch)
            moved = tuple(movements(pairs)) if pairs else None
            comparisons = [replace(only, also_moved=moved, notes=only.notes + notes)]
    result = redacted(result_of(comparisons, curves=curves))
    return CompareOutcome(result, gate_of(result, require) if require else None)


def _ranked(baseline: Arm, candidates: Mapping[str, Arm], options: Mapping[str, Any]) -> list[Comparison]:
    name = implied_name(baseline[0])
    ranked = compare_candidates(baseline, candidates, **options)
    return [replace(comparison, arm_names=(name, comparison.arm_names[1])) for comparison in ranked]


def _one_candidate(baseline: Arm, candidate: Arm, options: Mapping[str, Any]) -> list[Comparison]:
    ours, theirs = implied_name(baseline[0]), implied_name(candidate[0])
    names = (None, None) if ours == theirs else (ours, theirs)
    return [
        replace(comparison, arm_names=names)
        for comparison in holm(compare_metrics(baseline, candidate, **options))
    ]
