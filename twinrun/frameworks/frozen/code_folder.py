"""Sort the files of a command's code folder, and freeze those that a run's id covers."""

import contextlib
import functools
import hashlib
import logging
import os
import re
import stat
import tempfile
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from filelock import FileLock

from twinrun.errors import InputError
from twinrun.formats.spec import Source, digest_of
from twinrun.formats.store import FOLDERS_IN_OUT
from twinrun.formats.stored_files import is_written_by_twinrun, read_as, write_json
from twinrun.processes.git import Repository
from twinrun.secrets import secret_finder

LARGE_BYTES = 8 << 20
MOST_ENTRIES = 500_000
MOST_FROZEN_BYTES = 1 << 30

# A folder with more than this, besides source files, holds data.
_DATA_FILES, _DATA_BYTES = 1_000, 32 << 20
# An ignored folder with more entries gets one link, and not one for each file.
_MOST_MIRRORED = 5_000
_SOURCE = re.compile(r".*\.(py|pyi|pyx|sh|bash|ya?ml|toml|cfg|ini|gin|c|cc|cpp|cu|cuh|h|hpp|jl|rs|lua)")
_LOG = re.compile(
    r".*\.(log|out|err|tmp|temp|bak|orig|swp|swo|pid|prof)(\.\d+)?|.*~|#.*#|\.#.*|\.nfs.*|\.DS_Store"
    r"|\.coverage.*|events\.out\.tfevents.*|log\.txt|.*[-_.]log\.txt|core\.\d+"
)
_FOLDER_OF_LOGS = re.compile(r"logs?|te?mp|\.tmp|.*[-_]logs|wandb|tensorboard|mlruns")
_DOCUMENT = re.compile(r".*\.(md|rst|html|pdf|png|jpe?g|gif|svg|ipynb)")
_CREDENTIALS = re.compile(
    r"\.env.*|.*\.(env|pem|key)|\.netrc|\.pypirc|id_(rsa|ed25519)|.*(secret|credential).*"
)
_LEFT_OUT = re.compile(
    r"__pycache__|\.(pytest|ruff|mypy)_cache|\.hypothesis|\.ipynb_checkpoints|\.idea|\.vscode"
    r"|(offline-)?run-\d{8}_\d{6}-\w+|latest-run"
)
_TOOLS = frozenset({".git", ".hg", ".tox", ".nox", ".pixi", "node_modules"})
_MARKS_AN_ENVIRONMENT = frozenset({"pyvenv.cfg", "conda-meta"})


@dataclass
class Contents:
    """What a code folder holds, by paths relative to it."""

    origin: Path
    frozen: list[str] = field(default_factory=list)
    """The files that are copied, and that the run's id covers."""
    aliases: dict[str, str] = field(default_factory=dict)
    """The user's links to other folders inside it, with their targets. The id covers them too."""
    linked: dict[str, str] = field(default_factory=dict)
    """Large and ignored files, documents and credentials, each with its size and time."""
    logs: dict[str, str] = field(default_factory=dict)
    """Logs and temporary files, likewise. They count only for a run that reads them."""
    trees: list[str] = field(default_factory=list)
    """Folders that are too large to mirror, and are linked whole."""
    tools: list[str] = field(default_factory=list)
    """Repositories, environments and the like, which are linked whole and never count."""
    folders: list[str] = field(default_factory=list)
    ignored: frozenset[str] = frozenset()
    scanned_ns: int = field(default_factory=time.time_ns)

    def stamp(self, name: str) -> str | None:
        """Describe a file outside the id by its size and time, or, for `NAME/`, all in that folder."""
        if name and not name.endswith("/"):
            return (
                "folder"
                if name in (*self.folders, *self.trees)
                else self.linked.get(name, self.logs.get(name))
            )
        stamps = {file: stamp for file, stamp in self.linked.items() if file.startswith(name)}
        for tree in self.trees:
            if f"{tree}/".startswith(name):
                stamps.update(_stamps_under(self.origin / tree, self.scanned_ns))
        return digest_of(stamps)


@dataclass(frozen=True)
class Snapshot:
    """The frozen files of a code folder, as they lie in `out`."""

    files: dict[str, str]
    """A digest for each."""
    aliases: dict[str, str]
    ignored: list[str]
    """What git ignores, since the nodes may have no git."""

    @property
    def digest(self) -> str:
        return digest_of([self.files, self.aliases])

    @classmethod
    def load(cls, folder: Path) -> Self:
        return read_as(cls, folder.with_suffix(".json"))


def source(origin: Path, name: str, out: Path) -> Source:
    """Identify a code folder by its place and its frozen files. This writes nothing."""
    # The place counts too, since it decides what the links and relative paths lead to.
    return Source(
        name=name, path=str(origin), digest=f"{digest_of(str(origin))[:8]}-{_planned(origin, out).digest}"
    )


