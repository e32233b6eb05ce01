"""Chooses the runs among the parts of one file, such as a notebook's outputs or several tables."""

from collections.abc import Callable, Iterable, Sequence

from twinrun.analysis.readers.log import RUN_LIMIT, Log, NoCurveError, NoLossError
from twinrun.errors import InputError

Reader = Callable[[str | None], list[Log]]
"""Reads one part, given the metric."""


def curves(readers: Iterable[Reader], metric: str | None, label: str) -> list[Log]:
    """Return the logs of the parts that hold a curve. A part that is ambiguous or damaged is an error.

    A run keeps its number whatever the metric, so a part with a training loss counts even if it lacks that.
    """
    parts: list[list[Log]] = []
    reasons: list[NoCurveError] = []
    for read in readers:
        for asked in dict.fromkeys([metric, None]):
            try:
                if logs := read(asked):
                    parts.append(logs)
                    break
            except NoCurveError as error:
                reasons.append(error)
        if len(parts) > RUN_LIMIT:
            raise InputError(f"{label} has more than the limit of {RUN_LIMIT} runs.")
    with_metric = [logs for logs in parts if any(log.candidates(metric) for log in logs)]
    if not parts or (reasons and not with_metric):
        no_curve = NoCurveError(f"{label} holds no output or table with a curve of a loss.")
        raise next((error for error in reasons if not isinstance(error, NoLossError)), no_curve)
    best = _most_like_training(parts)
    if with_metric and not any(log.candidates(metric) for log in best):
        return _most_like_training(with_metric)
    return best


def _most_like_training(parts: Sequence[list[Log]]) -> list[Log]:
    """Prefer a curve to a single result, and training to evaluation."""

    def rank(log: Log) -> tuple[bool, bool]:
        points = max((series.steps.size for series in log.series.values()), default=0)
        return points > 1, bool(log.training_loss_names())

    ranks = [max(map(rank, logs)) for logs in parts]
    return [
        log for logs, part_ranks in zip(parts, ranks, strict=True) if part_ranks == max(ranks) for log in logs
    ]
