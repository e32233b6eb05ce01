"""The command line of one rank: a few options of twinrun's, and after `--` torchtitan's own."""

import argparse
import os
import sys
import time
from pathlib import Path

from twinrun.formats.store import RunFolder
from twinrun.harness.torchtitan import source
from twinrun.harness.witness.sitecustomize import Witness

_STARTED = time.monotonic()


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m twinrun.harness.torchtitan")
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--code", help="the folder that holds torchtitan/")
    parser.add_argument("--run", type=Path, help="the run folder that gets each step's metrics")
    parser.add_argument("--attempt", type=int, default=1)
    parser.add_argument("--last-step", type=int, help="stop there, and keep the schedule")
    parser.add_argument("--pause-at", type=int, help="save and stop at this step")
    parser.add_argument("--minutes", type=float, help="save and stop after these")
    parser.add_argument("--data-streams", type=int, help="take the batches of this data-parallel degree")
    parser.add_argument("words", nargs="+", help="torchtitan's own, after --")
    return parser.parse_args(words)


def main() -> None:
    Witness().report()
    given = _parse(sys.argv[1:])
    source.load(given.code, given.device)
    train(sys.argv[1:])
    if given.run:
        # Tearing torch down takes seconds, and can abort a process that has done its work.
        os._exit(0)


def train(words: list[str]) -> None:
    """Train in a process that has loaded torchtitan."""
    from twinrun.harness.torchtitan import training

    given = _parse(words)
    deadline = given.minutes and _STARTED + 60 * given.minutes
    orders = given.run and training.Orders(
        RunFolder(given.run), given.attempt, given.last_step, deadline, given.pause_at
    )
    training.train(given.words, orders, given.data_streams)
