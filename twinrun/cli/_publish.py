"""Show an experiment's stored result: on the terminal, in its reports, and on W&B."""

from rich.console import Console

from twinrun.errors import InputError
from twinrun.formats.results import Result
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.wandb.mirror import mirror_result
from twinrun.report import MARKDOWN, PAGE, is_current, write_report
from twinrun.report.terminal import print_line, print_result
from twinrun.wording import plural
from twinrun.workflows.verdict import judge


def publish(experiment: Experiment, folder: ExperimentFolder, result: Result, console: Console) -> None:
    try:
        print_result(result, console)
        print_line(console, f"Stored in {folder.result}", "dim")
    finally:
        # A reader that stops early, such as `head`, must not cost the report.
        if not is_current(result, folder.path):
            write_report(result, folder.path)
    print_line(console, f"Report: {folder.path / PAGE}, and {MARKDOWN} beside it for a pull request")
    if address := mirror_result(experiment, folder, folder.path / PAGE):
        print_line(console, f"W&B: {address}")


def require_result(folder: ExperimentFolder) -> None:
    # A launch may have ended between its last run and its verdict.
    if folder.result.exists():
        return
    judgement = judge(Experiment.load(folder), folder)
    if judgement.result is None:
        raise InputError(
            f"The experiment in {folder.path} has no result yet: {plural(len(judgement.needed), 'job')} must "
            "still end. Wait for them, or repeat its launch to resume."
        )
    judgement.result.save(folder.result)
