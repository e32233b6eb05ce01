"""All that the launcher asks of a trainer.

A trainer subclasses `Trainer`, and is listed in `trainers.py`. It must supply the abstract methods. The
defaults of the others suit a plain command that needs no preparation, and starts again when interrupted.
"""

import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from twinrun.configs import metrics
from twinrun.configs.schema import Config
from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec, Settings, digest_of
from twinrun.formats.store import ExperimentFolder
from twinrun.processes.programs import Program
from twinrun.processes.workers import Workers


@dataclass(frozen=True)
class ArmPair:
    """The first run of each arm of one comparison."""

    baseline: RunSpec
    candidate: RunSpec
    notes: list[str] = field(default_factory=list)
    """What the user should know before they train."""
    label: str = ""
    """Tells it from the others, where one config makes several comparisons."""


@dataclass(frozen=True)
class Files:
    """What a run reads and writes outside its own folder. Reuse, and a container's mounts, go by this."""

    named: Mapping[str, list[Path]] = field(default_factory=dict)
    """The files that the run's id does not cover, under the flag or word that names them."""
    caches: Sequence[Path] = ()
    """Folders that the run fills. What it reads there does not make it stale."""
    libraries: Mapping[str, Path] = field(default_factory=dict)
    """Folders in which every file that is read counts, each under a label that outlasts a move or a copy."""
    scripts: Mapping[str, Path] = field(default_factory=dict)
    """The same, for folders that may also hold the user's outputs and caches."""
    is_in_id: Callable[[Path], bool] = lambda _: False
    """Whether the run's id covers a file already."""
    others: Sequence[Path] = ()
    """Any other folder that the run needs."""


class Watch(ABC):
    """Follows one attempt at a run, and keeps the run's folder current."""

    goes_on = False
    """Once settled: whether the ranks saved and stopped in order to be started again."""
    was_signalled = False
    """Once settled: whether they did so because they were told to."""
    has_faulty_gpu = False
    """Once settled: whether another attempt on the same nodes would be pointless."""
    explains_errors = False
    """Once settled: whether `settle` knows the cause better than the last exception in the log does."""
    must_end = False
    """Whether the ranks should be ended now, as after a divergence."""
    has_nothing_left = False
    """Whether all was trained before, so that no rank should start."""
    gpu_shift = 0
    """By how many GPUs to move each rank, so that a NaN is tried on another."""

    @abstractmethod
    def follow(self) -> int:
        """Record the steps that the ranks have printed, unless they do that. Returns the last one."""

    @abstractmethod
    def settle(self, *, succeeded: bool) -> str | None:
        """The ranks have ended. Store the state `finished` or `diverged`, or return why not, if known."""


