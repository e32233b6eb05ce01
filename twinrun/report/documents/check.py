"""The reports of a check and of a search: a page that needs no other file, and Markdown for a comment."""

import base64
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from twinrun.formats.check import Check
from twinrun.formats.stored_files import write_json, write_whole
from twinrun.report import MARKDOWN, PAGE
from twinrun.report.documents import gfm, markdown
from twinrun.report.documents.templating import template
from twinrun.report.terminal import diff as diff_words
from twinrun.report.words import bisection, check, content, statements


def write_check_report(result: Check, folder: Path) -> None:
    blocks = [
        f"### twinrun check: {gfm.text(check.headline(result))}",
        gfm.text(check.lead(result)),
        *map(gfm.text, result.warnings),
        gfm.table(check.HEADINGS, (map(gfm.text, row) for row in check.rows(result))),
        _bullets(check.facts(result)),
        *_evidence_blocks(result),
    ]
    page = template("check.html").render(words=check, **_evidence(result))
    _write(folder, "check.json", result.to_json(), blocks, page)


def write_bisection_report(result: bisection.Found, folder: Path) -> None:
    headings, rows = bisection.answer(result)
    blocks = [
        f"### twinrun bisect: {gfm.text(bisection.headline(result))}",
        gfm.text(result.unfinished or ""),
        gfm.table(headings, (map(gfm.code, row) for row in rows)),
        _bullets(bisection.facts(result)),
        *map(gfm.text, bisection.remarks(result)),
    ]
    if result.trials:
        trials = (map(gfm.text, row) for row in bisection.trial_rows(result))
        blocks += gfm.folded("The trials", [gfm.table(bisection.TRIAL_HEADINGS, trials)])
    if result.check:
        blocks += [
            f"**{bisection.check_title(result)}**",
            gfm.text(result.check.checks[0].reason),
            *_evidence_blocks(result.check),
        ]
    page = template("bisection.html").render(found=result, words=bisection, **_evidence(result.check))
    _write(folder, "bisect.json", result.to_json(), blocks, page)


def _write(folder: Path, name: str, stored: dict[str, Any], blocks: Iterable[str], page: str) -> None:
    write_json(folder / name, stored)
    write_whole(folder / MARKDOWN, ("\n\n".join(filter(None, blocks)) + "\n").encode())
    write_whole(folder / PAGE, page.encode())


def _bullets(facts: Iterable[tuple[str, str]]) -> str:
    return gfm.bullets([f"{label.capitalize()}: {fact}" for label, fact in facts])


def _evidence(result: Check | None) -> dict[str, Any]:
    """Collect what `evidence.html` shows. matplotlib is imported only if there is a picture to draw."""
    shown: dict[str, Any] = {"check": result, "content": content, "statements": statements}
    if result:
        shown |= {"diff_words": diff_words, "command": shlex.join(result.command)}
    if result and result.diff and result.diff.layers:
        from twinrun.report.documents.diff import stages_picture

        shown["stages_picture"] = base64.b64encode(stages_picture(result.diff)).decode()
    if result and result.loss:
        from twinrun.report.documents.page import drawing_pictures

        with drawing_pictures(result.loss) as pictures:
            shown["pictures"] = list(pictures)
    return shown


def _evidence_blocks(result: Check) -> Iterator[str]:
    if result.audit:
        rows = content.rule_rows(result.audit)
        yield from gfm.short_table(["Parameter", "Rule", "Baseline", "Candidate"], rows)
    if result.diff:
        tensors = [
            (
                finding.parameter,
                diff_words.size_in_words(finding.relative_difference),
                finding.signature or "",
            )
            for finding in result.diff.findings
            if not finding.is_block
        ]
        yield from gfm.short_table(["Tensor", "Differs by", "Pattern"], tensors)
    if result.loss:
        comparisons = result.loss.comparisons
        if warnings := statements.warnings(comparisons):
            yield from ("**Warnings**", gfm.bullets(warnings))
        for comparison in comparisons:
            yield gfm.text(f"{comparison.name}: {content.verdict(comparison)}. {comparison.reason}")
            yield from gfm.folded(
                "The loss in full", [*markdown.details(comparison), gfm.bullets(comparison.notes)]
            )
    yield gfm.shell(shlex.join(result.command))
