"""Tables: plain CSV, the exports of Lightning, TensorBoard and W&B, and bare `step loss` pairs."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from twinrun.analysis.readers import names
from twinrun.analysis.readers.files import CUT_OFF, LogFile
from twinrun.analysis.readers.log import UNNAMED, Log
from twinrun.analysis.readers.log_format import LogFormat
from twinrun.analysis.readers.tables import cells, records, run_columns
from twinrun.errors import InputError

_DELIMITERS = (",", "\t", ";", "|", " ")
_HEADER_WITHIN = 50
_TENSORBOARD_HEADER = {"wall time", "step", "value"}
_BARE_NAME = re.compile(r"[\w./()-]+")
_COMMENT = re.compile(r"```|#(?![A-Z/0]+[!?]$|N/A$)")  # But not a spreadsheet's #DIV/0!
_TENSORBOARD_FILE = re.compile(r"(?:^|[-_])tag-(.+?)(?: \(\d+\))?\.csv", re.IGNORECASE)
_TENSORBOARD_KEEPS = 1000
_WANDB_KEEPS = 500
_MOST_CELLS_A_CHARACTER = 2
_HARMLESS_DECIMALS = 6


@dataclass(frozen=True)
class TableShape:
    delimiter: str
    header: list[str] | None
    """None for bare pairs."""
    skipped_lines: int


def _find_shape(start: str) -> TableShape | None:
    """Look for a header that names an axis, below any title."""
    lines = start.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    filled = [line for line in lines if line.strip() and not line.startswith("#")]
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            header = [name.strip("# ") for name in _split(line, delimiter)]
            if (
                sum(map(bool, header)) < 2
                or not records.find_axis(header)
                or any(map(cells.is_number, header))
            ):
                continue
            if delimiter == " " and not all(map(_BARE_NAME.fullmatch, filter(None, header))):
                continue
            below = (_split(each, delimiter) for each in lines[number + 1 :])
            data = next((row for row in below if any(map(cells.is_number, row))), None)
            fits = delimiter != " " if data is None else len(data) == len(header) or delimiter != " "
            if fits and not _has_header(lines[number + 1 :], delimiter):
                return TableShape(delimiter, header, number + 1)
    for delimiter in _DELIMITERS:
        pairs = [_split(line, delimiter) for line in filled[: max(len(filled) - 1, 1)]]
        if pairs and all(
            len(pair) == 2 and pair[0].isdecimal() and cells.is_number(pair[1]) for pair in pairs
        ):
            return TableShape(delimiter, None, 0)
    return None


def _has_header(lines: list[str], delimiter: str) -> bool:
    """Whether another header comes before the data, so that the line above was a title."""
    for line in lines:
        row = _split(line, delimiter)
        if any(map(cells.is_number, row)):
            return False
        if any(records.find_axis(_split(line, each)) for each in _DELIMITERS[:-1] if each in line):
            return True
    return False


def _read(file: LogFile, start: str, metric: str | None, column: str | None) -> list[Log] | None:
    """`column` is one that the user has named as a run."""
    if not (shape := _find_shape(start)):
        return None
    label = str(file.path)
    header, warnings = shape.header, []
    spelled = {names.plain(name) for name in header or []}
    # With a column of metric names, the values are of several metrics.
    from_tensorboard = spelled >= _TENSORBOARD_HEADER and not spelled & {"tag", "metric", "key"}
    if header is None or from_tensorboard:
        tag = _TENSORBOARD_FILE.search(file.path.name) if from_tensorboard else None
        unnamed = tag[1] if tag else metric or "loss"
        if tag is None and metric is None:
            warnings.append(UNNAMED)
        header = [unnamed if names.plain(name) == "value" else name for name in header or ["step", "value"]]
    if repeated := [
        a
        for a, b in itertools.pairwise(sorted(map(str.lower, header)))
        if a == b and names.is_wanted(a, metric)
    ]:
        raise InputError(f"{label} has two columns named {repeated[0]!r}. Rename or delete one.")

    rows = _rows(file.document(), shape, len(header), label, warnings)
    if (
        any(name.endswith("__MIN") for name in header)
        or sum(" - " in name for name in header) == len(header) - 1
    ):
        logs = _read_wandb_export(header, list(rows), metric, label)
    else:
        logs = []
        if column in header or run_columns.could_be_runs(header, metric):
            listed = list(rows)
            logs, rows = run_columns.read(header, listed, metric, label, column), iter(listed)
        lowered = [name.lower() for name in header]
        named = ((line, lowered, row) for line, row in rows)
        try:
            logs = logs or records.read(named, metric, label=label, format="table")
        except InputError as error:
            if not run_columns.could_be_runs(header, metric):
                raise
            raise InputError(f"{error} If a column is a run, give it as '{label}#COLUMN'.") from None
    for log in logs:
        log.warnings += warnings
        if from_tensorboard and any(each.steps.size == _TENSORBOARD_KEEPS for each in log.series.values()):
            log.warnings.append(
                "TensorBoard exports a sample of 1,000 points. The event files have them all."
            )
    return logs


def _read_wandb_export(
    header: list[str], rows: list[tuple[int, list[str]]], metric: str | None, label: str
) -> list[Log]:
    """Columns are `<run> - <metric>`, and a run's cells are empty where only others have a point."""
    places = {name: place for place, name in enumerate(header)}
    runs: dict[str, dict[str, int]] = {}
    for name, place in places.items():
        run, separator, column = name.rpartition(" - ")
        if separator and not column.upper().endswith(("__MIN", "__MAX")) and column != "_step":
            runs.setdefault(run, {})[column.lower()] = place
    axis = {name: place for name, place in places.items() if " - " not in name}
    logs = []
    for run, own_columns in runs.items():
        own = [
            records.as_row(
                line, {name: row[at] for name, at in (own_columns | axis).items() if row[at].strip()}
            )
            for line, row in rows
        ]
        [log] = records.read(own, metric, label=f"{label} ({run!r})", format="W&B", split_runs=False)
        log.name = run
        twins = [
            (place, places[twin])
            for place in own_columns.values()
            if (twin := f"{header[place]}__MIN") in places
        ]
        advice = "Read wandb://ENTITY/PROJECT/RUN for every point of every run."
        if any(row[place] != row[twin] for _, row in rows for place, twin in twins):
            log.warnings.append(f"W&B smoothed or averaged these points, over steps or runs. {advice}")
        elif any(_looks_sampled(each.steps.tolist()) for each in log.series.values()):
            log.warnings.append(f"The steps are uneven, so W&B may have exported only a sample. {advice}")
        logs.append(log)
    if not logs:
        raise InputError(f"{label} has only __MIN and __MAX columns. Export the metric itself.")
    return logs


