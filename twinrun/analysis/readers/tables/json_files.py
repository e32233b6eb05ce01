"""JSON: one record a line, a list of records, or a framework's own document."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from twinrun.analysis.readers.files import CUT_OFF, LogFile
from twinrun.analysis.readers.log import Log, flatten
from twinrun.analysis.readers.log_format import LogFormat
from twinrun.analysis.readers.tables import golden, hugging_face, records
from twinrun.analysis.readers.tables.table import find_axis
from twinrun.errors import InputError

# A log's first line may begin with a bracket too: `[rank0]: ...` or `[2026-01-05 ...`.
_OPENING = re.compile(r'\s*+(?:(?:\[\s*+)?\{\s*+"|\[\s*+\[\s*+\d)')
_WRAPPING = re.compile(r"(?:\s*+(?:```|//|# )[^\n]*+\n)++")
# People put a label above the records that they paste, and between two runs.
_LABEL = r"[^\n{}\[\]\"]{0,200}+"
_SECOND_RECORD = re.compile(rf'(?:\s*+{_LABEL}\n){{0,5}}\s*+\{{ *"[^\n]*\}}[ \t]*+\n\s*+\{{')


def _recognises(start: str) -> bool:
    return bool(_OPENING.match(_unwrapped(start)) or _SECOND_RECORD.match(start))


def _unwrapped(text: str) -> str:
    """Remove the Markdown fence or the comment that a pasted document comes with."""
    found = _WRAPPING.match(text)
    return text[found.end() :].rstrip().removesuffix("```") if found else text


def _read(file: LogFile, start: str, metric: str | None, _: str | None) -> list[Log] | None:
    """Read JSON, and return no logs if it has no known shape."""
    if not _recognises(start):
        return None
    label = str(file.path)
    if _SECOND_RECORD.match(start):
        return records.read(records.batched(_lines(file)), metric, label=label, format="JSON lines")
    document = file.json(_unwrapped)
    if hugging_face.recognises(document):
        return [hugging_face.read(document, metric, label)]
    if golden.recognises(document):
        return [golden.read(document, label)]
    rows = _as_rows(document)
    if not any(find_axis(row) for row in rows):
        return golden.read_plain(document, metric, label)
    batches = records.batched(itertools.starmap(hugging_face.as_row, enumerate(rows, 1)))
    return records.read(batches, metric, label=label, format="JSON records")


def _as_rows(document: Any) -> list[dict[str, Any]]:
    if isinstance(document, list):
        return [flatten(row) for row in document if isinstance(row, dict)]
    if not isinstance(document, dict):
        return []
    columns = {name: cells for name, cells in document.items() if isinstance(cells, list)}
    if len(columns) > 1 and len({len(cells) for cells in columns.values()}) == 1:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return _as_rows(*columns.values()) if len(columns) == 1 else [flatten(document)]


def _is_label(line: str) -> bool:
    return bool(re.fullmatch(_LABEL, line)) and not re.search(r"\d\.\d|\0", line)


def _lines(file: LogFile) -> Iterator[records.Row]:
    number = 0
    damaged: InputError | None = None
    for block in file.blocks():
        for line in block.removesuffix("\n").split("\n"):
            number += 1
            if not line.strip() or (line[0] != "{" and _is_label(line)):
                continue
            if damaged:
                raise damaged
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict):
                yield hugging_face.as_row(number, flatten(row))
            else:
                damaged = InputError(f"{file.path}, line {number} is no JSON object. Repair or delete it.")
                if line.rstrip().endswith("}") and block.endswith("\n"):
                    raise damaged
    if damaged:
        file.warnings.add(CUT_OFF)


FORMAT = LogFormat(
    "Megatron's golden-value JSON, Hugging Face trainer_state.json, and JSONL with `step` and `loss`",
    document=_read,
)
