"""Housekeeping around a folder of Megatron's checkpoints."""

import shutil
from pathlib import Path

_TRACKER = "latest_checkpointed_iteration.txt"
_TRAIN_STATE = "train_state.pt"


def saved_step(folder: Path) -> int | None:
    """The step of the last complete checkpoint. Megatron names it only once it is whole."""
    tracker = folder / _TRACKER
    named = tracker.read_bytes().strip() if tracker.is_file() else b""
    return int(named) if named.isdigit() else None


def of_step(folder: Path, step: int) -> Path:
    return folder / f"iter_{step:07d}"


def prune(folder: Path) -> None:
    """Delete the checkpoints before the last complete one. Safe while ranks are saving."""
    latest = saved_step(folder) or 0
    for step in _steps(folder):
        if step < latest:
            shutil.rmtree(of_step(folder, step))


def repair(folder: Path) -> None:
    """Undo what a kill in the middle of a save leaves behind. No rank may be running."""
    if (folder / _TRACKER).is_file() and saved_step(folder) is None:
        # The kill came while Megatron rewrote the tracker, so the newest checkpoint is whole.
        (folder / _TRACKER).write_text(str(max(_steps(folder))), encoding="utf-8")
    for step in _steps(folder):
        if step != saved_step(folder):
            shutil.rmtree(of_step(folder, step))
    # From 0.21, Megatron resumes by a copy of this file, which a kill can leave empty or of another step.
    (folder / f"latest_{_TRAIN_STATE}").unlink(missing_ok=True)
    for state in folder.glob(f"iter_*/{_TRAIN_STATE}"):
        shutil.copyfile(state, folder / f"latest_{_TRAIN_STATE}")


def _steps(folder: Path) -> list[int]:
    names = (checkpoint.name.removeprefix("iter_") for checkpoint in folder.glob("iter_*"))
    return [int(name) for name in names if name.isdecimal()]
