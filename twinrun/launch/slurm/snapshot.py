"""Copies of the code that queued jobs run, so that editing or upgrading it meanwhile changes nothing.

They lie in `out`, which every node and container can read, under names made of their contents.
"""

import importlib.resources
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from twinrun.formats.spec import RunSpec, digest_of, file_digest
from twinrun.frameworks.copying import copy_whole, files_under
from twinrun.frameworks.trainers import trainer_of

_PACKAGE = Path(str(importlib.resources.files("twinrun")))


@dataclass(frozen=True)
class JobSnapshot:
    folder: str
    twinrun_digest: str
    beside_code: dict[str, str] = field(default_factory=dict)
    """For each trainer's folder of code, a digest of the files that its own digest leaves out."""

    @classmethod
    def planned(cls, folder: Path, arms: Iterable[RunSpec] = ()) -> Self:
        """Work out where the copies will be. Nothing is written before `take`."""
        by_code = {arm.code.path: arm for arm in arms}
        beside_code = {code: trainer_of(arm).digest_beside_code(arm) for code, arm in by_code.items()}
        return cls(str(folder), _package_digest(_PACKAGE), beside_code)

    @property
    def twinrun(self) -> Path:
        """Return the folder to put on Python's path."""
        return Path(self.folder, f"twinrun-{self.twinrun_digest}")

    def relocated(self, run: RunSpec) -> RunSpec:
        """Return the same run, with the same id, pointed at the copies."""
        return trainer_of(run).relocated(run, Path(self.folder), self.beside_code.get(run.code.path, ""))

    def take(self, arms: Iterable[RunSpec]) -> None:
        """Copy twinrun and each arm's code, unless the copies exist."""
        copy_whole(
            _PACKAGE.parent,
            files_under(_PACKAGE),
            self.twinrun,
            lambda copy: _package_digest(copy / "twinrun") == self.twinrun_digest,
        )
        for run in arms:
            trainer_of(run).copy_code(run, self.relocated(run))


def _package_digest(package: Path) -> str:
    files = (file for file in files_under(package) if "__pycache__" not in file.parts)
    return digest_of({str(file.relative_to(package)): file_digest(file) for file in files})
