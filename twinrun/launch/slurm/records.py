"""What a SLURM launch stores beside the runs, for the jobs that carry on after it has returned."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from twinrun.configs.cluster_schema import Budget, ClusterConfig
from twinrun.errors import InputError, RunFailedError, TwinrunError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder, RunFolder
from twinrun.formats.stored_files import read_as, write_json
from twinrun.launch.runs.folders import has_saved
from twinrun.launch.slurm.snapshot import JobSnapshot


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The settings with which every job of one launch runs."""

    cluster: ClusterConfig
    budget: Budget
    workdir: str
    snapshot: JobSnapshot
    exported: dict[str, str] = field(default_factory=dict)
    """As in `Inheritance`. A job has the variables of the launch that submitted it, not of a later one."""


@dataclass(kw_only=True)
class Tries:
    """The jobs that this launch has submitted for one run."""

    earlier_attempts: int
    """Those of earlier launches, which do not count as restarts."""
    job_ids: list[str] = field(default_factory=list)
    pause_at: int | None = None
    """The early look that these jobs were to reach. What follows it is counted anew."""


@dataclass(kw_only=True)
class Submission:
    """The latest SLURM launch of an experiment. Hold `folder.submitting()` to change it."""

    setup: Setup
    launched_at: str
    runs: dict[str, Tries] = field(default_factory=dict)
    analysis_job_id: str | None = None

    @classmethod
    def load(cls, folder: ExperimentFolder) -> Self:
        return read_as(cls, folder.submission)

    def save(self, folder: ExperimentFolder) -> None:
        write_json(folder.submission, dataclasses.asdict(self))

    def open_tries(self, run: RunSpec, stored: RunFolder) -> Tries | None:
        """Return the run's jobs, or None if it has had none or they have reached their early look."""
        tries = self.runs.get(run.id)
        return None if tries is None or has_saved(run, stored, tries.pause_at) else tries

    def restarts(self, run: RunSpec, stored: RunFolder) -> int:
        """Count the run's restarts in this launch, including jobs that ended before their ranks started."""
        tries = self.runs.get(run.id, Tries(earlier_attempts=0))
        usages = map(stored.usage, stored.attempts()[tries.earlier_attempts :])
        unplanned = sum(not (path.exists() and read_as(Usage, path).was_planned) for path in usages)
        return max(unplanned, len(tries.job_ids), 1) - 1


@dataclass(frozen=True)
class ArmSettings:
    """What the trainer resolved at the launch, for the manifests of runs that are added later."""

    arms: dict[str, dict[str, str]]
    """By the id of each arm's first run."""

    @classmethod
    def load(cls, folder: ExperimentFolder) -> Self:
        return read_as(cls, folder.arm_settings)

    def save(self, folder: ExperimentFolder) -> None:
        write_json(folder.arm_settings, dataclasses.asdict(self))


@dataclass(frozen=True)
class Stop:
    """Why an experiment ended without a result. While this is stored, no job of it trains or submits."""

    message: str
    exit_status: int

    @classmethod
    def load(cls, folder: ExperimentFolder) -> Self | None:
        return read_as(cls, folder.stop) if folder.stop.exists() else None

    def save(self, folder: ExperimentFolder) -> None:
        write_json(folder.stop, dataclasses.asdict(self))

    def error(self) -> TwinrunError:
        kinds = {kind.exit_status: kind for kind in (InputError, RunFailedError)}
        return kinds.get(self.exit_status, TwinrunError)(self.message)


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What one attempt has cost so far. It is rewritten as the attempt goes, so a lost node loses little."""

    experiment: str
    """The name of the experiment's folder. Another experiment that reuses the run does not pay for it."""
    job_id: str
    gpus: int
    seconds: float
    saved_step: int
    """Of the run's last checkpoint, or 0."""
    has_crashed: bool = False
    was_planned: bool = False
    """Whether the trainer stopped by design, as at a change of the batch size. What follows is no restart."""

    @classmethod
    def of(cls, stored: RunFolder) -> list[Self]:
        paths = map(stored.usage, stored.attempts())
        return [read_as(cls, path) for path in paths if path.exists()]

    def save(self, path: Path) -> None:
        write_json(path, dataclasses.asdict(self))
