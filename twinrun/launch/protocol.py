"""All that a launch asks of the place where its runs train.

A kind of cluster subclasses `Cluster`, and is listed in `clusters.py`.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from twinrun.configs.schema import Config
from twinrun.formats.preview import DryRun
from twinrun.formats.spec import RunSpec, Settings
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.progress import OpenDisplay
from twinrun.launch.runs.folders import has_arrived
from twinrun.processes.workers import Workers


@dataclass(frozen=True, kw_only=True)
class Request:
    """What one launch asks for."""

    config: Config
    experiment: Experiment
    folder: ExperimentFolder
    stale: Collection[str] = ()
    """The ids of stored runs that can no longer be reused."""

    def is_redone(self, run: RunSpec) -> bool:
        return run.id in self.stale or (self.config.fresh and run.purpose in ("train", "record"))

    def has_arrived(self, run: RunSpec) -> bool:
        return has_arrived(run, self.folder.run(run.id)) and not self.is_redone(run)

    def next_attempt(self, run: RunSpec) -> int:
        return 1 if self.is_redone(run) else max(self.folder.run(run.id).attempts(), default=0) + 1


@dataclass(frozen=True, kw_only=True)
class Start:
    """What a launch hands over once nothing is left to refuse."""

    declare: Callable[[], Experiment]
    """Stores the experiment and sets stale runs aside. Call it once, when no other launch can interfere."""
    settings: Mapping[str, Settings]
    workers: Workers
    open_display: OpenDisplay | None
    carry_on: Callable[[str], None]
    """For a scheduler to call, with the experiment's folder, once the runs that it was given have ended."""


class Runner(ABC):
    """Trains the runs of one declared experiment, a phase at a time."""

    def __init__(self, experiment: Experiment, folder: ExperimentFolder) -> None:
        self.experiment, self.folder = experiment, folder

    def first(self, needed: list[RunSpec]) -> list[RunSpec]:
        """Choose what to train now: these runs, or short ones that try them."""
        return needed

    def refusal(self, needed: Sequence[RunSpec]) -> str | None:
        """Say why the budget does not allow these runs, if it does not."""
        return None

    @abstractmethod
    def train(self, needed: Sequence[RunSpec]) -> bool:
        """Return True once they have ended, or False at once if `Start.carry_on` will be called then."""


class Cluster(ABC):
    name: ClassVar[str]
    """As in `cluster.name`."""
    uses_workers: ClassVar[bool] = True
    """Whether its ranks start through `Start.workers`. Otherwise those are ended, to free their memory."""

    def __init__(self, request: Request) -> None:
        """Refuse all that can be refused before the trainer is asked about the arms, and write nothing."""
        self.request = request

    @classmethod  # noqa: B027
    def check_config(cls, config: Config) -> None:
        """Refuse the `cluster` and `budget` keys that would be ignored or misread."""

    def cost(self) -> list[str]:
        """Return the preview's sentences on what the launch will cost."""
        return []

    @abstractmethod
    def dry_run(self) -> DryRun: ...

    @abstractmethod
    def start(self, start: Start) -> contextlib.AbstractContextManager[Runner]: ...

    def wait(self) -> None:  # noqa: B027
        """Wait, after a runner returned False, until the result is stored, or raise why none will be."""
