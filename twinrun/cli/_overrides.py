"""The arguments with which `audit` and `diff` are told the two arms."""

import argparse
from pathlib import Path


def add_override_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="NAME=VALUE", help="as for launch, such as arm=gtp64 optimizer=muon"
    )
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="a folder with your own configs")
