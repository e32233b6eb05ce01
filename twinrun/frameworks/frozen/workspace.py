"""The folder in which one attempt at a command runs: a copy of the frozen code, with links to all else."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.frozen import code_folder
from twinrun.frameworks.frozen.code_folder import Contents, Snapshot
from twinrun.secrets import secret_finder

# So many of the code folder's parents are mirrored too, so that `../data` leads where it did.
_PARENTS = 3
_LONG_AGO_NS = 1_000_000_000


def working_folder(run: RunSpec, folder: ExperimentFolder) -> Path:
    """Return where a run's copy of its code folder lies."""
    origin = Path(run.code.path)
    return folder.run(run.id).workspace / origin.relative_to(_top_ancestor(origin))


def words_in_the_copy(run: RunSpec, copy: Path) -> list[str]:
    """Return a run's words, with each absolute path of a file in the code folder pointing into the copy."""

    def moved(word: str) -> str:
        option, equals, value = word.rpartition("=")
        name = value.removeprefix(f"{run.code.path}/")
        # An environment's programs find their packages from where they lie.
        is_a_program = any(Path(value).parent.parent.glob("lib/python3*"))
        if name == value or is_a_program or not os.path.isfile(value):  # noqa: PTH113
            return word
        return f"{option}{equals}{copy / name}"

    return [moved(word) if run.code.path in word else word for word in run.words]


def _top_ancestor(origin: Path) -> Path:
    return [origin, *origin.parents[:_PARENTS]][-1]


