"""All that the launcher asks of a trainer.

A trainer subclasses `Trainer`, and is listed in `trainers.py`. It must supply the abstract methods. The
defaults of the others suit a plain command that needs no preparation, and starts again when interrupted.
`Auditing` and `LiveDiffing` are further capabilities, which a trainer takes on by subclassing them too.
"""

import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from twinrun.configs import metrics
from twinrun.configs.schema import Config
from twinrun.errors import InputError
from twinrun.formats.audit import Audit
from twinrun.formats.diff import Diff
from twinrun.formats.spec import ModelSize, RunSpec, Settings, Values, digest_of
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
    is_frozen: bool = False
    """Whether `run.code` comes from `code_folder.source`, and each attempt needs a `Workspace` of it."""


class Watch(ABC):
    """Follows one attempt at a run, and keeps the run's folder current."""

    is_already_trained = False
    """Whether earlier attempts took every step, so that no rank should start."""
    is_set_up_wrongly = False
    """After `on_exit`: whether the other runs would fail in the same way, so that none should start."""
    should_stop = False
    """Whether the ranks should be ended now, as after a divergence."""
    gpu_shift = 0
    """By how many GPUs to move each rank, so that a NaN is tried on another."""

    # `on_exit` sets these.
    needs_restart = False
    """Whether the ranks saved and stopped in order to be started again."""
    was_signalled = False
    """Whether they did so because they were told to."""
    has_faulty_gpu = False
    """Whether another attempt on the same nodes would be pointless."""
    knows_error_cause = False
    """Whether `on_exit` returned a better cause than the last exception in the log."""

    @abstractmethod
    def follow(self) -> int:
        """Record the steps that the ranks have printed, unless they do that. Returns the last one."""

    @abstractmethod
    def on_exit(self, *, succeeded: bool) -> str | None:
        """Store the state `finished` or `diverged` once the ranks have ended, or return why not, if known."""


class Checkpointing:
    """How a run resumes. By default it saves nothing, and starts again when it is interrupted."""

    can_pause: ClassVar[bool] = False
    """Whether its ranks save and stop at `run.pause_at`, and can later go on as if they had not."""

    def resuming(self, run: RunSpec, step: int, arguments: list[str]) -> RunSpec:
        """Return the run that stops after `step` and resumes, with these arguments if it needs any."""
        if arguments or not self.can_pause:
            problem = "resumes by itself. Leave resume_args out" if self.can_pause else "cannot resume"
            raise InputError(f"trainer={run.trainer} {problem}.")
        return dataclasses.replace(run, resume_at=step)

    def saved_step(self, folder: Path) -> int | None:
        """Return the step from which a run with this folder of checkpoints would resume."""
        return None

    def can_load(self, folder: Path) -> bool:
        """Return whether the last checkpoint is there, and whole."""
        return False


class Auditing(ABC):
    """The capability to compare two arms' update rules without training."""

    @abstractmethod
    def audit(self, config: Config, workers: Workers) -> Audit:
        """Find the weights whose update rule differs between the config's arms."""

    @abstractmethod
    def audit_planned(self, baseline: RunSpec, candidate: RunSpec, workers: Workers) -> Audit:
        """Audit two runs of a launch. An arm that only the audit cannot build is left unchecked."""


class LiveDiffing(ABC):
    """The capability to hand the candidate the baseline's tensors, stage by stage.

    Without it, `diff` compares recordings of the arms' first steps.
    """

    @abstractmethod
    def diff(self, config: Config, workers: Workers) -> Diff:
        """Find the first stage at which the config's arms differ."""

    @abstractmethod
    def diff_runs(self, config: Config) -> list[RunSpec]:
        """Return runs whose ids cover the code and flags of that diff, so that a search can store it."""

    def smaller_layouts(self, config: Config) -> Iterator[list[str]]:
        """Yield, for each kind of parallelism in the candidate, the overrides that take it away."""
        return iter(())


