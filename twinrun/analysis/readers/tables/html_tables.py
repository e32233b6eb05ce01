"""Tables in HTML, such as the one that Hugging Face's Trainer shows in a notebook."""

import csv
import io
import re
from html.parser import HTMLParser

from twinrun.analysis.readers.files import LogFile, Part
from twinrun.analysis.readers.log_format import LogFormat
from twinrun.analysis.readers.tables.table import find_axis

_PAGE = re.compile(r"\s*<(?:!doctype|html|head|body|div|table|style|p|progress)\b", re.IGNORECASE)


class _Tables(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.tables: list[list[list[str]]] = []
        self.planned_steps: list[str] = []
        """For each table, the maximum of the progress bar above it."""
        self._in_cell, self._maximum = False, ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "progress":
            self._maximum = dict(attrs).get("max") or ""
        elif tag == "table":
            self.tables.append([])
            self.planned_steps.append(self._maximum)
            self._maximum = ""
        elif tag == "tr" and self.tables:
            self.tables[-1].append([])
        elif tag in ("td", "th") and self.tables and self.tables[-1]:
            self.tables[-1][-1].append("")
        self._in_cell = bool(self.tables and self.tables[-1] and self.tables[-1][-1]) and (
            tag in ("td", "th") or self._in_cell
        )

    def handle_endtag(self, tag: str) -> None:
        self._in_cell &= tag not in ("td", "th", "tr", "table")

    def handle_data(self, data: str) -> None:
        if self._in_cell:
            self.tables[-1][-1][-1] += data


def as_text(page: str) -> list[str]:
    """Write each table that has a step or an epoch as text with tabs."""
    if "<table" not in page.lower():
        return []
    parser = _Tables()
    parser.feed(page)
    texts = []
    for table, planned in zip(parser.tables, parser.planned_steps, strict=True):
        rows = [[" ".join(cell.split()) for cell in row] for row in table if row]
        # pandas leaves out the middle of a long table, and shows dots for it.
        if not rows or not (axis := find_axis(rows[0])) or any(set(row) == {"..."} for row in rows):
            continue
        if axis[0] == "step" and planned.isdecimal():
            rows = [[*row, planned if number else "max_steps"] for number, row in enumerate(rows)]
        text = io.StringIO()
        csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
        texts.append(text.getvalue())
    return texts


def _parts(file: LogFile, start: str) -> list[Part] | None:
    if not _PAGE.match(start) or not (texts := as_text(file.document())):
        return None
    return [Part(file.path, text=text, title=f"table {number}") for number, text in enumerate(texts, 1)]


FORMAT = LogFormat("tables in HTML", container=_parts)
