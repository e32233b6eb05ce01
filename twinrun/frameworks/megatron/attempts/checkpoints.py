"""Housekeeping around a folder of Megatron's checkpoints."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path
from typing import Any

from twinrun.formats.stored_files import write_whole

_TRACKER = "latest_checkpointed_iteration.txt"
_TRAIN_STATE = "train_state.pt"


def saved_step(folder: Path) -> int | None:
    """Return the step of the last complete checkpoint. Megatron names it only once it is whole."""
    tracker = folder / _TRACKER
    named = tracker.read_bytes().strip() if tracker.is_file() else b""
    return int(named) if named.isdigit() else None


def of_step(folder: Path, step: int) -> Path:
    """Return the folder of the checkpoint at this step."""
    return folder / f"iter_{step:07d}"


def prune(folder: Path, recorded: int) -> None:
    """Delete the checkpoints before the one that a run would resume from. Safe while ranks are saving."""
    kept = _last_until(folder, min(saved_step(folder) or 0, recorded)) or 0
    for step in _steps(folder):
        if step < kept:
            shutil.rmtree(of_step(folder, step))


def repair(folder: Path, recorded: int) -> None:
    """Go back to the last whole checkpoint that the recorded steps reach. No rank may be running.

    From a later one, the run would end with a hole in its curve.
    """
    saved = saved_step(folder)
    if saved is None and (folder / _TRACKER).is_file():
        # A kill came while Megatron rewrote the tracker, so the newest checkpoint is whole.
        saved = max(_steps(folder), default=None)
    reached = sorted((step for step in _steps(folder) if step <= min(saved or 0, recorded)), reverse=True)
    if (kept := next((step for step in reached if is_whole(of_step(folder, step))), None)) is None:
        (folder / _TRACKER).unlink(missing_ok=True)
    else:
        write_whole(folder / _TRACKER, str(kept).encode())
    for step in _steps(folder):
        if kept is None or step > kept:
            shutil.rmtree(of_step(folder, step))
    # From 0.21, Megatron resumes by a copy of this file, which a kill can leave empty or of another step.
    (folder / f"latest_{_TRAIN_STATE}").unlink(missing_ok=True)
    if kept is not None and (state := of_step(folder, kept) / _TRAIN_STATE).exists():
        shutil.copyfile(state, folder / f"latest_{_TRAIN_STATE}")


def last_is_whole(folder: Path) -> bool:
    return (step := saved_step(folder)) is not None and is_whole(of_step(folder, step))


def is_whole(checkpoint: Path) -> bool:
    """Tell whether every file is as long as the index says. A crash or a full disk can cut one afterwards."""
    try:
        with (checkpoint / ".metadata").open("rb") as file:
            places = [entry.state for entry in _IndexReader(file).load().state["storage_data"].values()]
        sizes = {
            name: (checkpoint / name).stat().st_size for name in {place["relative_path"] for place in places}
        }
        json.loads((checkpoint / "metadata.json").read_bytes())
    except (OSError, EOFError, ValueError, pickle.UnpicklingError):
        return False
    holds_all = all(place["offset"] + place["length"] <= sizes[place["relative_path"]] for place in places)
    described = all(file.stat().st_size for file in checkpoint.glob("*.yaml"))
    return holds_all and described and all(map(zipfile.is_zipfile, checkpoint.glob("*.pt")))


class _Inert:
    """Stands for every class in a checkpoint's index, so that reading it needs no torch and runs no code."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setitem__(self, *_: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert


def _last_until(folder: Path, limit: int) -> int | None:
    return max((step for step in _steps(folder) if step <= limit), default=None)


def _steps(folder: Path) -> list[int]:
    names = (checkpoint.name.removeprefix("iter_") for checkpoint in folder.glob("iter_*"))
    return [int(name) for name in names if name.isdecimal()]