def _looks_sampled(steps: list[float]) -> bool:
    return len(steps) >= _WANDB_KEEPS and len({b - a for a, b in itertools.pairwise(steps)}) > 3


def _rows(
    text: str, shape: TableShape, width: int, label: str, warnings: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """The rows of data with their line numbers, each as wide as the header."""
    whole, _, last = text.rpartition("\n")
    if last.strip() and _is_cut_off(last, whole[-100_000:].split("\n")[1:], shape.delimiter, width):
        warnings.append(CUT_OFF)
        text = whole
    if width * text.count("\n") > _MOST_CELLS_A_CHARACTER * len(text) + 10**6:
        raise InputError(f"{label} is no table: its header has {width} columns, and its rows far fewer.")
    lines = itertools.islice(io.StringIO(text), shape.skipped_lines, None)
    if shape.delimiter == " ":
        reader = csv.reader((line.strip() for line in lines), delimiter=" ", skipinitialspace=True)
    else:
        reader = csv.reader(lines, delimiter=shape.delimiter, skipinitialspace=True)
    try:
        for row in reader:
            line = shape.skipped_lines + reader.line_num
            # Joined files repeat their header, and a Markdown table has a rule.
            if not "".join(row).strip(" -:") or _COMMENT.match(row[0]) or row == shape.header:
                continue
            if len(row) > width and "".join(row[width:]).strip():
                raise InputError(
                    f"{label}, line {line}: the row has {len(row)} cells and the header {width}. "
                    "If its numbers have decimal commas, save the table with semicolons or decimal points."
                )
            yield line, row if len(row) == width else row[:width] + [""] * (width - len(row))
    except csv.Error as error:
        line = shape.skipped_lines + reader.line_num
        raise InputError(f"{label}, line {line}: {error}. Look for a quote that is not closed.") from None


def _is_cut_off(last: str, before: list[str], delimiter: str, width: int) -> bool:
    """Many whole files lack a final newline too, so ask whether the row is shorter than those above."""
    row = _split(last, delimiter)
    if last.count('"') % 2 or len(row) < width:
        return True
    above = [each[-1] for line in before if len(each := _split(line, delimiter)) == len(row)]
    if last.endswith('"') or not above:
        return False
    if not cells.is_number(row[-1]):
        return all(map(cells.is_number, above))
    if all("e" in each.lower() for each in above):
        return row[-1][-1].isdigit() and len(row[-1].lstrip("-")) < min(
            len(each.lstrip("-")) for each in above
        )
    fewest = min(_HARMLESS_DECIMALS, *map(_decimals, above))
    return len(above) > 3 and row[-1][-1] in "0123456789." and _decimals(row[-1]) < fewest


def _decimals(cell: str) -> int:
    return len(cell.replace(",", ".").partition(".")[2])


def _split(line: str, delimiter: str) -> list[str]:
    try:
        row = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in row]


FORMAT = LogFormat(
    "CSV with `step` and `loss` columns (also W&B, TensorBoard and Lightning exports)", document=_read
)
