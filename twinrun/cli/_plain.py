"""Print thousands of lines, which rich would take seconds to lay out."""

from collections.abc import Iterable

from rich.console import Console

from twinrun.analysis.terminal import text


def print_plain(console: Console, lines: Iterable[str]) -> None:
    console.file.writelines(f"{text(line).plain}\n" for line in lines)
