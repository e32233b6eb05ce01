"""Show an experiment's stored result: on the terminal, in its reports, and on W&B."""

from typing import Any

from rich.console import Console

from twinrun.analysis.report import MARKDOWN, PAGE, is_current, write_report
from twinrun.analysis.terminal import print_line, print_result
from twinrun.launch.experiment import Experiment
from twinrun.store import ExperimentFolder


def publish(
    experiment: Experiment, folder: ExperimentFolder, result: dict[str, Any], console: Console
) -> None:
    print_result(result, console)
    print_line(console, f"Stored in {folder.result}", "dim")
    if not is_current(result, folder.path):
        write_report(result, folder.path)
    print_line(console, f"Report: {folder.path / PAGE}, and {MARKDOWN} beside it for a pull request")