def snapshot_folder(code: Source, out: Path) -> Path:
    return out / "snapshots" / f"code-{code.digest}"


def freeze(code: Source, out: Path) -> None:
    """Copy the frozen files into `out`, unless a launch has done so before."""
    origin, target = Path(code.path), snapshot_folder(code, out)
    planned = _planned(origin, out)
    changed = InputError(f"The code in {origin} changed during the launch. Launch again.")
    if not code.digest.endswith(planned.digest):
        raise changed
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(".code.lock")):
        if not target.is_dir():
            _say_what_changed(planned, target)
            holds_a_secret = secret_finder()
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
                copy = Path(scratch, "copy")
                make_folders(copy, planned.files)
                for name, digest in planned.files.items():
                    content = (origin / name).read_bytes()
                    if content_digest(content) != digest:
                        raise changed
                    if holds_a_secret(content):
                        (copy / name).symlink_to(origin / name)
                    else:
                        write_like(copy / name, content, origin / name)
                copy.rename(target)
        write_json(target.with_suffix(".json"), vars(planned))


def forget() -> None:
    """Have the next plan look at the files again."""
    _planned.cache_clear()


def scan(origin: Path, out: Path, ignored: Collection[str] | None = None) -> Contents:
    """Sort all that a code folder holds. Without `ignored`, git is asked for that."""
    contents = Contents(
        origin, ignored=frozenset(Repository(origin).ignored() if ignored is None else ignored)
    )
    _Scan(contents, out).visit("", is_ignored=False, holds_logs=False)
    return contents


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def make_folders(root: Path, files: Collection[str]) -> None:
    for folder in {"", *(name.rpartition("/")[0] for name in files)}:
        (root / folder).mkdir(parents=True, exist_ok=True)


def write_like(target: Path, content: bytes, model: Path) -> None:
    """Write a file with the permissions and times of another. Build tools go by those times."""
    target.write_bytes(content)
    status = model.stat()
    target.chmod(stat.S_IMODE(status.st_mode) | stat.S_IWUSR)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def is_log(name: str) -> bool:
    """Say whether a file's or folder's name marks it as a log, a temporary file or a tool's cache."""
    return bool(_LOG.fullmatch(name) or _LEFT_OUT.fullmatch(name))


@functools.cache
def _planned(origin: Path, out: Path) -> Snapshot:
    contents = scan(origin, out)
    files = {name: content_digest((origin / name).read_bytes()) for name in sorted(contents.frozen)}
    return Snapshot(files, contents.aliases, sorted(contents.ignored))


def _say_what_changed(planned: Snapshot, target: Path) -> None:
    if earlier := list(target.parent.glob(f"{target.name.rpartition('-')[0]}-*.json")):
        before = Snapshot.load(max(earlier, key=os.path.getmtime))
        differing = {*before.files.items(), *before.aliases.items()} ^ {
            *planned.files.items(),
            *planned.aliases.items(),
        }
        if names := sorted({name for name, _ in differing}):
            subject = f"{names[0]} has" if len(names) == 1 else f"{names[0]} and {len(names) - 1} more have"
            logging.getLogger(__name__).info(
                f"{subject} changed, so runs of the earlier code are not reused."
            )


