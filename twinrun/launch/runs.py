"""Bring planned runs into being on disk, and tell which still need training."""

import importlib.metadata
import platform
from collections.abc import Iterable

from filelock import Timeout

from twinrun.errors import InputError
from twinrun.launch.resolve import Settings
from twinrun.spec import RunSpec
from twinrun.store import ExperimentFolder, Manifest, RunFolder


def has_ended(stored: RunFolder) -> bool:
    """Whether the run has its result. One that diverged would only diverge again."""
    return stored.exists() and stored.manifest().state in ("finished", "diverged")


def create(run: RunSpec, stored: RunFolder, settings: Settings, launched_at: str) -> None:
    """Write the manifest of a run that has none. The caller holds its claim."""
    if stored.exists():
        return
    versions = {
        **run.versions,
        "megatron": run.code.name,
        "python": platform.python_version(),
        "twinrun": importlib.metadata.version("twinrun"),
    }
    stored.create(
        Manifest(
            id=run.id,
            arm=run.arm,
            replicate=run.replicate,
            config=run.identity(),
            settings=settings,
            versions=versions,
            launched_at=launched_at,
        )
    )


def set_aside(runs: Iterable[RunSpec], folder: ExperimentFolder) -> None:
    """Make room to train these runs again, keeping what they recorded."""
    for run in runs:
        if (stored := folder.run(run.id)).exists():
            try:
                with stored.claim().acquire(blocking=False):
                    stored.set_aside()
            except Timeout:
                raise InputError(
                    f"fresh=true: another launch is training {stored.path}. End it first."
                ) from None
