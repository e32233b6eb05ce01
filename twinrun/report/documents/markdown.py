"""report.md: the evidence at the length of a pull request's comment, in GitHub's Markdown."""

import re
from collections.abc import Iterable, Iterator, Sequence

from twinrun.formats.results import ROLES, ComparisonResult, Result
from twinrun.report.words import content, statements
from twinrun.wording import printable

_MOST_ROWS = 8
_LONGEST_CODE = 120
# An underscore inside a word is no markup, and escaping it would make the raw text hard to read.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-](?!\d)")
_LIST_NUMBER = re.compile(r"^(\d+)(?=[.)] )")
# GitHub turns these into mentions, references, emoji and links, even after a backslash. An invisible
# word joiner stops it.
_LINKED = re.compile(r"(@|#(?=\d)|:(?=[\w+-]+:|//)|www(?=\.))")


def render(result: Result, figure: str) -> str:
    comparisons = result.comparisons_and_contrasts
    several, primary = len(comparisons) > 1, comparisons[0]
    blocks = [f"### {_text(content.title(result))}", f"**{_text(content.headline(result))}**"]
    if several:
        blocks += [_verdicts(comparisons), *map(_text, statements.open_questions(comparisons))]
    else:
        blocks += [f"Verdict: **{_text(content.verdict(primary))}**. {_text(primary.reason)}"]
    if warnings := statements.warnings(comparisons):
        blocks += ["**Warnings**", _list(warnings)]
    blocks.append(f"![The deltas, their intervals and the curves]({figure})")
    if several:
        blocks.append(_list(statements.family_notes(comparisons)))
        details = [block for c in result.comparisons for block in (f"#### {_text(c.name)}", *_details(c))]
        blocks += _folded("Each comparison in full", details)
    else:
        blocks += [*_details(primary), _list(list(statements.notes(primary)))]
    blocks += _folded("Reproduce it", _provenance(result))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _verdicts(comparisons: Sequence[ComparisonResult]) -> str:
    rows = [
        [
            _code(c.name),
            _text(content.matchup(c, comparisons[0])),
            f"**{_text(content.verdict(c))}**",
            *content.numbers(c).values(),
        ]
        for c in comparisons
    ]
    return _table(["Comparison", "Arms", "Verdict", *content.numbers(comparisons[0])], rows)


def _details(c: ComparisonResult) -> Iterator[str]:
    arms = [_text(content.arm_label(c, arm)) for arm in ROLES]
    yield _text(content.setup(c))
    yield _table(["Measurement", "Value"], [map(_text, fact) for fact in statements.facts(c)])
    yield from _short_table(["Setting that differs", *arms], content.differences(c))
    if summary := content.audit_summary(c):
        yield f"**Audit.** {summary}"
        yield from _short_table(["Parameter", "Rule", *arms], content.findings(c))


def _provenance(result: Result) -> Iterator[str]:
    if command := printable(content.command(result)):
        fence = "``" + _ticks_for(command)
        yield f"{fence}sh\n{command}\n{fence}"
    yield _list([f"{use} {listed}" for use, listed in content.versions(result).items()])


def _short_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        yield _table(headings, [map(_code, row) for row in rows[:_MOST_ROWS]])
    if len(rows) > _MOST_ROWS:
        yield f"And {len(rows) - _MOST_ROWS} more, in report.html."


def _table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def _list(lines: Sequence[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _folded(summary: str, blocks: Iterable[str]) -> list[str]:
    return [f"<details><summary>{summary}</summary>", *blocks, "</details>"]


def _text(words: str) -> str:
    escaped = _LIST_NUMBER.sub(r"\1\\", _MARKUP.sub(r"\\\g<0>", printable(words).strip()))
    return _LINKED.sub(r"\1&#8288;", escaped)


def _code(words: str) -> str:
    """For a table's cell, where a pipe needs its backslash even in code."""
    words = printable(words)
    if len(words) > _LONGEST_CODE:
        words = f"{words[: _LONGEST_CODE // 2]}…{words[-_LONGEST_CODE // 2 :]}"
    ticks = _ticks_for(words)
    padded = f" {words} " if "`" in words or not words else words
    return ticks + padded.replace("|", "\\|") + ticks


def _ticks_for(words: str) -> str:
    return "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
