"""The pieces of GitHub's Markdown, in which users' words stay text."""

import re
from collections.abc import Iterable, Iterator, Sequence

from twinrun.wording import printable

_MOST_ROWS = 8
_LONGEST_CODE = 120
# An underscore inside a word is no markup, and escaping it would make the raw text hard to read.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-](?!\d)")
_LIST_NUMBER = re.compile(r"^(\d+)(?=[.)] )")
# GitHub turns these into mentions, references, emoji and links, even after a backslash. An invisible
# word joiner stops it.
_LINKED = re.compile(r"(@|#(?=\d)|:(?=[\w+-]+:|//)|www(?=\.))")


def short_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield a table of the first rows, and a line that counts the rest."""
    if rows:
        yield table(headings, [map(code, row) for row in rows[:_MOST_ROWS]])
    if len(rows) > _MOST_ROWS:
        yield f"And {len(rows) - _MOST_ROWS} more, in report.html."


def table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {text(line)}" for line in lines)


def folded(summary: str, blocks: Iterable[str]) -> list[str]:
    return [f"<details><summary>{summary}</summary>", *blocks, "</details>"]


def text(words: str) -> str:
    """Escape words so that GitHub shows them as plain text."""
    escaped = _LIST_NUMBER.sub(r"\1\\", _MARKUP.sub(r"\\\g<0>", printable(words).strip()))
    return _LINKED.sub(r"\1&#8288;", escaped)


def code(words: str) -> str:
    """Format words as code for a table's cell, where a pipe needs its backslash even in code."""
    words = printable(words)
    if len(words) > _LONGEST_CODE:
        words = f"{words[: _LONGEST_CODE // 2]}…{words[-_LONGEST_CODE // 2 :]}"
    ticks = _ticks_for(words)
    padded = f" {words} " if "`" in words or not words else words
    return ticks + padded.replace("|", "\\|") + ticks


def shell(command: str) -> str:
    fence = "``" + _ticks_for(command := printable(command))
    return f"{fence}sh\n{command}\n{fence}"


def _ticks_for(words: str) -> str:
    return "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
