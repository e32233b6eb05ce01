"""Copies of the code that queued jobs run, so that editing or upgrading it meanwhile changes nothing.

They lie in `out`, which every node and container can read, under names made of their contents.
"""

import dataclasses
import importlib.resources
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from twinrun.configs.schema import Code
from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec, Source, digest_of, file_digest
from twinrun.frameworks.megatron.arms import inputs, sources

_PACKAGE = Path(str(importlib.resources.files("twinrun")))


@dataclass(frozen=True)
class Snapshot:
    folder: str
    twinrun_digest: str
    beside_code: dict[str, str] = field(default_factory=dict)
    """For each Megatron's folder, a digest of the files that its own digest leaves out."""

    @classmethod
    def planned(cls, folder: Path, arms: Iterable[RunSpec] = ()) -> Self:
        """Where the copies will be. Nothing is written before `take`."""
        beside_code = {code: _data_digest(Path(code, "megatron")) for code in {arm.code.path for arm in arms}}
        return cls(str(folder), _package_digest(_PACKAGE), beside_code)

    @property
    def twinrun(self) -> Path:
        """The folder to put on Python's path."""
        return Path(self.folder, f"twinrun-{self.twinrun_digest}")

    def relocated(self, run: RunSpec) -> RunSpec:
        """The same run, with the same id, reading the copies."""

        def moved(kind: str, source: Source, *, is_file: bool) -> Source:
            name = "-".join(filter(None, [kind, source.digest, self.beside_code.get(source.path)]))
            copy = Path(self.folder, name, Path(source.path).name if is_file else "")
            return dataclasses.replace(source, path=str(copy))

        return dataclasses.replace(
            run,
            code=moved("megatron", run.code, is_file=False),
            script=run.script and moved("script", run.script, is_file=True),
            data=run.data and moved("text", run.data, is_file=True),
        )

    def take(self, arms: Iterable[RunSpec]) -> None:
        _copy(
            _PACKAGE.parent,
            _files(_PACKAGE),
            self.twinrun,
            lambda copy: _package_digest(copy / "twinrun") == self.twinrun_digest,
        )
        for run in arms:
            copies = self.relocated(run)
            _copy_megatron(run.code, Path(copies.code.path))
            for source, copy in ((run.script, copies.script), (run.data, copies.data)):
                if source and copy:
                    _copy_file(source, Path(copy.path), is_script=source is run.script)


def _copy_megatron(code: Source, target: Path) -> None:
    # For a release, the folder may be all of site-packages.
    root = Path(code.path)
    files = _files(root / "megatron", *root.glob("megatron_core-*.dist-info"))
    _copy(root, files, target, lambda copy: sources.megatron(Code(path=str(copy))).digest == code.digest)


def _copy_file(source: Source, target: Path, *, is_script: bool) -> None:
    file = Path(source.path)
    has_siblings = is_script and source.name != inputs.BUNDLED_SCRIPT

    def is_intact(copy: Path) -> bool:
        copied = copy / file.name
        return source.digest == (
            inputs.script(str(copied), Code()).digest if has_siblings else file_digest(copied)
        )

    # Equal texts under two names share a folder.
    if target.parent.is_dir() and not target.exists():
        target.hardlink_to(next(target.parent.iterdir()))
    _copy(file.parent, inputs.script_files(file) if has_siblings else [file], target.parent, is_intact)


def _copy(root: Path, files: Iterable[Path], target: Path, is_intact: Callable[[Path], bool]) -> None:
    """The caller holds the submission lock. The target appears whole or not at all."""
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


def _files(*folders: Path) -> Iterator[Path]:
    return (file for folder in folders for file in sources.files_under(folder))


def _data_digest(megatron: Path) -> str:
    files = (file for file in _files(megatron) if file.suffix not in (*sources.SOURCE_SUFFIXES, ".pyc"))
    return digest_of({str(file.relative_to(megatron)): inputs.sampled_digest(file) for file in files})[:8]


def _package_digest(package: Path) -> str:
    files = (file for file in _files(package) if "__pycache__" not in file.parts)
    return digest_of({str(file.relative_to(package)): file_digest(file) for file in files})
