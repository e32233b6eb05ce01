"""Tables that hold one run in each column."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from twinrun.analysis.curves.run import Floats, kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.log import RUN_LIMIT, UNNAMED, Log
from twinrun.analysis.readers.tables import records
from twinrun.analysis.readers.tables.table import Batch, RunTable, as_log, find_axis

_DERIVED_COLUMN = re.compile(
    r"(?i)[%\u0394\u03b4]|(?<![a-z])(diff\w*|delta|err\w*|gap|ratio|abs|rel\w*|mean|avg|average|median|std\w*|"
    r"min|max|total|sum|unnamed|index)(?![a-z])"
)
# Parts and smoothings of one run's loss are as close to each other as two runs are.
_LOSS_COMPONENT = re.compile(
    r"\b(ce|lm|nll|main|smooth\w*|ema|raw|running|step|epoch|batch|token|reg|kl|g|d)\b"
)
_FIRST_LOSS_RATIO = {False: 1.5, True: 1.05}
"""By whether the columns are called losses: then they may well be two losses of one run."""


def read(
    header: Sequence[str],
    batches: Iterable[Batch],
    metric: str | None,
    label: str,
    column: str | None,
) -> list[Log]:
    """Read each column as a run, if the columns look like runs or the user has named one as a run."""
    axis = find_axis(header)
    assert axis is not None
    chosen = [column] if column and column in header else _run_columns(header, metric)
    table = RunTable({axis[1], *chosen}.__contains__, ((lines, header, rows) for lines, _, rows in batches))
    chosen = [name for name in chosen if name in table.columns and table.columns[name].has_number]
    called_loss = any(kind_of(name) != "other" for name in chosen)
    held_out = any(kind_of(name) == "validation_loss" for name in chosen)
    unnamed = metric or ("validation loss" if held_out else "loss")
    logs = []
    for name in chosen:
        # A run's cells are empty where only others have a point.
        renamed = table.renamed({axis[1].lower(): axis[1], unnamed: name})
        log = as_log(renamed, "", unnamed, f"{label} ({name!r})", "table")
        log.name, log.default_metric = name, unnamed
        log.warnings += [] if metric or called_loss else [UNNAMED]
        logs.append(log)
    if column in header:
        return logs
    if len(logs) < 2 or not _are_alike([log.series[unnamed].values for log in logs], called_loss):
        return []
    for log in logs:
        log.warnings.append("Each column of the table is taken for a run.")
    return logs


def could_be_runs(header: Sequence[str], metric: str | None) -> bool:
    return 1 < len(_run_columns(header, metric)) <= RUN_LIMIT


def is_logged_beside_a_loss(name: str) -> bool:
    """Tell whether the name is of an axis, a count, a guard or another metric, and so of no run."""
    return bool(find_axis([name])) or names.is_companion(name) or names.is_other_metric(name)


def _run_columns(header: Sequence[str], metric: str | None) -> list[str]:
    if any(names.plain(name) in records.RUN_NAMES for name in header):
        return []
    others = [name for name in header if name and not is_logged_beside_a_loss(name)]
    if metric and any(names.plain(name) == names.plain(metric) for name in header):
        return []
    if losses := [name for name in others if kind_of(name) != "other"]:
        others = names.candidates(losses, metric)
        if any(_LOSS_COMPONENT.search(names.plain(name).replace("lm loss", "")) for name in others) or any(
            _DERIVED_COLUMN.search(name) and re.search("(?i)total|sum|avg", name) for name in others
        ):
            return []
    return [name for name in others if not _DERIVED_COLUMN.search(name)]


def _are_alike(curves: Sequence[Floats], called_loss: bool) -> bool:
    """Tell whether curves start at about the same loss and fall, as runs of one recipe do."""
    firsts = np.array([curve[0] for curve in curves if np.isfinite(curve[0])])
    falls = any((curve[1:] < curve[0]).any() for curve in curves)
    return bool(
        falls
        and firsts.size
        and firsts.min() > 0
        and firsts.max() <= _FIRST_LOSS_RATIO[called_loss] * firsts.min()
    )
