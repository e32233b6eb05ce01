"""report.md: the evidence at the length of a pull request's comment, in GitHub's Markdown."""

from collections.abc import Iterator, Sequence

from twinrun.formats.results import ROLES, ComparisonResult, Result
from twinrun.report.documents import gfm
from twinrun.report.words import ablations, content, statements


def render(result: Result, figure: str) -> str:
    comparisons = result.comparisons_and_contrasts
    several, primary = len(comparisons) > 1, comparisons[0]
    blocks = [f"### {gfm.text(content.title(result))}", f"**{gfm.text(content.headline(result))}**"]
    if several:
        blocks += [_verdicts(comparisons), *map(gfm.text, statements.open_questions(comparisons))]
    else:
        blocks += [f"Verdict: **{gfm.text(content.verdict(primary))}**. {gfm.text(primary.reason)}"]
    if warnings := statements.warnings(comparisons):
        blocks += ["**Warnings**", gfm.bullets(warnings)]
    for section in ablations.sections(result):
        table = gfm.table(section.headings, [map(gfm.text, row) for row in section.rows])
        blocks += [f"**{gfm.text(section.title)}**", table, gfm.text(" ".join(section.lines))]
    blocks.append(f"![The deltas, their intervals and the curves]({figure})")
    if several:
        blocks.append(gfm.bullets(statements.family_notes(comparisons)))
        in_full = [block for c in result.comparisons for block in (f"#### {gfm.text(c.name)}", *details(c))]
        blocks += gfm.folded("Each comparison in full", in_full)
    else:
        blocks += [*details(primary), gfm.bullets(list(statements.notes(primary)))]
    blocks += gfm.folded("Reproduce it", _provenance(result))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _verdicts(comparisons: Sequence[ComparisonResult]) -> str:
    rows = [
        [
            gfm.code(c.name),
            gfm.text(content.matchup(c, comparisons[0])),
            f"**{gfm.text(content.verdict(c))}**",
            *content.numbers(c).values(),
        ]
        for c in comparisons
    ]
    return gfm.table(["Comparison", "Arms", "Verdict", *content.numbers(comparisons[0])], rows)


def details(c: ComparisonResult) -> Iterator[str]:
    arms = [gfm.text(content.arm_label(c, arm)) for arm in ROLES]
    yield gfm.text(content.setup(c))
    yield gfm.table(["Measurement", "Value"], [map(gfm.text, fact) for fact in statements.facts(c)])
    yield from gfm.short_table(["Setting that differs", *arms], content.differences(c))
    if summary := content.audit_summary(c):
        yield f"**Audit.** {summary}"
        yield from gfm.short_table(["Parameter", "Rule", *arms], content.findings(c))


def _provenance(result: Result) -> Iterator[str]:
    if command := content.command(result):
        yield gfm.shell(command)
    yield gfm.bullets([f"{use} {listed}" for use, listed in content.versions(result).items()])
