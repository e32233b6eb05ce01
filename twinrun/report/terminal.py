"""Show a result in plain words. It imports no statistics, so a stored result shows at once."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from twinrun.formats.results import ComparisonResult, Result, SettingDifference
from twinrun.report import statements
from twinrun.report.terminal_plot import delta_plot, forest_plot
from twinrun.wording import amount, between, printable

_STYLES = {"identical": "green", "equivalent": "green", "better": "green", "worse": "red", "diverged": "red"}
_MOST_SETTINGS = 12


def text(content: object, style: str = "") -> Text:
    """Names come from users' files: neither markup nor escape codes in them may act on the terminal."""
    return Text(printable(content), style=style)


def print_line(console: Console, content: str, style: str = "") -> None:
    console.print(text(content, style), soft_wrap=True)


def print_plain(console: Console, lines: Iterable[str]) -> None:
    """For thousands of lines, which rich would take seconds to lay out."""
    console.file.writelines(f"{printable(line)}\n" for line in lines)


def print_warnings(console: Console, warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_line(console, f"warning: {warning}", "yellow")


def print_table(console: Console, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    console.print(table)


def print_result(result: Result, console: Console | None = None) -> None:
    """One comparison in full, or several as a table."""
    console = console or Console()
    comparisons = result.comparisons_and_contrasts
    if len(comparisons) == 1:
        print_comparison(comparisons[0], console)
    else:
        _print_family(comparisons, console)


def print_comparison(comparison: ComparisonResult, console: Console) -> None:
    objection = text(statements.objection(comparison), "bold red")
    console.print(text(f"{comparison.name}: ", "bold") + _verdict(comparison) + objection, soft_wrap=True)
    print_line(console, comparison.reason)
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    for label, fact in [*statements.facts(comparison), *_settings(comparison.settings)]:
        facts.add_row(text(label), text(fact))
    console.print(Padding(facts, (1, 0, 1, 2), expand=False))
    if plot := delta_plot(comparison, console):
        print_line(console, f"  {plot.title}", "dim")
        console.print(plot.picture, end="\n\n")
    for note in statements.notes(comparison):
        print_line(console, note)
    print_warnings(console, comparison.warnings)


def _print_family(comparisons: Sequence[ComparisonResult], console: Console) -> None:
    if ranked := [c for c in comparisons if c.rank]:
        _print_ranking(ranked, console)
    if others := [c for c in comparisons if not c.rank]:
        rows = ([c.name, *_outcome(c), _noise_multiple(c)] for c in others)
        print_table(console, ["comparison", "verdict", "delta", "95 % interval", "x noise"], rows)
        console.print()
    for reason in statements.open_questions(comparisons):
        print_line(console, reason)
    if not ranked and (plot := delta_plot(comparisons[0], console)):
        print_line(console, f"{comparisons[0].name}: {plot.title}", "dim")
        console.print(plot.picture, end="\n\n")
    for note in statements.family_notes(comparisons):
        print_line(console, note)
    print_warnings(console, statements.warnings(comparisons))


def _print_ranking(ranked: Sequence[ComparisonResult], console: Console) -> None:
    first = ranked[0]
    rows = [
        [c.rank, c.name, len(c.candidate), statements.final(c, "candidate"), *_outcome(c)] for c in ranked
    ]
    name = statements.given_name(first, "baseline") or "baseline"
    rows.append(["", name, len(first.baseline), statements.final(first, "baseline"), "baseline", "", ""])
    print_table(console, ["", "arm", "runs", "final", "verdict", "delta", "95 % interval"], rows)
    console.print()
    if plot := forest_plot(ranked, console):
        print_line(console, plot.title, "dim")
        console.print(plot.picture, end="\n\n")


def _outcome(c: ComparisonResult) -> list[object]:
    return [
        _verdict(c) + Text(f"\n{statements.short_objection(c)}".rstrip(), "bold red"),
        "" if c.delta is None else amount(c.delta, c.unit),
        between(c.ci, c.unit) if c.ci else "",
    ]


def _noise_multiple(c: ComparisonResult) -> str:
    return "" if c.noise_multiple is None else f"{c.noise_multiple:.1f}"


def _verdict(comparison: ComparisonResult) -> Text:
    return text(comparison.verdict, f"bold {_STYLES.get(comparison.verdict, 'yellow')}")


def _settings(settings: Sequence[SettingDifference]) -> list[tuple[str, str]]:
    lines = [f"{each.name}: {each.baseline} -> {each.candidate}" for each in settings]
    if len(lines) > _MOST_SETTINGS:
        lines[_MOST_SETTINGS:] = [f"and {len(lines) - _MOST_SETTINGS} more, in the JSON"]
    return [("" if index else "settings", line) for index, line in enumerate(lines)]
