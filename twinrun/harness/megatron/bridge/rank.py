"""The command line of one rank: a few options of twinrun's, and after `--` the recipe and its overrides."""

import argparse
import os
import sys
from pathlib import Path

from twinrun.formats.store import RunFolder
from twinrun.harness.megatron.bridge import source
from twinrun.harness.witness.sitecustomize import Witness


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m twinrun.harness.megatron.bridge")
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--code", required=True, help="the folder that holds megatron/core")
    parser.add_argument("--folder", action="append", help="that of megatron/bridge, then its dependencies")
    parser.add_argument("--cache", type=Path, required=True, help="for the compiled index builder")
    parser.add_argument("--run", type=Path, required=True, help="the run folder that gets the metrics")
    parser.add_argument("--attempt", type=int, default=1)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    return parser.parse_args(words)


def main() -> None:
    Witness().report()
    given = _parse(sys.argv[1:])
    source.load(given.code, given.device, given.folder)
    train(given.folder, sys.argv[1:])
    # Tearing torch down takes seconds, and can abort a process that has done its work.
    os._exit(0)


def train(folders: list[str], words: list[str]) -> None:
    """Train in a process that has loaded the Bridge in `folders`."""
    from twinrun.harness.megatron import cpu_pretrain
    from twinrun.harness.megatron.bridge import recipe, training

    given = _parse(words)
    if given.device == "cpu":
        cpu_pretrain.supply_dataset_helpers(given.cache)
    config = recipe.build(given.recipe, given.overrides, on_a_cpu=given.device == "cpu")
    training.train(config, RunFolder(given.run), given.attempt)
