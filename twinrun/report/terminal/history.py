"""A recipe's state, and its last nights."""

from pathlib import Path

from rich.console import Console

from twinrun.formats.history import HistoryResult
from twinrun.report.terminal.lines import print_line, print_table, print_warnings
from twinrun.wording import amount

_NIGHTS_SHOWN = 10


def print_history(result: HistoryResult, chart: Path, console: Console) -> None:
    print_line(console, f"night {result.night}: {result.state}", "bold red" if result.alarms else "bold")
    print_line(console, result.reason)
    console.print()
    rows = [
        [
            number,
            night.name,
            "diverged" if night.value is None else f"{night.value:.6g}",
            "" if night.delta_pct is None else amount(night.delta_pct),
            "" if night.z is None else f"{night.z:+.1f}",
            "accepted" if night.accepted else night.state,
        ]
        for number, night in list(enumerate(result.nights[: result.night], 1))[-_NIGHTS_SHOWN:]
    ]
    print_table(console, ["night", "run", "value", "from normal", "z", "state"], rows)
    console.print()
    print_line(console, f"Chart: {chart}")
    print_warnings(console, result.warnings)
