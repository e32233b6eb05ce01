"""Draw an experiment's reports, and send it to W&B."""

import os

from twinrun.formats.results import Result
from twinrun.formats.status import Published
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import Experiment, WandbProject
from twinrun.launch.wandb import sync
from twinrun.report import MARKDOWN, PAGE, is_current, write_report
from twinrun.workflows.stored import stored_result


def publish(folder: ExperimentFolder, result: Result) -> Published:
    """Does only what has not been done before. A failure of W&B is a warning."""
    _draw_reports(folder, result)
    address = sync.sync_result(Experiment.load(folder), folder, folder.path / PAGE)
    return Published(page=folder.path / PAGE, markdown=folder.path / MARKDOWN, wandb_address=address)


def sync_experiment(
    folder: ExperimentFolder, *, project: str | None = None, entity: str | None = None, offline: bool = False
) -> str:
    """Send all of a finished experiment, whatever was sent before. Returns where to look."""
    experiment = Experiment.load(folder)
    _draw_reports(folder, stored_result(folder))
    is_offline = offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled")
    target = WandbProject(
        mode="offline" if is_offline else "online",
        project=project or experiment.wandb.project,
        entity=entity or experiment.wandb.entity,
    )
    return sync.sync(experiment, folder, target, folder.path / PAGE)


def _draw_reports(folder: ExperimentFolder, result: Result) -> None:
    if not is_current(result, folder.path):
        write_report(result, folder.path)
