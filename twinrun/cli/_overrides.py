"""The one comparison that `audit` and `diff` are asked about."""

import argparse
from pathlib import Path

from twinrun.configs.compose import compose
from twinrun.configs.schema import Config
from twinrun.errors import InputError


def add_override_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="as for launch, such as arm=gtp64 optimizer=muon"
    )
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="a folder with your own configs")


def one_comparison(arguments: argparse.Namespace) -> Config:
    comparisons = compose(arguments.overrides, config_dir=arguments.config_dir).comparisons
    if len(comparisons) > 1:
        raise InputError(
            f"That experiment has {len(comparisons)} comparisons, and this command takes one. "
            "Give its overrides, such as arm=gtp64 optimizer=muon."
        )
    return next(iter(comparisons.values()))
