"""Finds the tables in a text, and streams their rows."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from twinrun.analysis.readers.files import CUT_OFF, LogFile
from twinrun.analysis.readers.tables import cells, records
from twinrun.analysis.readers.tables.table import Batch, find_axis
from twinrun.errors import InputError
from twinrun.formats.megatron_output import strip_colours
from twinrun.secrets import scrub

_DELIMITERS = (",", "\t", ";", "|", " ")
_HEADER_WITHIN = 50
_BARE_NAME = re.compile(r"[\w./()@%\x1f-]+")
_COMMENT = re.compile(r"```|#(?![A-Z/0]+[!?]$|N/A$)")  # But not a spreadsheet's #DIV/0!
_BOX = str.maketrans("\u2502\u2503\u2551", "|||")
_RULE = re.compile(r"[-:=+| \t\u2500-\u257f]*")
# Between spaces, these are one cell.
_JOINED = "\x1f"
_PHRASE = re.compile(
    r"\b(no(?= log\b)|(?:train|training|val|valid|validation|test)(?= loss| acc)) ", re.IGNORECASE
)
_ONLY_NUMBERS = re.compile(r"\W*+\d(?:[\W\d]|e|nan|inf)*+", re.IGNORECASE)
_LOSS_IN_A_LINE = re.compile(r"loss\W{1,4}(?:\d|nan)", re.IGNORECASE)
_MOST_RESULT_LINES = 5
_MOST_CELLS_A_CHARACTER = 2
_ENOUGH_DECIMALS = 6
_SHOWN = 80


@dataclass
class TextTable:
    file: LogFile
    delimiter: str
    header: list[str] | None
    """None for bare pairs of a step and a value."""
    skipped_lines: int
    """How many lines of the file stand above its first row."""
    warnings: list[str] = field(default_factory=list)
    next_header: int | None = None
    """The index of the line on which another table begins. It is known once all rows have been read."""

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        """Yield the rows of data, each as wide as the header."""
        self.warnings = []
        lines = itertools.islice(
            itertools.chain.from_iterable(self._blocks(len(names))), self.skipped_lines, None
        )
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        axis = find_axis(names)
        sorter = _RowSorter(self, len(names), names.index(axis[1]) if axis else 0)
        try:
            while sorter.next_header is None:
                first = self.skipped_lines + reader.line_num + 1
                if not (rows := list(itertools.islice(reader, records.batch_size(len(names))))):
                    break
                numbers: Sequence[int] = range(first, self.skipped_lines + reader.line_num + 1)
                if len(numbers) != len(rows):  # A quoted cell holds a line break.
                    breaks = (1 + sum(cell.count("\n") for cell in row) for row in rows[:-1])
                    numbers = list(itertools.accumulate(breaks, initial=first))
                if not sorter.are_all_data(rows):
                    numbers, rows = sorter.data_among(numbers, rows)
                if rows:
                    yield numbers, names, rows
        except csv.Error as error:
            line = self.skipped_lines + reader.line_num
            raise InputError(
                f"{self.file.path}, line {line}: {error}. Look for a quote that is not closed."
            ) from None
        self.next_header = sorter.next_header
        self.warnings += sorter.warnings()

    def following(self) -> "TextTable | None":
        if self.next_header is None:
            return None
        lines = (line for block in self.file.blocks() for line in block.removesuffix("\n").split("\n"))
        return _find(
            self.file,
            list(itertools.islice(lines, self.next_header, self.next_header + _HEADER_WITHIN)),
            self.next_header,
        )

    def _blocks(self, width: int) -> Iterator[list[str]]:
        characters = rows = 0
        above: list[str] = []
        for block in self.file.blocks():
            *lines, last = _for_csv(block, self.delimiter).split("\n")
            above = (above + lines[-1000:])[-1000:]
            if last.strip() and _is_cut_off(last, above[1:], self.delimiter, width):
                self.warnings.append(CUT_OFF)
            elif last:
                lines.append(last)
            characters, rows = characters + len(block), rows + len(lines)
            if width * rows > _MOST_CELLS_A_CHARACTER * characters + 10**6:
                raise InputError(
                    f"{self.file.path} is no table: its header has {width} columns, and its rows far fewer."
                )
            # csv needs the ends of lines only inside quotes.
            yield [line + "\n" for line in lines] if '"' in block else lines


class _RowSorter:
    """Tells a table's rows from the rules, remarks and other tables that people paste with it."""

    def __init__(self, table: TextTable, width: int, axis_at: int) -> None:
        self.next_header: int | None = None
        self._table, self._width, self._axis_at = table, width, axis_at
        self._after_a_gap = self._in_another_table = self._has_rule = False
        self._losses_left_out = 0
        self._left_out, self._first_left_out = 0, (0, "")

    def are_all_data(self, rows: list[list[str]]) -> bool:
        if self._in_another_table or set(map(len, rows)) != {self._width}:
            return False
        self._after_a_gap = self._after_a_gap and not cells.is_number(rows[0][self._axis_at])
        return cells.are_plain_numbers([row[self._axis_at] for row in rows]) and not any(
            "#" in row[0] for row in (rows if self._axis_at else ())
        )

    def data_among(self, numbers: Sequence[int], rows: list[list[str]]) -> tuple[list[int], list[list[str]]]:
        kept_numbers, kept = [], []
        for line, row in zip(numbers, rows, strict=True):
            if self._is_data(line, row):
                if len(row) > self._width and "".join(row[self._width :]).strip():
                    raise InputError(
                        f"{self._table.file.path}, line {line}: the row has {len(row)} cells and the "
                        f"header {self._width}. If its numbers have decimal commas, save the table with "
                        "semicolons or decimal points."
                    )
                kept_numbers.append(line)
                kept.append(row[: self._width] + [""] * (self._width - len(row)))
            elif self.next_header is not None:
                break
        return kept_numbers, kept

    def _is_data(self, line: int, row: list[str]) -> bool:
        text = self._table.delimiter.join(row)
        # Joined files repeat their header.
        if not "".join(row).strip() or _COMMENT.match(row[0]) or _names(row) == self._table.header:
            self._after_a_gap, self._in_another_table = True, False
            return False
        if _RULE.fullmatch("".join(row)):
            self._has_rule = True
            return False
        step = row[self._axis_at] if self._axis_at < len(row) else ""
        has_numbers = any(map(cells.is_number, row))
        filled = sum(not cells.is_empty(cell) for cell in row)
        if not has_numbers and any(
            _header(text, delimiter) for delimiter in {*_DELIMITERS[:-1], self._table.delimiter}
        ):
            self.next_header = line - 1
            return False
        if self._in_another_table:
            if (
                len(row) == self._width
                and cells.is_number(step)
                and not self._has_rule
                and sum(map(cells.is_number, row)) > 1
            ):
                raise InputError(
                    f"{self._table.file.path}, line {line} looks like a row of the table, but stands under "
                    f"other text: {scrub(text)[:_SHOWN]!r}. Delete that text, or these rows."
                )
        elif cells.is_number(step) or not filled:
            self._after_a_gap = False
            return True
        elif filled > 1 and self._after_a_gap and (not has_numbers or len(row) != self._width):
            self._in_another_table, self._has_rule = True, False
        elif has_numbers or (filled > 1 and len(row) == self._width) or _ONLY_NUMBERS.fullmatch(text):
            return True  # A damaged row, for which the reader has a message.
        self._after_a_gap = True
        self._first_left_out = self._first_left_out if self._left_out else (line, text)
        self._left_out += 1
        self._losses_left_out += not self._in_another_table and bool(_LOSS_IN_A_LINE.search(text))
        if self._losses_left_out > _MOST_RESULT_LINES:
            raise InputError(
                f"{self._table.file.path} holds a table and lines with losses, such as line {line}: "
                f"{scrub(text)[:_SHOWN]!r}. Give them as separate files."
            )
        return False

    def warnings(self) -> list[str]:
        line, text = self._first_left_out
        more = f" So are {self._left_out - 1:,} more." if self._left_out > 1 else ""
        return (
            [f"Line {line} is no row of the table, and is left out: {scrub(text).strip()[:_SHOWN]!r}.{more}"]
            if self._left_out
            else []
        )


