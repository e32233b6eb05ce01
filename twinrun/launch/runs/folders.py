"""Bring planned runs into being on disk, and tell which still need training."""

import importlib.metadata
import platform
from collections.abc import Iterable

from filelock import Timeout

from twinrun.errors import InputError, RunFailedError
from twinrun.formats.spec import RunSpec, Settings
from twinrun.formats.store import ENDED, ExperimentFolder, Manifest, RunFolder
from twinrun.frameworks.frozen import code_folder
from twinrun.frameworks.trainers import trainer_of

_FAILURES = {
    "train": "Run {run.name} failed",
    "preflight": "Arm {run.arm} cannot start where it is to train",
    "init": "Arm {run.arm} could not take its first step",
    "check": "Arm {run.arm} could not load the checkpoint that the runs start from",
    "record": "Arm {run.arm} failed in the steps that were to be recorded",
    "smoke": "Arm {run.arm} failed its smoke run",
}
HOW_TO_RESUME = "The other runs are kept. Repeat the command to resume what failed."


def has_ended(stored: RunFolder) -> bool:
    """Tell whether the run has its result."""
    return stored.exists() and stored.manifest().state in ENDED


def has_saved(run: RunSpec, stored: RunFolder, step: int | None) -> bool:
    """Tell whether its steps up to this one are recorded, and would not be trained again if it resumed."""
    if step is None or (trainer_of(run).saved_step(stored.checkpoints) or 0) < step:
        return False
    return stored.exists() and stored.unbroken_until() >= step


def has_arrived(run: RunSpec, stored: RunFolder) -> bool:
    """Tell whether it has come as far as it is asked to: to its pause, or else to its end."""
    return has_ended(stored) or has_saved(run, stored, run.pause_at)


def create(run: RunSpec, stored: RunFolder, settings: Settings, launched_at: str) -> None:
    """Write the manifest of a run that has none. The caller holds its claim."""
    if stored.exists():
        return
    versions = {
        **run.versions,
        **trainer_of(run).versions(run),
        **({"container": run.container.name} if run.container else {"python": platform.python_version()}),
        "twinrun": importlib.metadata.version("twinrun"),
    }
    stored.create(
        Manifest(
            id=run.id,
            arm=run.arm,
            replicate=run.replicate,
            config=run.identity(),
            first_step=run.first_step,
            last_step=run.last_step,
            settings=settings,
            versions=versions,
            launched_at=launched_at,
        )
    )


def freeze_code(arms: Iterable[RunSpec], folder: ExperimentFolder) -> None:
    """Copy the code of the arms that run from a frozen copy, so that later edits do not reach them."""
    for code in {arm.code for arm in arms if trainer_of(arm).files(arm).is_frozen}:
        code_folder.freeze(code, folder.out)


def failure_of(run: RunSpec) -> str:
    return _FAILURES[run.purpose].format(run=run)


def raise_failures(runs: Iterable[RunSpec], folder: ExperimentFolder) -> None:
    """Name each run that failed, with its log. A preparation that fails is bad input: no run has started."""
    failed = [
        run for run in runs if folder.run(run.id).exists() and folder.run(run.id).manifest().state == "failed"
    ]
    # An arm's preparations, one for each seed, tend to fail alike.
    logs = {}
    for run in failed:
        stored = folder.run(run.id)
        logs[f"{failure_of(run)}: {stored.manifest().error}"] = stored.log(stored.attempts()[-1])
    lines = [f"{failure}\nIts log is {log}" for failure, log in logs.items()]
    if any(run.purpose in ("train", "record") for run in failed):
        raise RunFailedError("\n".join([*lines, HOW_TO_RESUME]))
    if failed:
        raise InputError("\n".join(lines))


def set_aside(runs: Iterable[RunSpec], folder: ExperimentFolder) -> None:
    """Make room to train these runs again, keeping what they recorded."""
    for run in runs:
        if (stored := folder.run(run.id)).exists():
            try:
                with stored.claim().acquire(blocking=False):
                    stored.set_aside()
            except Timeout:
                raise InputError(
                    f"{stored.path} is to be trained again, and another launch is training it. End that."
                ) from None