class Trainer(ABC):
    name: ClassVar[str]
    """As in `trainer.name`."""
    fingerprints: ClassVar[tuple[str, ...]] = ()
    """Which of `init` and `data` every finished run has stored, for matching the arms."""
    is_nudged_by_the_recorder: ClassVar[bool] = False
    """Whether a `nudged` run needs the recorder for that, since the trainer has no init to copy."""
    can_be_audited: ClassVar[bool] = False
    can_pause: ClassVar[bool] = False
    """Whether its ranks save and stop at `run.pause_at`, and can later go on as if they had not."""

    # Planning

    def forget_files(self) -> None:  # noqa: B027
        """Called before each plan, for a trainer that remembers digests: its files may have changed."""

    @abstractmethod
    def arms(self, config: Config) -> list[ArmPair]:
        """Usually one pair. Each run has a `seed` among its flags, and names the trainer that trains it."""

    def replicate(self, arms: ArmPair, index: int, numbers: tuple[int, int]) -> tuple[RunSpec, RunSpec]:
        """The pair of runs at this index, with these replicate numbers."""

        def numbered(run: RunSpec, number: int) -> RunSpec:
            seed = int(run.seed) + (index if run.varied == "seed" else 0)
            return dataclasses.replace(run, replicate=number, flags={**run.flags, "seed": seed})

        return numbered(arms.baseline, numbers[0]), numbered(arms.candidate, numbers[1])

    def preparations(self, baseline: RunSpec, candidate: RunSpec) -> list[list[RunSpec]]:
        """The short runs that must end before this pair starts, phase by phase."""
        return []

    def check_of(self, run: RunSpec) -> RunSpec | None:
        """The preparation that takes this run's fingerprints before it starts, if one does."""
        return None

    def decides_fingerprint(self, run: RunSpec, kind: str) -> object:
        """Runs that are equal in this must agree in their fingerprints of that kind."""
        return run.seed

    def data_fingerprint(self, run: RunSpec, rows: Sequence[Mapping[str, float]]) -> str:
        """Of the data in these first rows of the run's metrics, for matching the arms at an early look."""
        return digest_of([row["batch_hash"] for row in rows])

    def smoke(self, run: RunSpec, steps: int) -> RunSpec:
        """The run's first steps, with its schedule kept."""
        return dataclasses.replace(run, purpose="smoke", last_step=min(run.first_step + steps, run.last_step))

    # Refusing before anything is spent

    def resolve(self, run: RunSpec, workers: Workers) -> Callable[[], Settings]:
        """Begin to check a run's flags. What this returns waits for its settings, or raises `InputError`."""
        return lambda: {name: str(value) for name, value in run.flags.items()}

    def check_pair(  # noqa: B027
        self, baseline: RunSpec, candidate: RunSpec, settings: Mapping[str, Settings], workers: Workers
    ) -> None:
        """Raise `InputError` for arms that would not be matched, or whose difference would be ignored."""

    def check_metric(self, name: str, run: RunSpec, settings: Settings) -> None:
        """Raise `InputError` for a metric that this run would not record."""
        if name != metrics.LOSS:
            raise InputError(f"trainer={self.name} does not record metric={name}.")

    def tokens_per_step(self, run: RunSpec, settings: Settings) -> float | None:
        return None

    def blind_spots(self, baseline: RunSpec, candidate: RunSpec) -> list[str]:
        """Why a comparison of these arms proves less than it seems to."""
        return []

    # Training

    @abstractmethod
    def program(self, run: RunSpec, folder: ExperimentFolder, attempt: int, minutes: int | None) -> Program:
        """What each rank executes. After `minutes`, the ranks should save and stop. This writes nothing."""

    @abstractmethod
    def shown(self, run: RunSpec, program: Program) -> str:
        """That program, as a dry run shows it."""

    def make_ready(self, run: RunSpec, folder: ExperimentFolder, workers: Workers | None) -> None:  # noqa: B027
        """Clear away what an interrupted attempt left, and make what the next one starts from."""

    @abstractmethod
    def watch(self, run: RunSpec, folder: ExperimentFolder, attempt: int, workers: Workers | None) -> Watch:
        """Called just before the ranks start."""

    def versions(self, run: RunSpec) -> dict[str, str]:
        """For the run's manifest and the report."""
        return {self.name: run.code.name}

    def saved_step(self, folder: Path) -> int | None:
        """The step from which a run with this folder of checkpoints would resume."""
        return None

    def can_load(self, folder: Path) -> bool:
        """Whether the last checkpoint is there, and whole."""
        return False

    def files(self, run: RunSpec) -> Files:
        return Files()

    # Queued jobs run copies of the code, so that editing it meanwhile changes nothing.

    def digest_beside_code(self, run: RunSpec) -> str:
        """Of the files that lie among `run.code`, and that its digest leaves out."""
        return ""

    def relocated(self, run: RunSpec, snapshots: Path, beside_code: str) -> RunSpec:
        """The same run, with the same id, reading copies under `snapshots`."""
        return run

    def copy_code(self, run: RunSpec, relocated: RunSpec) -> None:  # noqa: B027
        """Make those copies."""


def own_packages(run: RunSpec) -> list[Path]:
    """The folders on an arm's own PYTHONPATH."""
    on_path = map(Path, run.env.get("PYTHONPATH", "").split(os.pathsep))
    return [each for each in on_path if each.is_absolute() and each.exists()]