class Workspace:
    """What a run writes in here, no other run can read. Call `open` before its ranks start, then `close`."""

    def __init__(self, run: RunSpec, folder: ExperimentFolder) -> None:
        self._code, self._out = run.code, folder.out
        self.origin = Path(run.code.path)
        """The user's code folder."""
        self._top_ancestor, self._root = _top_ancestor(self.origin), folder.run(run.id).workspace
        self.folder = working_folder(run, folder)
        """The run's copy of it, in which the command starts."""
        self._placed: dict[Path, os.stat_result] = {}
        self._used: set[str] = set()

    def open(self) -> None:
        """Fill the folder. What an earlier attempt wrote there stays, for a run that resumes."""
        frozen = code_folder.snapshot_folder(self._code, self._out)
        if not frozen.is_dir():
            code_folder.freeze(self._code, self._out)
        self._snapshot = Snapshot.load(frozen)
        self._at_start = contents = self._scan()
        code_folder.make_folders(
            self.folder, [*self._snapshot.files, *(f"{name}/" for name in contents.folders)]
        )
        for name, digest in self._snapshot.files.items():
            self._copy_frozen(frozen / name, self.folder / name, digest)
        for name, target in self._snapshot.aliases.items():
            self._link(self.folder / name, Path(target))
        holds_a_secret = secret_finder()
        for name in contents.logs:
            # A copy, since a shell that wrote through a link would share the log among the runs.
            with contextlib.suppress(OSError):
                if (log := self.origin / name).stat().st_size <= code_folder.LARGE_BYTES and not (
                    os.path.lexists(self.folder / name) or holds_a_secret(content := log.read_bytes())
                ):
                    code_folder.write_like(self.folder / name, content, log)
                    self._place(self.folder / name)
        for name in (*contents.linked, *contents.logs, *contents.trees, *contents.tools):
            self._link(self.folder / name, self.origin / name)
        for parent in self.origin.parents[:_PARENTS]:
            with contextlib.suppress(OSError):
                for sibling in parent.iterdir():
                    self._link(self._root / sibling.relative_to(self._top_ancestor), sibling)

    def outside(self, path: Path) -> Path | None:
        """Return what a path stands for outside the code folder, or None if it lies in the copy."""
        if path.is_relative_to(self.folder):
            return None
        return self._top_ancestor / path.relative_to(self._root) if path.is_relative_to(self._root) else path

    def shared(self, written: Path) -> Path | None:
        """Return where a write went, unless it stayed in the workspace."""
        if not written.is_relative_to(self._root):
            return written
        return None if (real := written.resolve()).is_relative_to(self._root) else real

    def frozen_digest(self, path: Path) -> str | None:
        """Return the digest of the frozen version of a file in the user's folder, if it has one."""
        name = str(path.relative_to(self.origin)) if path.is_relative_to(self.origin) else ""
        return self._snapshot.files.get(name)

    def use(self, path: Path, *, is_listed: bool = False) -> None:
        """Count a file or a listing in the copy as an input."""
        name = os.path.relpath(path.parent.resolve() / path.name, self.folder)
        name = os.path.relpath(path, self.folder) if name.startswith("..") else name
        tree = next((tree for tree in self._at_start.trees if name.startswith(f"{tree}/")), None)
        if any(f"{name}/".startswith(f"{tool}/") for tool in self._at_start.tools):
            return
        if tree or is_listed:
            self._used.add(f"{tree or name}/".removeprefix("./"))
        elif name not in self._snapshot.files:
            self._used.add(name)

    def unshare(self, path: Path) -> None:
        """Give the run its own version of a linked file that a shell is about to write."""
        if path in self._placed and path.is_symlink() and path.is_relative_to(self.folder) and path.is_file():
            target = path.readlink()
            path.unlink()
            if target.stat().st_size <= code_folder.LARGE_BYTES:
                shutil.copy(target, path)

    def close(self) -> Iterator[tuple[str, str | None, str | None]]:
        """Yield each input outside the id with its stamps then and now. Keep only what the run wrote."""
        self._find_followed_links()
        at_end = self._scan()
        for name in sorted(self._used):
            then = self._at_start.stamp(name)
            # What the run made in place of a file that it missed is no input.
            if then or not os.path.lexists(self.folder / name):
                yield f"{self.origin}/{name}", then, at_end.stamp(name)
        self._remove_what_was_placed()

    def _scan(self) -> Contents:
        return code_folder.scan(self.origin, self._out, self._snapshot.ignored)

    def _copy_frozen(self, source: Path, target: Path, digest: str) -> None:
        content = source.read_bytes() if source.is_file() else None
        if content is None or code_folder.content_digest(content) != digest:
            what = (
                "holds a secret, so it was not copied, and it"
                if source.is_symlink()
                else "is a frozen copy that"
            )
            raise InputError(
                f"{source.resolve()} {what} has changed since the launch. Remove "
                f"{code_folder.snapshot_folder(self._code, self._out)}, and launch again."
            )
        if source.is_symlink():
            self._link(target, source.readlink())
        elif not target.exists() or target.read_bytes() == content:
            code_folder.write_like(target, content, source)
            self._placed[target] = target.lstat()

    def _link(self, link: Path, target: Path) -> None:
        if link.is_symlink():
            link.unlink()
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            link.symlink_to(target)
            self._place(link)

    def _place(self, path: Path) -> None:
        """Remember a link or a copy, with an access time that any reader will move on."""
        os.utime(path, ns=(_LONG_AGO_NS, path.lstat().st_mtime_ns), follow_symlinks=False)
        self._placed[path] = path.lstat()

    def _is_as_placed(self, path: Path) -> bool:
        try:
            then, now = self._placed[path], path.lstat()
        except (KeyError, OSError):
            return False
        return (then.st_mode, then.st_size, then.st_mtime_ns) == (now.st_mode, now.st_size, now.st_mtime_ns)

    def _was_accessed(self, path: Path) -> bool:
        return self._is_as_placed(path) and path.lstat().st_atime_ns != _LONG_AGO_NS

    def _find_followed_links(self) -> None:
        """Count as used each link that the run followed.

        A link's access time shows reads that Python never sees, as by a shell or by compiled code.
        """
        self._link(probe := self._root / ".probe", self._root)
        probe.stat()
        if not self._was_accessed(probe):
            # This file system keeps no access times, so all that is linked counts.
            self._used.add("")
            return
        contents = self._at_start
        for name in (*contents.linked, *(f"{tree}/" for tree in contents.trees)):
            if self._was_accessed(self.folder / name):
                # Other nodes may have read the shards beside it.
                self._used.add(f"{name.rpartition('/')[0]}/" if "/" in name else name)
        logs = {name: self.folder / name for name in contents.logs}
        self._used.update(
            name for name, log in logs.items() if self._was_accessed(log) and not log.is_symlink()
        )

    def _remove_what_was_placed(self) -> None:
        for path in filter(self._is_as_placed, self._placed):
            path.unlink()
        for parent, _, _ in os.walk(self._root, topdown=False):
            with contextlib.suppress(OSError):
                shutil.rmtree(parent) if parent.endswith("/__pycache__") else Path(parent).rmdir()
