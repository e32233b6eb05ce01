"""OUT/wandb/: W&B's own files, and a receipt for all that it has taken in full."""

import contextlib
import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from twinrun.formats.spec import RunSpec, digest_of
from twinrun.formats.store import ExperimentFolder, RunFolder
from twinrun.formats.stored_files import read_as, read_json, write_json
from twinrun.launch.plan.experiment import Experiment, WandbProject

_MOST_NEW_IDS = 10


@dataclass(frozen=True)
class _Receipt:
    url: str | None


@dataclass(frozen=True)
class Outbox:
    """Experiments share runs, so they share this folder."""

    out: Path
    target: WandbProject

    @property
    def path(self) -> Path:
        return self.out / "wandb"

    def claim(self, name: str) -> FileLock:
        """Return the lock to hold while sending a run.

        Two launches may follow one run, and only one may send it.
        """
        self._receipt(name).parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self._receipt(name).with_suffix(".lock"), blocking=False)

    def has_sent(self, name: str) -> bool:
        return self._receipt(name).exists()

    def address(self, name: str) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return read_as(_Receipt, self._receipt(name)).url
        return None

    def note_sent(self, name: str, url: str | None) -> None:
        self._receipt(name).parent.mkdir(parents=True, exist_ok=True)
        write_json(self._receipt(name), dataclasses.asdict(_Receipt(url)))

    def run_id(self, name: str) -> str:
        """Return a run's present W&B id. W&B never takes the id of a deleted run again."""
        return f"{name}-{count}" if (count := len(self._deleted_run_markers(name))) else name

    def retire(self, name: str) -> bool:
        """Give this run its next id. Returns False for a server that refuses every one."""
        self._receipt(name).parent.mkdir(parents=True, exist_ok=True)
        count = len(self._deleted_run_markers(name)) + 1
        self._receipt(name).with_suffix(f".deleted-{count}").touch()
        return count % _MOST_NEW_IDS > 0

    def _deleted_run_markers(self, name: str) -> list[Path]:
        return list(self._receipt(name).parent.glob(f"{self._receipt(name).stem}.deleted-*"))

    def _receipt(self, name: str) -> Path:
        # What one project or server has, another has not.
        entity = self.target.entity or os.environ.get("WANDB_ENTITY")
        place = [self.target.mode, self.target.project, entity, os.environ.get("WANDB_BASE_URL")]
        return self.path / "sent" / f"{name}-{digest_of(place)[:8]}.json"


def run_name(stored: RunFolder) -> str:
    """Name a run for W&B: alike across requeues and resumes, and anew when `fresh=true` trains it again."""
    manifest = stored.manifest()
    return f"{manifest.id}-{digest_of(manifest.launched_at)[:6]}"


def group_name(run: RunSpec) -> str:
    """Name a run's W&B group after its arm and recipe.

    W&B averages a group, and one arm's name can stand for several recipes, such as two releases.
    """
    recipe = run.identity()
    recipe.update(replicate=None, init=None)
    if run.varied == "seed":
        recipe["flags"] = {**recipe["flags"], "seed": None}
    return f"{run.arm[:100]}-{digest_of(recipe)[:6]}"


def summary_name(folder: ExperimentFolder) -> str:
    """Name the W&B run of a result after its content.

    W&B cannot take a curve back, so another result is another run. Another command is no other result.
    """
    result = read_json(folder.result)
    return f"summary-{digest_of([folder.path.name, result['comparisons'], result['contrasts']])}"


def workspace_name(experiment: Experiment, folder: ExperimentFolder) -> str:
    return f"workspace-{digest_of([folder.path.name, list(experiment.contrasts)])}"
