"""Housekeeping around the checkpoints that Megatron writes into a run folder."""

import shutil
from pathlib import Path

_TRACKER = "latest_checkpointed_iteration.txt"


def keep_only(folder: Path, step: int) -> None:
    """Delete the checkpoints other than that of `step`, which must be complete."""
    for checkpoint in folder.glob("iter_*"):
        if _step_of(checkpoint) != step:
            shutil.rmtree(checkpoint)


def repair(folder: Path) -> None:
    """Undo what a kill in the middle of a save leaves behind."""
    tracker = folder / _TRACKER
    named = tracker.read_text(encoding="utf-8").strip() if tracker.exists() else None
    if named == "":
        # Megatron empties the tracker only once the new checkpoint is whole.
        named = str(max(map(_step_of, folder.glob("iter_*"))))
        tracker.write_text(named, encoding="utf-8")
    keep_only(folder, int(named or -1))


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("iter_"))
