"""What may count as a replicate."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from twinrun.analysis.curves.run import Run
from twinrun.analysis.curves.scaled import Curves
from twinrun.errors import InputError

# Words by which trainers' names for the same loss differ.
_SYNONYMS = {
    "train": "",
    "training": "",
    "lm": "",
    "valid": "val",
    "validation": "val",
    "eval": "val",
    "losses": "loss",
}


def as_runs(runs: Sequence[Run], label: str) -> list[Run]:
    if not isinstance(runs, Sequence) or not runs or not all(isinstance(run, Run) for run in runs):
        raise InputError(
            f"{label} must be a list of one or more runs, from twinrun.read or twinrun.Run.from_arrays."
        )
    return list(runs)


def identity(run: Run) -> str | Run:
    return run.location or run


def refuse_repeats(runs: Sequence[Run]) -> None:
    seen = set()
    for run in runs:
        if identity(run) in seen:
            raise InputError(f"Run {run.name!r} is given twice. Give each run once, in one arm or set.")
        seen.add(identity(run))


def with_distinct_names(baseline: list[Run], candidate: list[Run]) -> tuple[list[Run], list[Run]]:
    """Add the arm to each run's name that both arms have.

    Both arms often hold a `train.log`, and a message must say which one it means.
    """
    shared = {run.name for run in baseline} & {run.name for run in candidate}

    def renamed(runs: list[Run], arm: str) -> list[Run]:
        return [
            dataclasses.replace(run, name=f"{run.name} ({arm})") if run.name in shared else run
            for run in runs
        ]

    return renamed(baseline, "baseline"), renamed(candidate, "candidate")


def implied_name(arm: Sequence[Run]) -> str | None:
    """Name an arm after its only run, its runs' name less their number, or the folder that holds them."""
    if len(arm) == 1:
        return arm[0].name
    stems = {re.sub(r"[\W_]*\d*$", "", PurePath(run.name).stem) for run in arm}
    stem = stems.pop() if len(stems) == 1 else ""
    folders = {PurePath(run.location or "").parent for run in arm}
    folder = folders.pop().name if len(folders) == 1 else ""
    return (
        "/".join(filter(None, [folder if PurePath(arm[0].name).parent.name or not stem else "", stem]))
        or None
    )


def same_metric(first: str, second: str) -> bool:
    def words(metric: str) -> set[str]:
        return {_SYNONYMS.get(word, word) for word in re.split(r"[\s_/.-]+", metric.lower())} - {""}

    return words(first) == words(second)


def check_metrics(runs: Sequence[Run]) -> list[str]:
    """Refuse mixed metrics; warn of one loss under two names."""
    first, warnings = runs[0], []
    for run in runs:
        pair = f"Run {first.name!r} holds {first.metric!r} and run {run.name!r} holds {run.metric!r}"
        if run.kind != first.kind or not same_metric(run.metric, first.metric):
            raise InputError(f"{pair}, which are different metrics. Choose one that all have with --metric.")
        if run.metric != first.metric:
            warnings.append(f"{pair}. They were taken to be one metric; check that they are.")
    return warnings[:1]


def first_with_equal_curve(runs: Sequence[Run], curves: Curves) -> list[int]:
    """Index, for each run, the first whose curve equals it. Two final values alone can tie by chance."""
    rows = [run.values for run in runs] if curves.at_end else list(curves.values)
    probes = [row[:: 1 + row.size // 256].tolist() for row in rows]
    return [
        next(j for j in range(i + 1) if j == i or (probes[j] == probes[i] and np.array_equal(rows[j], row)))
        for i, row in enumerate(rows)
    ]


def half_repeated_pair(runs: Sequence[Run], labels: Sequence[int]) -> str | None:
    """Name a pair that is left out because one of its runs repeats an earlier one, while the other is new.

    The new run might have shown a difference, so the arms cannot then be called equivalent.
    """
    split = len(runs) // 2
    pairs = list(zip(labels[:split], labels[split:], strict=True))
    for row, (ours, theirs) in enumerate(pairs):
        earlier = pairs[:row]
        if (ours, theirs) not in earlier and any(ours == a or theirs == b for a, b in earlier):
            return f"the pair of {runs[row].name!r} and {runs[split + row].name!r} was left out"
    return None


def distinct(
    runs: Sequence[Run], labels: Sequence[int], groups: Sequence[range], *, paired: bool
) -> tuple[list[list[int]], list[str]]:
    """Return each group's rows without repeated curves, and warnings. A pair goes if either run repeats."""
    warnings, repeated = [], set()
    for group in groups:
        firsts: dict[int, int] = {}
        for row in group:
            first = firsts.setdefault(labels[row], row)
            if first != row:
                repeated |= {other[row - group.start] for other in groups} if paired else {row}
                warnings.append(
                    f"Runs {runs[first].name!r} and {runs[row].name!r} have equal curves, so "
                    f"{'their pairs count as one pair' if paired else 'they count as one run'}."
                )
    return [[row for row in group if row not in repeated] for group in groups], warnings
