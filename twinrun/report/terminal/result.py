"""One comparison in full, or several as a table."""

from collections.abc import Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from twinrun.formats.results import ComparisonResult, Result, SettingDifference
from twinrun.report.terminal.lines import print_line, print_table, print_warnings, text
from twinrun.report.terminal.plots import delta_plot, forest_plot
from twinrun.report.words import ablations, statements
from twinrun.wording import amount, between

_STYLES = {"identical": "green", "equivalent": "green", "better": "green", "worse": "red", "diverged": "red"}
_MOST_SETTINGS = 12


def print_result(result: Result, console: Console | None = None) -> None:
    """Print one comparison in full, or several as a table."""
    console = console or Console()
    comparisons = result.comparisons_and_contrasts
    if len(comparisons) == 1:
        print_comparison(comparisons[0], console)
    else:
        _print_family(comparisons, console)
    for section in ablations.sections(result):
        console.print()
        print_line(console, section.title, "bold")
        print_table(console, section.headings, section.rows)
        for line in section.lines:
            print_line(console, line)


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
    style = f"bold {_STYLES.get(comparison.verdict, 'yellow')}"
    return text(f"{comparison.verdict}{statements.when(comparison)}", style)


def _settings(settings: Sequence[SettingDifference]) -> list[tuple[str, str]]:
    lines = [f"{setting.name}: {setting.baseline} -> {setting.candidate}" for setting in settings]
    if len(lines) > _MOST_SETTINGS:
        lines[_MOST_SETTINGS:] = [f"and {len(lines) - _MOST_SETTINGS} more, in the JSON"]
    return [("" if index else "settings", line) for index, line in enumerate(lines)]