def find(file: LogFile, start: str) -> TextTable | None:
    """Look for a header that names an axis, below any title, or else for pairs of a step and a value."""
    lines = start.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    if table := _find(file, lines, 0):
        return table
    filled = [line for line in lines if line.strip() and not line.startswith("#")]
    for delimiter in _DELIMITERS:
        pairs = [_split(line, delimiter) for line in filled[: max(len(filled) - 1, 1)]]
        if pairs and all(
            len(pair) == 2 and pair[0].isdecimal() and cells.is_number(pair[1]) for pair in pairs
        ):
            return TextTable(file, delimiter, None, 0)
    return None


def _find(file: LogFile, lines: list[str], lines_above: int) -> TextTable | None:
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            if not (header := _header(line, delimiter)):
                continue
            below = (_split(later, delimiter) for later in lines[number + 1 :])
            data = next((row for row in below if any(map(cells.is_number, row))), None)
            if delimiter == " " and data is not None and len(data) != len(header):
                # In aligned columns, a single space joins the words of a name.
                header = _names(re.split(r"  +", line.strip()))
            fits = delimiter != " " or (data is not None and len(data) == len(header) and find_axis(header))
            if fits and not _has_header(lines[number + 1 :], delimiter):
                return TextTable(file, delimiter, header, lines_above + number + 1)
    return None