class Trainer(Checkpointing, ABC):
    name: ClassVar[str]
    """As in `trainer.name`."""
    fingerprints: ClassVar[tuple[str, ...]] = ()
    """Which of `init` and `data` every finished run has stored, for matching the arms."""
    is_recorded: ClassVar[bool] = True
    """Whether the recorder notes the facts of each step. A trainer that logs them itself can do without."""

    # Planning

    def clear_caches(self) -> None:
        """Forget any remembered digests. This is called before each plan, since files may have changed."""

    @abstractmethod
    def arms(self, config: Config) -> list[ArmPair]:
        """Return the first runs, usually one pair. Each has a `seed` flag, and names its trainer."""

    def variant(self, config: Config, values: tuple[Values, Values], workers: Workers) -> ArmPair:
        """Return the first runs with these tuned values in the baseline and in the candidate.

        With `config.ablation` each run has a `held_out`, and trains on the untuned baseline's tokens.
        """
        raise InputError(f"trainer={self.name} cannot act on `tune` or ablation=true.")

    def model_sizes(self, runs: list[RunSpec], workers: Workers) -> dict[str, ModelSize]:
        """Return the sizes that are known before training, by the run's id. Others are read from the logs."""
        return {}

    def replicate(self, arms: ArmPair, index: int, numbers: tuple[int, int]) -> tuple[RunSpec, RunSpec]:
        """Return the pair of runs at this index, with these replicate numbers."""

        def numbered(run: RunSpec, number: int) -> RunSpec:
            seed = int(run.seed) + (index if run.varied == "seed" else 0)
            return dataclasses.replace(run, replicate=number, flags={**run.flags, "seed": seed})

        return numbered(arms.baseline, numbers[0]), numbered(arms.candidate, numbers[1])

    def preparations(self, baseline: RunSpec, candidate: RunSpec) -> list[list[RunSpec]]:
        """Return the short runs that must end before this pair starts, phase by phase."""
        return []

    def fingerprint_run(self, run: RunSpec) -> RunSpec | None:
        """Return the preparation that takes this run's fingerprints before it starts, if one does."""
        return None

    def fingerprint_group(self, run: RunSpec, kind: str) -> object:
        """Return a key. Runs with the same key must agree in their fingerprints of that kind."""
        return run.seed

    def data_fingerprint(self, run: RunSpec, rows: Sequence[Mapping[str, float]]) -> str:
        """Hash the data in these first rows of the run's metrics, to match the arms at an early look."""
        return digest_of([row["batch_hash"] for row in rows])

    def smoke(self, run: RunSpec, steps: int) -> RunSpec:
        """Cut the run to its first steps, with its schedule kept."""
        return dataclasses.replace(run, purpose="smoke", last_step=min(run.first_step + steps, run.last_step))

    # Refusing before anything is spent

    def resolve(self, run: RunSpec, workers: Workers) -> Callable[[], Settings]:
        """Begin to check a run's flags. What this returns waits for its settings, or raises `InputError`."""
        return lambda: {name: str(value) for name, value in run.flags.items()}

    def check_pair(
        self, baseline: RunSpec, candidate: RunSpec, settings: Mapping[str, Settings], workers: Workers
    ) -> None:
        """Raise `InputError` for arms that would not be matched, or whose difference would be ignored."""

    def check_metric(self, name: str, run: RunSpec, settings: Settings) -> None:
        """Raise `InputError` for a metric that this run would not record."""
        if name != metrics.LOSS:
            raise InputError(f"trainer={self.name} does not record metric={name}.")

    def tokens_per_step(self, run: RunSpec, settings: Settings) -> float | None:
        return None

    def why_untested(self, baseline: RunSpec, candidate: RunSpec) -> str | None:
        """Say why training these arms would not exercise their difference. No gate then passes them."""
        return None

    def blind_spots(self, baseline: RunSpec, candidate: RunSpec) -> list[str]:
        """Say why a comparison of these arms proves less than it seems to."""
        return []

    # Training

    @abstractmethod
    def program(self, run: RunSpec, folder: ExperimentFolder, attempt: int, minutes: int | None) -> Program:
        """Return what each rank executes, and write nothing. After `minutes`, the ranks save and stop."""

    @abstractmethod
    def shown(self, run: RunSpec, program: Program) -> str:
        """Spell that program for a dry run."""

    def prepare_attempt(self, run: RunSpec, folder: ExperimentFolder, workers: Workers | None) -> None:
        """Clear away what an interrupted attempt left, and make what the next one starts from."""

    @abstractmethod
    def watch(self, run: RunSpec, folder: ExperimentFolder, attempt: int, workers: Workers | None) -> Watch:
        """Begin to follow an attempt. This is called just before its ranks start."""

    def versions(self, run: RunSpec) -> dict[str, str]:
        """Return the versions that the run's manifest and the report name."""
        return {self.name: run.code.name}

    def files(self, run: RunSpec) -> Files:
        return Files()

    # Queued jobs run copies of the code, so that editing it meanwhile changes nothing.

    def digest_beside_code(self, run: RunSpec) -> str:
        """Hash the files that lie among `run.code`, and that its digest leaves out."""
        return ""

    def relocated(self, run: RunSpec, snapshots: Path, beside_code: str) -> RunSpec:
        """Return the same run, with the same id, reading copies under `snapshots`."""
        return run

    def copy_code(self, run: RunSpec, relocated: RunSpec) -> None:
        """Make those copies."""


def own_packages(run: RunSpec) -> list[Path]:
    """Return the folders on an arm's own PYTHONPATH."""
    on_path = map(Path, run.env.get("PYTHONPATH", "").split(os.pathsep))
    return [folder for folder in on_path if folder.is_absolute() and folder.exists()]
