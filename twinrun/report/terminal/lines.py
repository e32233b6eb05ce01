"""Lines and tables on the terminal, in which users' words stay text."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from twinrun.wording import printable


def text(content: object, style: str = "") -> Text:
    """Make text that is safe to print.

    Names come from users' files: neither markup nor escape codes in them may act on the terminal.
    """
    return Text(printable(content), style=style)


def print_line(console: Console, content: str, style: str = "") -> None:
    console.print(text(content, style), soft_wrap=True)


def print_plain(console: Console, lines: Iterable[str]) -> None:
    """Print lines without rich, which would take seconds to lay out thousands."""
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
