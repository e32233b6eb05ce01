"""Mirror runs to W&B while they train."""

import contextlib
from collections.abc import Iterator, Sequence

from twinrun.launch.experiment import Experiment
from twinrun.spec import RunSpec
from twinrun.store import ExperimentFolder


@contextlib.contextmanager
def mirroring(experiment: Experiment, folder: ExperimentFolder, runs: Sequence[RunSpec]) -> Iterator[None]:
    """Wraps the training of `runs`."""
    yield
