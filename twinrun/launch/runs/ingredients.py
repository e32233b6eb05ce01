"""What went into a run beyond its id: the variables, packages, files and listings that it took in."""

import dataclasses
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from twinrun.formats.spec import RunSpec, digest_of
from twinrun.formats.store import ExperimentFolder, RunFolder
from twinrun.formats.stored_files import read_as, write_json
from twinrun.frameworks.frozen import code_folder
from twinrun.frameworks.trainers import trainer_of
from twinrun.harness.witness.sitecustomize import ABSENT, digest, listing
from twinrun.launch.plan.inheritance import Inheritance

MIXED = "changed while the run trained"
"""In place of a value that was not the same throughout."""
_SAMPLED_BYTES = 2 << 20
KINDS = ("variables", "environment", "flags", "packages", "files", "links", "images")


@dataclass(kw_only=True)
class Ingredients:
    variables: dict[str, str] = field(default_factory=dict)
    """The values of the inherited variables that choose kernels."""
    environment: dict[str, str] = field(default_factory=dict)
    """A digest of each other variable that the ranks read, as the launch had it."""
    flags: dict[str, str] = field(default_factory=dict)
    """A digest of the files that each flag names."""
    packages: dict[str, str] = field(default_factory=dict)
    """For each name that the ranks tried to import."""
    files: dict[str, str] = field(default_factory=dict)
    """A digest of each module and other file that they read or missed, outside the installed packages."""
    links: dict[str, str] = field(default_factory=dict)
    """The size and time of what a command used beside its frozen files, and of large datasets."""
    images: dict[str, str] = field(default_factory=dict)
    """A digest of the packages in the container."""
    listings: dict[str, dict[str, str]] = field(default_factory=dict)
    """What each folder held when the ranks listed it."""
    written: list[str] = field(default_factory=list)
    """The files and folders that the run made where other runs can see them."""
    staged: list[str] = field(default_factory=list)
    """Those of `files` that appeared after the run began, so that the job may have made them."""
    blind_spot: str | None = None
    """Why the run may have taken in more than this."""
    experiment: str = ""
    host: str = ""
    started_ns: int = 0

    @classmethod
    def load(cls, stored: RunFolder) -> Self | None:
        return read_as(cls, stored.ingredients) if stored.ingredients.exists() else None

    def save(self, stored: RunFolder) -> None:
        write_json(stored.ingredients, vars(self))

    def entries(self) -> Iterator[tuple[str, str, str]]:
        """Yield each ingredient's kind, name and value. Listings are compared apart."""
        return ((kind, name, value) for kind in KINDS for name, value in getattr(self, kind).items())


@dataclass
class Present:
    """Finds what the same ingredients are now. It reads each file once."""

    inheritance: Inheritance
    folder: ExperimentFolder
    on_nodes_only: set[str] = field(default_factory=set)
    """The files that runs read on other machines, and that this one does not share."""
    _digests: dict[Path, str] = field(default_factory=dict)
    _listings: dict[str, dict[str, str]] = field(default_factory=dict)
    _code_folders: dict[str, code_folder.Contents] = field(default_factory=dict)

    def before_start(self, run: RunSpec) -> Ingredients:
        """Return the ingredients that are known without watching the run."""
        named = {
            # Without their times, so that a dataset can be copied.
            flag: "".join(self._digest(file).partition("@")[0] for file in files)
            for flag, files in trainer_of(run).files(run).named.items()
        }
        flags = {flag: digest_of(digests) for flag, digests in named.items()}
        return Ingredients(
            variables=self.inheritance.variables_of(run), flags=flags, links=_large_inputs(run)
        )

    def of(self, recorded: Ingredients, run: RunSpec) -> Ingredients:
        """Return the present value of each recorded ingredient."""
        files = trainer_of(run).files(run)
        roots = {**files.libraries, **files.scripts}

        def file_now(name: str, then: str) -> str:
            root, _, rest = name.partition("/")
            now = self._digest(path := roots[root] / rest if root in roots else Path(name))
            # Runs of 75bac48 know a large file without its time.
            if now.partition("@")[0] == then or (now == ABSENT and name in recorded.staged):
                return then
            return then if now == then or self._is_node_local(path, recorded) else now

        def listing_now(folder: str, then: dict[str, str]) -> dict[str, str]:
            if folder not in self._listings:
                self._listings[folder] = listing_of(folder)
            now = self._listings[folder]
            differing = (Path(folder, name) for name, _ in now.items() ^ then.items())
            return then if all(self._is_node_local(path, recorded) for path in differing) else now

        return dataclasses.replace(
            self.before_start(run),
            environment={name: self.inheritance.exported.get(name, ABSENT) for name in recorded.environment},
            packages={name: self.inheritance.package(name, run) for name in recorded.packages},
            files={name: file_now(name, then) for name, then in recorded.files.items()},
            links={
                # A dataset that has been moved counts by its digest alone.
                name: self._link(name, run) if files.is_frozen else _large_stamp(Path(name)) or then
                for name, then in recorded.links.items()
            },
            listings={folder: listing_now(folder, then) for folder, then in recorded.listings.items()},
            images=recorded.images,
        )

    def _digest(self, file: Path) -> str:
        if file not in self._digests:
            self._digests[file] = digest_of_path(file)
        return self._digests[file]

    def _link(self, name: str, run: RunSpec) -> str:
        origin = run.code.path
        if origin not in self._code_folders:
            self._code_folders[origin] = code_folder.scan(Path(origin), self.folder.out)
        return self._code_folders[origin].stamp(name.removeprefix(f"{origin}/")) or ABSENT

    def _is_node_local(self, path: Path, recorded: Ingredients) -> bool:
        """Tell whether a recorded file belongs to another machine.

        A file that differs here, though nothing on its way has changed since the run, was never shared.
        """
        if recorded.host in ("", socket.gethostname()) or path.name == "*":
            return False
        real = path.resolve()
        way = {path, *path.parents, real, *real.parents}
        if any(os.path.lexists(step) and step.lstat().st_ctime_ns >= recorded.started_ns for step in way):
            return False
        self.on_nodes_only.add(str(path))
        return True


def _large_inputs(run: RunSpec) -> dict[str, str]:
    """Stamp the large files that a run's flags name, since their digests cover only their ends."""
    named = [file for files in trainer_of(run).files(run).named.values() for file in files]
    in_id = [Path(f"{path}{suffix}") for path in run.inputs for suffix in ("", ".bin", ".idx")]
    return {str(file): stamp for file in (*named, *in_id) if (stamp := _large_stamp(file))}


def _large_stamp(file: Path) -> str | None:
    if not file.is_file() or (status := file.stat()).st_size <= _SAMPLED_BYTES:
        return None
    return f"{status.st_size}@{status.st_mtime_ns}"


def digest_of_path(path: Path) -> str:
    try:
        return digest(path) if path.is_file() else "folder" if path.exists() else ABSENT
    except PermissionError:
        return "unreadable"


def listing_of(folder: str) -> dict[str, str]:
    try:
        return without_logs(listing(folder))
    except OSError:
        return {}


def without_logs(stamps: dict[str, str]) -> dict[str, str]:
    """Leave logs and temporary files out of a listing. One that a run opens still counts as a file."""
    return {name: stamp for name, stamp in stamps.items() if not code_folder.is_log(name)}
