"""The EXPERIMENT_DIR argument."""

import argparse
from pathlib import Path

from twinrun.errors import InputError
from twinrun.formats.store import ExperimentFolder

_DEFAULT_OUT = "outputs"


def add_experiment_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "experiment_dir",
        nargs="?",
        metavar="EXPERIMENT_DIR",
        help=f"an experiment's folder, or an `out` folder with only one (default: . or {_DEFAULT_OUT})",
    )


def find_experiment(given: str | None) -> ExperimentFolder:
    """Never guesses among several."""
    places = [Path(given).expanduser()] if given else [Path(), Path(_DEFAULT_OUT)]
    for place in places:
        inside = place.glob("*" if place.resolve().name == "experiments" else "experiments/*")
        found = [path for path in (place, *sorted(inside)) if ExperimentFolder(path).plan.is_file()]
        if len(found) == 1:
            return ExperimentFolder(found[0].resolve())
        if found:
            listed = "".join(f"\n  {path}" for path in found)
            raise InputError(f"{place} holds {len(found)} experiments. Name one of them:{listed}")
    raise InputError(
        f"There is no experiment in {' or '.join(map(str, places))}. "
        "Give the folder that its launch printed, OUT/experiments/NAME."
    )
