"""Housekeeping around a folder of Megatron's checkpoints."""

import shutil
from pathlib import Path

from twinrun.stored_files import write_whole

_TRACKER = "latest_checkpointed_iteration.txt"
_TRAIN_STATE = "train_state.pt"


def saved_step(folder: Path) -> int | None:
    """The step of the last complete checkpoint. Megatron names it only once it is whole."""
    tracker = folder / _TRACKER
    named = tracker.read_bytes().strip() if tracker.is_file() else b""
    return int(named) if named.isdigit() else None


def of_step(folder: Path, step: int) -> Path:
    return folder / f"iter_{step:07d}"


def prune(folder: Path, recorded: int) -> None:
    """Delete the checkpoints before the one that a run would resume from. Safe while ranks are saving."""
    kept = _last_until(folder, min(saved_step(folder) or 0, recorded)) or 0
    for step in _steps(folder):
        if step < kept:
            shutil.rmtree(of_step(folder, step))


def repair(folder: Path, recorded: int) -> None:
    """Keep only the last whole checkpoint that the recorded steps reach. No rank may be running.

    From a later one, the run would end with a hole in its curve.
    """
    saved = saved_step(folder)
    if saved is None and (folder / _TRACKER).is_file():
        # A kill came while Megatron rewrote the tracker, so the newest checkpoint is whole.
        saved = max(_steps(folder), default=None)
    if (kept := _last_until(folder, min(saved or 0, recorded))) is None:
        (folder / _TRACKER).unlink(missing_ok=True)
    else:
        write_whole(folder / _TRACKER, str(kept).encode())
    for step in _steps(folder):
        if step != kept:
            shutil.rmtree(of_step(folder, step))
    # From 0.21, Megatron resumes by a copy of this file, which a kill can leave empty or of another step.
    (folder / f"latest_{_TRAIN_STATE}").unlink(missing_ok=True)
    for state in folder.glob(f"iter_*/{_TRAIN_STATE}"):
        shutil.copyfile(state, folder / f"latest_{_TRAIN_STATE}")


def _last_until(folder: Path, limit: int) -> int | None:
    return max((step for step in _steps(folder) if step <= limit), default=None)


def _steps(folder: Path) -> list[int]:
    names = (checkpoint.name.removeprefix("iter_") for checkpoint in folder.glob("iter_*"))
    return [int(name) for name in names if name.isdecimal()]
