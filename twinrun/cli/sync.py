"""`twinrun sync`: replay a finished experiment to W&B from its run folders."""

import argparse

from twinrun.cli._experiment_dir import add_experiment_argument
from twinrun.workflows.publish import sync_experiment
from twinrun.workflows.stored import find_experiment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_argument(parser)
    parser.add_argument("--project", help="the W&B project (default: the launch's wandb_project)")
    parser.add_argument("--entity", help="the W&B team or user (default: the launch's wandb_entity)")
    parser.add_argument(
        "--offline", action="store_true", help="write W&B's offline files, as WANDB_MODE=offline does"
    )


def run(arguments: argparse.Namespace) -> int:
    folder = find_experiment(arguments.experiment_dir)
    address = sync_experiment(
        folder, project=arguments.project, entity=arguments.entity, offline=arguments.offline
    )
    print(f"W&B: {address}")
    return 0
