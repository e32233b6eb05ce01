"""The code of an arm. With `code.rev` that is a commit, exported into the cache."""

import dataclasses
import logging
import os
import re
import tempfile
from pathlib import Path

from filelock import FileLock

from twinrun.configs.schema import Arm, Code, Config
from twinrun.errors import InputError
from twinrun.formats.spec import digest_of
from twinrun.processes import machine
from twinrun.processes.git import Repository

_EXPORT = re.compile(r"(.*/commits)/([0-9a-f]{40}|[0-9a-f]{64})(/|$)")
# A run compiles these where its code lies.
_BUILT = (".pyc", ".so", ".o")


def code_of(config: Config, arm: Arm) -> Code:
    """Return the code that an arm runs.

    An arm with a folder or a release of its own takes nothing from the launch's `code`.
    """
    given = {key: value for key, value in vars(arm.code).items() if value is not None}
    return arm.code if arm.code.release or arm.code.path else dataclasses.replace(config.code, **given)


def repository(code: Code) -> Repository:
    if code.path is None:
        raise InputError("A commit needs its repository. Add code.path=DIR.")
    return Repository(Path(code.path).expanduser().resolve())


def commit_of(code: Code) -> str | None:
    return None if code.rev is None else repository(code).commit(code.rev)


def exported(code: Code) -> Code:
    """Return the same code as a plain folder."""
    if (commit := commit_of(code)) is None:
        return code
    source, target = repository(code), _exports() / commit
    if not _is_intact(target):
        _export(source, commit, target)
    if not (folder := target / source.prefix()).is_dir():
        raise InputError(f"code.path: commit {commit} does not have the folder {source.folder}.")
    return dataclasses.replace(code, path=str(folder), rev=None)


def exported_file(code: Code, named: str) -> str:
    """Return the commit's own version of a file in the repository. Any other file stays as it is named."""
    file = Path(named).expanduser().resolve()
    if code.rev is None or not file.is_relative_to(source := repository(code).folder):
        return named
    if not (in_export := Path(str(exported(code).path), file.relative_to(source))).is_file():
        raise InputError(
            f"Commit {commit_of(code)} does not have {file}. Commit it, or keep it outside the repository."
        )
    return str(in_export)


def commit_in(path: Path) -> str | None:
    """Return the commit whose export holds this folder or file. A job's own cache may lie elsewhere."""
    return found[2] if (found := _EXPORT.match(str(path))) else None


def version_in(export: Path, file: Path) -> Path | None:
    """Return an exported commit's version of a file in a working tree, if it has one."""
    commit, top = commit_in(export), next((up for up in file.parents if (up / ".git").exists()), None)
    if not (commit and top) or commit_in(file):
        return None
    in_export = _export_root(export) / file.relative_to(top)
    return in_export if in_export.is_file() else None


def name_of(path: Path) -> str:
    """Name a folder or file of code as reports do."""
    if not (commit := commit_in(path)):
        return str(path)
    inside = path.relative_to(_export_root(path))
    return f"{inside} of commit {commit}" if inside.parts else f"commit {commit}"


def _export_root(export: Path) -> Path:
    return next(folder for folder in (export, *export.parents) if not commit_in(folder.parent))


def _exports() -> Path:
    return machine.cache() / "commits"


def _export(source: Repository, commit: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(".lock")), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        if _is_intact(target):
            return
        source.export(commit, whole := Path(scratch, commit))
        if target.is_dir():
            if _stat_digest_file(target).exists():
                logging.getLogger(__name__).warning(f"{target} was edited, so its commit is exported again.")
            target.rename(Path(scratch, "edited"))
        _stat_digest_file(target).write_text(_stat_digest(whole))
        whole.rename(target)


def _is_intact(export: Path) -> bool:
    return (
        export.is_dir()
        and _stat_digest_file(export).is_file()
        and _stat_digest_file(export).read_text() == _stat_digest(export)
    )


def _stat_digest_file(export: Path) -> Path:
    return export.with_suffix(".seal")


def _stat_digest(export: Path) -> str:
    """Hash each file's name, size and times. No edit can keep the time of its last change of status."""
    stamps = {}
    for parent, folders, names in os.walk(export):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for name in (name for name in names if not name.endswith(_BUILT)):
            status = os.lstat(f"{parent}/{name}")
            stamps[f"{parent.removeprefix(str(export))}/{name}"] = status.st_size, status.st_ctime_ns
    return digest_of(stamps)