class _Scan:
    def __init__(self, contents: Contents, out: Path) -> None:
        self._contents, self._out = contents, str(out)
        self._being_written = _open_for_writing(contents.origin)
        self._entries = self._frozen_bytes = 0

    def visit(self, folder: str, *, is_ignored: bool, holds_logs: bool) -> None:
        """Sort one folder's entries, and all below them. `folder` is empty or ends in `/`."""
        contents = self._contents
        with os.scandir(contents.origin / folder) as listed:
            entries = {entry.name: entry for entry in listed}
        self._entries += len(entries)
        if self._entries > MOST_ENTRIES or self._frozen_bytes > MOST_FROZEN_BYTES:
            raise InputError(
                f"{contents.origin} is too large to copy for each run: over {MOST_ENTRIES:,} files, or "
                "1 GB of small ones. Have git ignore its data, or set code.path to the folder with the code."
            )
        if _is_an_out(contents.origin / folder, entries, self._out):
            entries = {name: entry for name, entry in entries.items() if name not in FOLDERS_IN_OUT}
            is_ignored = is_ignored or bool(folder)
        # A recording's files.
        is_ignored = is_ignored or (bool(folder) and "rank-000000.jsonl" in entries)
        files = {}
        for name, entry in entries.items():
            if _LEFT_OUT.fullmatch(name) or name == ".submitting.lock":
                continue
            if name in _TOOLS:
                contents.tools.append(folder + name)
            elif os.path.isdir(entry):  # noqa: PTH112
                self._enter(folder + name, entry, is_ignored, holds_logs)
            elif os.path.isfile(entry):  # noqa: PTH113
                files[name] = entry.stat()
        self._sort(folder, files, is_ignored, holds_logs)

    def _enter(self, folder: str, entry: os.DirEntry[str], is_ignored: bool, holds_logs: bool) -> None:
        contents, path = self._contents, Path(entry.path)
        is_ignored = is_ignored or folder in contents.ignored
        if entry.is_symlink():
            target = path.resolve()
            if target.is_relative_to(contents.origin) and path.parent == path.parent.resolve():
                contents.aliases[folder] = os.path.relpath(target, path.parent)
                return
            if any(parent.resolve().is_relative_to(target) for parent in path.parents):
                contents.tools.append(folder)
                return
            is_ignored = True
        if not os.access(path, os.R_OK | os.X_OK) or any(
            os.path.lexists(path / mark) for mark in _MARKS_AN_ENVIRONMENT
        ):
            contents.tools.append(folder)
        elif is_ignored and _has_more_entries(path, _MOST_MIRRORED, self._out):
            contents.trees.append(folder)
        else:
            contents.folders.append(folder)
            holds_logs = holds_logs or bool(_FOLDER_OF_LOGS.fullmatch(entry.name))
            self.visit(f"{folder}/", is_ignored=is_ignored, holds_logs=holds_logs)

    def _sort(
        self, folder: str, files: dict[str, os.stat_result], is_ignored: bool, holds_logs: bool
    ) -> None:
        contents, small = self._contents, {}
        for name, status in files.items():
            path, is_source = folder + name, bool(_SOURCE.fullmatch(name))
            is_code = name.endswith((".py", ".sh"))
            if _LOG.fullmatch(name) or (holds_logs and not is_code) or path in self._being_written:
                contents.logs[path] = _stamp(status)
            elif (
                is_ignored
                or path in contents.ignored
                or status.st_size > LARGE_BYTES
                or _DOCUMENT.fullmatch(name)
                or (_CREDENTIALS.fullmatch(name) and not is_code)
                or not os.access(file := f"{contents.origin}/{path}", os.R_OK)
                or (name.endswith(".json") and is_written_by_twinrun(Path(file)))
            ):
                contents.linked[path] = _stamp(status)
            elif is_source:
                contents.frozen.append(path)
                self._frozen_bytes += status.st_size
            else:
                small[path] = status
        if (
            len(small) > _DATA_FILES
            or (size := sum(status.st_size for status in small.values())) > _DATA_BYTES
        ):
            contents.linked |= {path: _stamp(status) for path, status in small.items()}
        else:
            contents.frozen += small
            self._frozen_bytes += size


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size}@{status.st_mtime_ns}"


def _stamps_under(tree: Path, scanned_ns: int) -> Iterator[tuple[str, str]]:
    """Stamp a large folder's files only once a run has used it, without those written since the scan."""
    for parent, folders, names in os.walk(tree):
        folders[:] = [name for name in folders if not is_log(name)]
        for name in names:
            with contextlib.suppress(OSError):
                if not is_log(name) and (status := Path(parent, name).stat()).st_ctime_ns <= scanned_ns:
                    yield f"{parent}/{name}", _stamp(status)


def _is_an_out(folder: Path, names: Collection[str], out: str) -> bool:
    """Say whether this launch, or an earlier one, stores its runs in this folder."""
    return str(folder) == out or (
        "experiments" in names and any(folder.glob("experiments/*/experiment.json"))
    )


def _has_more_entries(tree: Path, most: int, out: str) -> bool:
    waiting = [tree]
    while waiting and most >= 0:
        with contextlib.suppress(OSError), os.scandir(folder := waiting.pop()) as listed:
            entries = {entry.name: entry for entry, _ in zip(listed, range(most + 1), strict=False)}
            most -= len(entries)
            passed_over = FOLDERS_IN_OUT if _is_an_out(folder, entries, out) else ()
            waiting += [
                Path(entry.path)
                for name, entry in entries.items()
                if entry.is_dir(follow_symlinks=False) and name not in passed_over and not is_log(name)
            ]
    return most < 0


def _open_for_writing(origin: Path) -> set[str]:
    """Find the files that some process is writing now, such as the target of `twinrun launch | tee`."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for descriptor in list(os.scandir(process / "fd")):
                with contextlib.suppress(OSError):
                    file = os.readlink(descriptor)  # noqa: PTH115
                    if file.startswith(f"{origin}/") and os.lstat(descriptor).st_mode & stat.S_IWUSR:
                        found.add(file.removeprefix(f"{origin}/"))
    return found
