"""Print an experiment's result, and where to find the rest."""

from collections.abc import Callable
from pathlib import Path

from rich.console import Console

from twinrun.formats.results import Result
from twinrun.formats.status import Published
from twinrun.report.terminal import print_line, print_result


def print_outcome(console: Console, result: Result, stored: Path, publish: Callable[[], Published]) -> None:
    """Print a launch's verdict, and then publish its reports.

    The verdict comes first, since `publish` takes seconds.
    """
    try:
        print_result(result, console)
        print_line(console, f"Stored in {stored}", "dim")
    finally:
        # A reader that stops early, such as `head`, must not cost the report.
        published = publish()
    print_line(
        console, f"Report: {published.page}, and {published.markdown.name} beside it for a pull request"
    )
    if published.wandb_address:
        print_line(console, f"W&B: {published.wandb_address}")
