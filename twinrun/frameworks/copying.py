"""Copy a tree of code, so that the copy appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from twinrun.errors import InputError


def copy_whole(root: Path, files: Iterable[Path], target: Path, is_intact: Callable[[Path], bool]) -> None:
    """Copy the files to `target` atomically.

    Does nothing if `target` exists. The caller holds the submission lock.
    """
    if target.is_dir():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        copy = Path(scratch, "copy")
        for file in files:
            (copy / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            # With its time, so that the bytecode beside it stays valid.
            shutil.copy2(file, copy / file.relative_to(root))
        if not is_intact(copy):
            raise InputError(f"The code in {root} changed during the launch. Launch again.")
        copy.rename(target)


def files_under(folder: Path) -> Iterator[Path]:
    """Yield a folder's files, also those behind links, which `rglob` passes over and an import does not."""
    for parent, inner, names in os.walk(folder, followlinks=True):
        if links := [name for name in inner if Path(parent, name).is_symlink()]:
            above = {ancestor.resolve() for ancestor in Path(parent, "_").parents}
            inner[:] = [
                name for name in inner if name not in links or Path(parent, name).resolve() not in above
            ]
        yield from (file for name in names if (file := Path(parent, name)).is_file())
