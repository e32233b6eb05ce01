"""Read the other metrics of two logs, to list those that moved."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from twinrun.analysis.curves.run import Run, kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.formats import read_logs
from twinrun.cli._sources import read_arm
from twinrun.errors import InputError

# A reader keeps one metric, so each further one costs a pass over both logs.
_MOST_BYTES, _MOST_METRICS = 32 * 2**20, 40


def read_other_metrics(
    arms: Sequence[Sequence[str]], asked: str | None, compared: str, arguments: argparse.Namespace
) -> tuple[list[tuple[Run, Run]], list[str]]:
    """Both runs of each metric that both logs hold, and a note if some were not read."""
    passes = min(
        _MOST_BYTES // max(1, sum(_size(source) for arm in arms for source in arm)), _MOST_METRICS + 1
    )
    if passes < 2:
        return [], [
            "Other metrics were not read, since the logs are large or remote. Name them with --metric."
        ]
    ours, theirs = (
        [name for log in read_logs(arm, asked, arguments.pattern) for name in log.choices()] for arm in arms
    )
    shared = [
        name
        for name in dict.fromkeys(ours)
        if name in theirs and name != compared and names.plain(name) not in names.STEP_NAMES
    ]
    shared.sort(key=lambda name: kind_of(name) == "other")
    pairs, unread = [], shared[passes - 1 :]
    for metric in shared[: passes - 1]:
        try:
            baseline, candidate = (read_metric(arm, metric, arguments)[0] for arm in arms)
            pairs.append((baseline, candidate))
        except InputError:
            unread.append(metric)
    listed = ", ".join(unread[:5]) + (f" and {len(unread) - 5} more" if len(unread) > 5 else "")
    return pairs, [f"Not read among the other metrics: {listed}. Name one with --metric."] if unread else []


def read_metric(sources: Sequence[str], metric: str | None, arguments: argparse.Namespace) -> list[Run]:
    return read_arm(sources, argparse.Namespace(**vars(arguments) | {"metric": metric}))


def _size(source: str) -> int:
    path = Path(source if Path(source).exists() else source.rpartition("#")[0] or source)
    if path.is_dir():
        logs = (*path.glob("metrics-*.jsonl"), *path.rglob("*tfevents*"))
        return sum(each.stat().st_size for each in logs)
    return path.stat().st_size * (10 if path.suffix == ".gz" else 1) if path.exists() else _MOST_BYTES
