"""Read the other metrics of two logs, so that a comparison can list those that moved."""

from collections.abc import Sequence

from twinrun.analysis.curves.run import Run, kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.arms import read_arms
from twinrun.analysis.readers.locations import bytes_at, read_logs
from twinrun.errors import InputError

# A reader keeps one metric, so each further one costs a pass over both logs.
_MOST_BYTES, _MOST_METRICS = 32 * 2**20, 40
_MOST_NAMED = 5


def read_other_metrics(
    arms: Sequence[Sequence[str]], asked: str | None, compared: str, *, pattern: str | None, stitch: bool
) -> tuple[list[tuple[Run, Run]], list[str]]:
    """Return both runs of each metric that both logs hold, and a note if some were not read.

    `asked` is the metric as the user named it, and `compared` as the logs do.
    """
    sizes = [bytes_at(location) for arm in arms for location in arm]
    total = sum(_MOST_BYTES if size is None else size for size in sizes)
    passes = min(_MOST_BYTES // max(1, total), _MOST_METRICS + 1)
    if passes < 2:
        return [], [
            "Other metrics were not read, since the logs are large or remote. Name them with --metric."
        ]
    ours, theirs = (
        [name for log in read_logs(arm, asked, pattern) for name in log.choices()] for arm in arms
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
            [baseline], [candidate] = read_arms(arms, [metric], pattern=pattern, stitch=stitch)
            pairs.append((baseline[0], candidate[0]))
        except InputError:
            unread.append(metric)
    more = f" and {len(unread) - _MOST_NAMED} more" if len(unread) > _MOST_NAMED else ""
    listed = ", ".join(unread[:_MOST_NAMED]) + more
    return pairs, [f"Not read among the other metrics: {listed}. Name one with --metric."] if unread else []
