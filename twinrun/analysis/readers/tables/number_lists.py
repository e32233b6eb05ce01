"""Pasted lists of losses: one number a line, or all on one line as in `old = [7.9, 7.2, 6.8]`."""

import itertools
import re

import numpy as np

from twinrun.analysis.curves.run import kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.files import LogFile
from twinrun.analysis.readers.log import NUMBERED, RUN_LIMIT, UNNAMED, Log, Series
from twinrun.analysis.readers.log_format import LogFormat
from twinrun.analysis.readers.tables import cells
from twinrun.analysis.readers.tables.run_columns import is_logged_beside_a_loss

_NUMBER = r"[-+]?(?:\d++\.?+\d*+|\.\d++)(?:e[-+]?\d++)?+|[-+]?(?:nan|inf)"
_HEAD = re.compile(
    r"(?:\s*+(?:```|#)[^\n]*+\n)*+\s*+(?:\"?(?!nan\b|inf\b)([A-Za-z_][\w /-]*)\"? *(?:[:=]|\n)\s*+)?",
    re.IGNORECASE,
)
_WRAPPING = re.compile(r"(?:np\.float\d+|array|tensor)\(|, (?:dtype|device|grad_fn)=[^,)]*+|[)\"]|```")
_LIST = re.compile(rf"\[?\s*+(?:(?:{_NUMBER})(?:[\s,;]++|$|(?=\])))++\]?\s*+", re.IGNORECASE)
_DECIMAL_COMMAS = re.compile(r"(?:-?\d++(?:,\d++)?+\s*?(?:\n\s*+|$))++")
_NEXT_LIST = re.compile(r"(?<=[])])[ \t\r,]*+\n(?=\s*+\"?[A-Za-z_][\w /-]*+\"? *+[:=])")
_LOOKED_AT = 2**14


def _read(file: LogFile, start: str, metric: str | None, _: str | None) -> list[Log] | None:
    sample = start if len(start) < _LOOKED_AT else re.sub(r"[^\s,]*$", "", start[:_LOOKED_AT])
    if not _as_list(_NEXT_LIST.split(sample, maxsplit=1)[0]):
        return None
    parts = _NEXT_LIST.split(file.document(), maxsplit=RUN_LIMIT - 1)
    lists = dict(filter(None, map(_as_list, parts)))
    if len(lists) < len(parts):
        return None
    chosen = (
        (names.candidates(list(lists), metric) if metric else [])
        or [name for name in lists if _could_be_a_run(name)]
        or [name for name in lists if kind_of(name) != "other"]
    )
    return [_as_log(name, lists[name], metric, len(chosen)) for name in chosen] or None


def _could_be_a_run(name: str) -> bool:
    """Tell whether a list may hold a training loss. Beside `loss`, `new` and `loss_new` may well."""
    kind = kind_of(name)
    if kind == "other":
        return not is_logged_beside_a_loss(name)
    return kind == "training_loss" and not names.is_side_loss(name)


def _as_log(name: str, text: str, metric: str | None, runs_in_file: int) -> Log:
    values = np.fromiter(
        (float(number[0]) for number in re.finditer(_NUMBER, text, re.IGNORECASE)), np.float64
    )
    is_named = kind_of(name) != "other" or names.is_other_metric(name)
    held = name if is_named else metric or "loss"
    if runs_in_file > 1 and kind_of(name) == "training_loss":
        held = "loss"  # `loss_old` and `loss_new` name two runs of one metric.
    log = Log(format="list of numbers", series={held: Series(np.arange(1.0, values.size + 1), values)})
    log.name, log.default_metric, log.runs_in_file = name if runs_in_file > 1 else "", held, runs_in_file
    log.warnings = [NUMBERED] + ([] if is_named or metric else [UNNAMED])
    return log


def _as_list(text: str) -> tuple[str, str] | None:
    """Return the list's name and its numbers, or None for other text, such as rows of a step and a loss."""
    head = _HEAD.match(text)
    assert head is not None
    body = _WRAPPING.sub("", text[head.end() :]).strip()
    lines = list(itertools.islice(filter(str.strip, body[:_LOOKED_AT].split("\n")), 100))
    if _DECIMAL_COMMAS.fullmatch(body) and "," in body:
        # `7,9134` could also be step 7 with a loss of 9134, but then the first numbers would rise.
        wholes = [int(line.partition(",")[0][:20]) for line in lines]
        if all(earlier < later for earlier, later in itertools.pairwise(wholes)):
            return None
        body = body.replace(",", ".")
    elif (
        not body.startswith("[")
        and len(lines) > 1
        and not all(cells.is_plain_number(line.strip(" ,;\t")) for line in lines[:-1])
    ):
        return None
    is_list = (
        _LIST.fullmatch(body)
        and "." in body
        and len(re.findall(_NUMBER, body[:_LOOKED_AT], re.IGNORECASE)) > 2
    )
    return ((head[1] or "").strip(), body) if is_list else None


FORMAT = LogFormat("lists of numbers", document=_read)
