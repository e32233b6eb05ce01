"""Find, fingerprint and copy the torchtitan that a config names."""

import importlib.metadata
from collections.abc import Iterator
from pathlib import Path

from twinrun.errors import InputError
from twinrun.formats.spec import Source, digest_of, file_digest
from twinrun.frameworks import revisions
from twinrun.frameworks.copying import copy_whole, files_under

_PACKAGES = ("torchtitan", "torchtitan_recipes")


def installed(package: str) -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        raise InputError(
            f"trainer=torchtitan needs {package}, which is not installed. Install twinrun[torchtitan] "
            "(`pip install '.[torchtitan]'` in a checkout), on Linux."
        ) from None


def torchtitan(path: str | None) -> Source:
    """Identify the torchtitan to run: a checkout, or else the installed release."""
    if path:
        folder = Path(path).expanduser().resolve()
        name = revisions.name_of(folder)
    elif _holds_one(Path.cwd()):
        raise InputError("The working folder holds a torchtitan. Add code.path=. to train with it.")
    else:
        release = installed("torchtitan")
        folder, name = Path(str(release.locate_file(""))), f"torchtitan-{release.version}"
    if not _holds_one(folder):
        raise InputError(f"{folder} has no torchtitan/train.py. Set code.path to a checkout of torchtitan.")
    return Source(name=name, path=str(folder), digest=_digest(folder))


def copy(code: Source, target: Path) -> None:
    folder = Path(code.path)
    copy_whole(folder, _files(folder), target, lambda made: _digest(made) == code.digest)


def _holds_one(folder: Path) -> bool:
    return (folder / "torchtitan/train.py").is_file()


def _files(folder: Path) -> Iterator[Path]:
    return (file for package in _PACKAGES for file in files_under(folder / package))


def _digest(folder: Path) -> str:
    source_files = (file for file in _files(folder) if "__pycache__" not in file.parts)
    return digest_of({str(file.relative_to(folder)): file_digest(file) for file in source_files})
