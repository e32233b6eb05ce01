"""The code of an arm. With `code.rev` that is a commit, exported into the cache."""

import dataclasses
import tempfile
from pathlib import Path

from filelock import FileLock

from twinrun.configs.schema import Arm, Code, Config
from twinrun.errors import InputError
from twinrun.processes import machine
from twinrun.processes.git import Repository


def code_of(config: Config, arm: Arm) -> Code:
    """An arm with a folder or a release of its own takes nothing from the launch's `code`."""
    own = {key: value for key, value in vars(arm.code).items() if value is not None}
    return arm.code if arm.code.release or arm.code.path else dataclasses.replace(config.code, **own)


def repository(code: Code) -> Repository:
    if code.path is None:
        raise InputError("A commit needs its repository. Add code.path=DIR.")
    return Repository(Path(code.path).expanduser().resolve())


def commit_of(code: Code) -> str | None:
    return None if code.rev is None else repository(code).commit(code.rev)


def exported(code: Code) -> Code:
    """The same code as a plain folder."""
    if (commit := commit_of(code)) is None:
        return code
    source, target = repository(code), _exports() / commit
    if not target.is_dir():
        _export(source, commit, target)
    if not (folder := target / source.prefix()).is_dir():
        raise InputError(f"code.path: commit {commit} does not have the folder {source.folder}.")
    return dataclasses.replace(code, path=str(folder), rev=None)


def exported_file(code: Code, named: str) -> str:
    """The commit's own version of a file in the repository. Any other file stays as it is named."""
    file = Path(named).expanduser().resolve()
    if code.rev is None or not file.is_relative_to(source := repository(code).folder):
        return named
    if not (own := Path(str(exported(code).path), file.relative_to(source))).is_file():
        raise InputError(
            f"Commit {commit_of(code)} does not have {file}. Commit it, or keep it outside the repository."
        )
    return str(own)


def commit_in(path: Path) -> str | None:
    """The commit whose export holds this folder or file."""
    return path.relative_to(_exports()).parts[0] if path.is_relative_to(_exports()) else None


def version_in(export: Path, file: Path) -> Path | None:
    """Of a file in a working tree, the one at the same place in an exported commit, if it has one."""
    commit, top = commit_in(export), next((each for each in file.parents if (each / ".git").exists()), None)
    if not (commit and top) or commit_in(file):
        return None
    own = _exports() / commit / file.relative_to(top)
    return own if own.is_file() else None


def name_of(path: Path) -> str:
    """How reports call a folder or file of code."""
    if not (commit := commit_in(path)):
        return str(path)
    inside = path.relative_to(_exports() / commit)
    return f"{inside} of commit {commit}" if inside.parts else f"commit {commit}"


def _exports() -> Path:
    return machine.cache() / "commits"


def _export(source: Repository, commit: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(".lock")), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        if not target.is_dir():
            source.export(commit, whole := Path(scratch, commit))
            whole.rename(target)
