"""The EXPERIMENT_DIR argument."""

import argparse

from twinrun.workflows.stored import DEFAULT_OUT


def add_experiment_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "experiment_dir",
        nargs="?",
        metavar="EXPERIMENT_DIR",
        help=f"an experiment's folder, or an `out` folder with only one (default: . or {DEFAULT_OUT})",
    )
