"""`twinrun sync`: replay a finished experiment to W&B from its run folders."""

import argparse
import os

from twinrun.cli._experiment_dir import add_experiment_argument, find_experiment
from twinrun.cli._publish import require_result
from twinrun.formats.results import Result
from twinrun.launch.plan.experiment import Experiment, Mirror
from twinrun.launch.wandb.mirror import sync
from twinrun.report import PAGE, is_current, write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_argument(parser)
    parser.add_argument("--project", help="the W&B project (default: the launch's wandb_project)")
    parser.add_argument("--entity", help="the W&B team or user (default: the launch's wandb_entity)")
    parser.add_argument(
        "--offline", action="store_true", help="write W&B's offline files, as WANDB_MODE=offline does"
    )


def run(arguments: argparse.Namespace) -> int:
    folder = find_experiment(arguments.experiment_dir)
    experiment = Experiment.load(folder)
    require_result(folder)
    is_offline = arguments.offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled")
    mirror = Mirror(
        mode="offline" if is_offline else "online",
        project=arguments.project or experiment.mirror.project,
        entity=arguments.entity or experiment.mirror.entity,
    )
    if not is_current(result := Result.load(folder.result), folder.path):
        write_report(result, folder.path)
    print(f"W&B: {sync(experiment, folder, mirror, folder.path / PAGE)}")
    return 0
