"""torchtitan's checkpoints: a folder `step-N` for each, whose `.metadata` is written last."""

import shutil
from pathlib import Path


def of_step(folder: Path, step: int) -> Path:
    """Return the folder of the checkpoint at this step."""
    return folder / f"step-{step}"


def saved_step(folder: Path) -> int | None:
    return max((step for step in _steps(folder) if _is_whole(of_step(folder, step))), default=None)


def repair(folder: Path, recorded_until: int) -> None:
    """Delete those that were cut off, and those from which a resumed run would leave a gap in its record."""
    for step in _steps(folder):
        if step > recorded_until or not _is_whole(of_step(folder, step)):
            shutil.rmtree(of_step(folder, step))


def _steps(folder: Path) -> list[int]:
    numbers = (checkpoint.name.removeprefix("step-") for checkpoint in folder.glob("step-*"))
    return [int(number) for number in numbers if number.isdecimal()]


def _is_whole(checkpoint: Path) -> bool:
    return (checkpoint / ".metadata").is_file() and any(checkpoint.glob("*.distcp"))
