"""Jupyter notebooks. What each cell printed, and each table that it displayed, is read as a log."""

import re
from collections.abc import Iterator
from typing import Any

from twinrun.analysis.readers.files import LogFile, Part
from twinrun.analysis.readers.log_format import LogFormat
from twinrun.analysis.readers.tables import html_tables
from twinrun.errors import InputError

_NOTEBOOK = re.compile(r'\s*\{\s*"(?:cells|metadata|nbformat\w*)"\s*:')
_CRASH = "Traceback (most recent call last):\n"


def _parts(file: LogFile, start: str) -> list[Part] | None:
    if not _NOTEBOOK.match(start) or not re.search(r'"(?:cell_type|nbformat)"\s*:', start):
        return None
    try:
        return [
            Part(file.path, text=text, title=f"cell {number}")
            for number, cell in enumerate(file.json()["cells"], 1)
            for text in _texts(cell.get("outputs", []))
        ]
    except (KeyError, TypeError, AttributeError):
        raise InputError(
            f"{file.path} is a damaged or very old notebook. Save it again from Jupyter."
        ) from None


def _texts(outputs: list[dict[str, Any]]) -> Iterator[str]:
    """Yield a cell's tables and its printed text. The value of its last expression is no log."""
    tables: list[str] = []
    printed, stream = [], None
    for output in outputs:
        shown = output.get("data", {}) if output.get("output_type") == "display_data" else {}
        if found := html_tables.as_text("".join(shown.get("text/html", ""))):
            tables += found
        elif text := "".join(output.get("text") or shown.get("text/plain", "")):
            # Jupyter can cut one stream anywhere, and starts a new line for another.
            printed += ["\n"] * (output.get("name") is None or output["name"] != stream) + [text]
            stream = output.get("name")
    ending = _CRASH if any(output.get("output_type") == "error" for output in outputs) else ""
    yield from tables[:-1]
    yield from (f"{table}# {ending}" for table in tables[-1:])
    if printed:
        yield "".join(printed) + "\n" + ending


FORMAT = LogFormat("Jupyter notebooks", container=_parts)