def _header(line: str, delimiter: str) -> list[str] | None:
    header = _names(_split(line, delimiter))
    if sum(map(bool, header)) < 2 or not find_axis(header) or any(map(cells.is_number, header)):
        return None
    is_prose = delimiter == " " and not all(
        _BARE_NAME.fullmatch(name.replace(" ", "_")) for name in header if name
    )
    return None if is_prose else header


def _names(row: Sequence[str]) -> list[str]:
    return [name.replace(_JOINED, " ").strip("#* ") for name in row]


def _has_header(lines: list[str], delimiter: str) -> bool:
    """Tell whether another header comes before the data, so that the line above was a title."""
    for line in lines:
        if any(map(cells.is_number, _split(line, delimiter))):
            return False
        if any(find_axis(_split(line, other)) for other in _DELIMITERS[:-1] if other in line):
            return True
    return False


def _for_csv(text: str, delimiter: str) -> str:
    text = strip_colours(text)
    if delimiter == "|":
        return text if text.isascii() else text.translate(_BOX)
    if delimiter != " ":
        return text
    return _PHRASE.sub(rf"\1{_JOINED}", "\n".join([line.strip() for line in text.split("\n")]))


def _split(line: str, delimiter: str) -> list[str]:
    try:
        row = next(
            csv.reader([_for_csv(line.strip(" "), delimiter)], delimiter=delimiter, skipinitialspace=True), []
        )
    except csv.Error:
        return []
    return [cell.strip() for cell in row]


def _is_cut_off(last: str, before: list[str], delimiter: str, width: int) -> bool:
    """Tell whether a last row is shorter than those above. Whole files may lack a newline too."""
    row = _split(last, delimiter)
    if last.count('"') % 2 or len(row) < width:
        return any(map(cells.is_number, row)) or last.count('"') % 2 == 1
    above = [earlier[-1] for line in before if len(earlier := _split(line, delimiter)) == len(row)]
    if last.endswith('"') or not above:
        return False
    if not cells.is_number(row[-1]):
        return all(map(cells.is_number, above))
    if all("e" in cell.lower() for cell in above):
        return row[-1][-1].isdigit() and len(row[-1].lstrip("-")) < min(
            len(cell.lstrip("-")) for cell in above
        )
    fewest = min(_ENOUGH_DECIMALS, *map(_decimals, above))
    return len(above) > 3 and row[-1][-1] in "0123456789." and _decimals(row[-1]) < fewest


def _decimals(cell: str) -> int:
    return len(cell.replace(",", ".").partition(".")[2])
