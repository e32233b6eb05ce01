"""Show an experiment's stored result."""

from typing import Any

from rich.console import Console

from twinrun.analysis.terminal import print_line, print_result
from twinrun.launch.experiment import Experiment
from twinrun.store import ExperimentFolder


def publish(
    experiment: Experiment, folder: ExperimentFolder, result: dict[str, Any], console: Console
) -> None:
    print_result(result, console)
    print_line(console, f"Stored in {folder.result}", "dim")
