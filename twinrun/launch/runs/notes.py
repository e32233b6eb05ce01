"""Turn the notes of an attempt's witnesses into its run's ingredients."""

import itertools
import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from twinrun.formats.spec import RunSpec
from twinrun.formats.store import FOLDERS_IN_OUT, ExperimentFolder
from twinrun.frameworks.frozen import code_folder, wrappers
from twinrun.frameworks.frozen.workspace import Workspace, words_in_the_copy
from twinrun.frameworks.protocol import Files
from twinrun.frameworks.trainers import trainer_of
from twinrun.harness.witness.sitecustomize import ABSENT
from twinrun.launch.plan.inheritance import READ_BY_COMPILED_CODE, Inheritance, can_matter
from twinrun.launch.runs.ingredients import (
    MIXED,
    Ingredients,
    Present,
    digest_of_path,
    listing_of,
    without_logs,
)

_NO_WITNESS = "it is not Python, or its Python did not get twinrun's PYTHONPATH"
# The id covers these.
_OWN_PACKAGES = ("twinrun", "megatron", "__main__")
_COMPILERS_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME")
# Their files are named by what went into them, so the arms can share them.
_DOWNLOADS = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE", "TORCH_HOME")
_MOST_SUBFOLDERS = 100


class IngredientsRecorder:
    """Keeps a run's ingredients current from its ranks' notes. The caller holds the run's claim."""

    def __init__(
        self,
        run: RunSpec,
        folder: ExperimentFolder,
        inheritance: Inheritance,
        mounts: Mapping[str, str],
    ) -> None:
        """`mounts` has this machine's folder for each one in the run's container."""
        self._run, self._folder, self._inheritance = run, folder, inheritance
        self._stored = folder.run(run.id)
        self._mounts = sorted(mounts.items(), reverse=True)
        self._files = trainer_of(run).files(run)
        self._workspace = Workspace(run, folder) if self._files.is_frozen else None
        self._passed_over = tuple(_not_ingredients(run, self._files, folder))
        self._downloads = tuple(f"{path}/" for path in _folders_in(_DOWNLOADS, run))
        self._offsets: dict[Path, int] = {}
        self._written: set[Path] = set()
        self._probed: set[str] = set()
        """Files that were only looked for, so that they count unless the job then writes them."""
        self._caches: dict[str, Path] = {}
        """Files that were missed and then written."""
        self._paths: dict[str, Path] = {}
        self._known = Ingredients()

    def begin(self, *, resumes: bool) -> None:
        """Call before the ranks start. A run that does not resume forgets what earlier attempts took in."""
        run, inheritance = self._run, self._inheritance
        self._known = (resumes and Ingredients.load(self._stored)) or Ingredients(
            blind_spot=_NO_WITNESS if self._workspace else None, started_ns=time.time_ns()
        )
        self._known.experiment, self._known.host = self._folder.path.name, socket.gethostname()
        self._written = set(map(Path, self._known.written))
        if self._workspace:
            self._workspace.open()
            self._take_mentions(self._workspace)
        if resumes:
            # Left by a supervisor that was killed.
            self.catch_up()
        self._discard_notes()
        at_start = Present(inheritance, self._folder).before_start(run)
        if resumes:
            for name in self._known.variables.keys() - at_start.variables.keys():
                self._known.variables[name] = MIXED
        for kind, name, value in at_start.entries():
            self._add(kind, name, value)
        for name in READ_BY_COMPILED_CODE:
            self._take_variable(name, is_own=True)
        if run.device == "cuda":
            # cuDNN, cuBLAS and NCCL are loaded from this package without an import.
            self._add("packages", "nvidia", inheritance.package("nvidia", run))
        self._known.save(self._stored)

    def catch_up(self) -> None:
        """Take in the notes that the ranks have added."""
        before = dict(self._offsets)
        for notes in self._stored.notes():
            with notes.open("rb") as file:
                file.seek(self._offsets.get(notes, 0))
                whole, newline, _ = file.read().rpartition(b"\n")
            self._offsets[notes] = self._offsets.get(notes, 0) + len(whole + newline)
            for line in whole.splitlines():
                # A lost node can leave zeros in a file.
                if line.startswith(b'["') and line.endswith(b'"]'):
                    self._take(*json.loads(line))
        if self._offsets != before:
            self._known.save(self._stored)

    def finish(self) -> None:
        """Call once no rank is running."""
        self.catch_up()
        self._discard_notes()
        for name, path in self._paths.items():
            self._recheck_after_job(name, path)
        for name, path in self._caches.items():
            if path.is_file():
                (mark := self._folder.cache_mark(name, digest_of_path(path))).parent.mkdir(
                    parents=True, exist_ok=True
                )
                mark.touch()
        self._known.listings = {
            folder: stamps for folder, stamps in self._known.listings.items() if Path(folder).is_dir()
        }
        self._known.written = [path for path in self._known.written if os.path.lexists(path)]
        for name, then, now in self._workspace.close() if self._workspace else ():
            self._add("links", name, MIXED if then and then != now else then or ABSENT)
        self._known.save(self._stored)

    def _recheck_after_job(self, name: str, path: Path) -> None:
        """Settle whether a file was an input, now that the job has ended."""
        files = self._known.files
        if (then := files.get(name)) is None:
            return
        if not os.path.exists(path):  # noqa: PTH110
            if then != ABSENT:
                del files[name]
        elif then == ABSENT and path.lstat().st_ctime_ns < self._known.started_ns:
            # A container does not show it.
            del files[name]
        elif then != ABSENT and path.stat().st_ctime_ns >= self._known.started_ns:
            self._known.staged.append(name)
            # A large file is read throughout the run.
            if "@" in then and digest_of_path(path) != then:
                files[name] = MIXED

    def _discard_notes(self) -> None:
        for notes in self._stored.notes():
            notes.unlink()
        self._offsets.clear()

    def _take_mentions(self, workspace: Workspace) -> None:
        words = words_in_the_copy(self._run, workspace.folder)
        found = wrappers.mentions(words, workspace.folder, {**os.environ, **self._run.env})
        self._known.blind_spot = found.blind_spot or self._known.blind_spot
        for name in found.variables:
            self._take_variable(name, is_own=True)
        for path in found.outputs:
            workspace.unshare(path)
            self._take("write", str(path))
        for path in found.files:
            if code_folder.is_log(path.name):
                continue
            if workspace.outside(path):
                self._take("probe", str(path), digest_of_path(path), "own")
            else:
                workspace.use(path)
        for path in found.folders:
            if not (outside := workspace.outside(path)):
                workspace.use(path, is_listed=True)
            elif not self._folder.out.is_relative_to(outside):
                inner = (entry for entry in sorted(outside.glob("*/")) if not code_folder.is_log(entry.name))
                for listed in (outside, *itertools.islice(inner, _MOST_SUBFOLDERS)):
                    self._take("list", str(listed), json.dumps(listing_of(str(listed))), "own")

    def _take(self, event: str, subject: str, value: str = "", cause: str = "") -> None:
        """Take in one note. The witness's docstring lists them."""
        run, is_own = self._run, cause == "own"
        if event == "import":
            if subject.isidentifier() and subject not in (*_OWN_PACKAGES, *sys.stdlib_module_names):
                self._add("packages", subject, self._inheritance.package(subject, run))
        elif event == "variable":
            self._take_variable(subject, is_own=is_own)
        elif event == "installed":
            if self._known.blind_spot == _NO_WITNESS:
                self._known.blind_spot = None
            if run.container:
                self._add("images", run.container.name, subject)
        elif event == "site":
            self._take_site(Path(subject).resolve())
        elif not (path := self._on_this_machine(Path(subject))):
            return
        elif event == "write":
            self._take_write(path)
        elif self._written.isdisjoint((path, *path.parents)):
            self._take_read(event, path, value, is_own=is_own)

    def _take_variable(self, name: str, *, is_own: bool) -> None:
        is_known = name in self._run.variables or name in self._inheritance.variables
        if can_matter(name, is_own=is_own) and not is_known:
            self._add("environment", name, self._inheritance.exported.get(name, ABSENT))

    def _take_site(self, folder: Path) -> None:
        """Count the packages of a Python other than the launch's own, by their installers' records."""
        if self._run.container or any(
            Path(known).resolve() == folder for known in self._inheritance.site_folders
        ):
            return
        if str(folder) not in self._known.listings:
            self._known.listings[str(folder)] = listing_of(str(folder))
            for record in folder.glob("*.dist-info/RECORD"):
                self._add("files", str(record), digest_of_path(record))

    def _take_write(self, path: Path) -> None:
        was_written = path in self._written
        self._written.add(path)
        shared = self._workspace.shared(path) if self._workspace else path
        if shared and (name := self._name(shared, is_own=False)):
            if name in self._probed and self._known.files.pop(name, None) == ABSENT:
                self._caches[name] = shared
            is_new = not was_written and self._written.isdisjoint(path.parents)
            if is_new and not str(shared).startswith(self._downloads):
                self._known.written.append(str(shared))

    def _take_read(self, event: str, path: Path, value: str, *, is_own: bool) -> None:
        if workspace := self._workspace:
            if not (outside := workspace.outside(path)):
                if event != "probe" or value == ABSENT:
                    workspace.use(path, is_listed=event == "list")
                return
            path = outside
            if event != "list" and (frozen := workspace.frozen_digest(path)):
                # The run went around its copy, to the user's own folder.
                if value != frozen:
                    self._add("files", str(path), MIXED)
                return
        if event == "list":
            if self._name(path / "_", is_own=is_own) and str(path) != tempfile.gettempdir():
                self._known.listings.setdefault(str(path), without_logs(json.loads(value)))
        elif name := self._name(path, is_own=is_own):
            if event == "read":
                self._probed.discard(name)
            elif code_folder.is_log(path.name) or name in self._known.files:
                return
            else:
                self._probed.add(name)
            if self._known.files.get(name) == ABSENT:
                # Missed at first and there now, so something in the job made it.
                del self._known.files[name]
                self._take_write(path)
            else:
                self._paths[name] = path
                self._add("files", name, value)

    def _add(self, kind: str, name: str, value: str) -> None:
        known = getattr(self._known, kind)
        known[name] = value if known.get(name, value) == value else MIXED

    def _on_this_machine(self, path: Path) -> Path | None:
        """Return the file that a container showed at this path, or None for one of its image."""
        if not self._run.container:
            return path
        mounted = (
            Path(ours, path.relative_to(its)) for its, ours in self._mounts if path.is_relative_to(its)
        )
        return next(mounted, None)

    def _name(self, path: Path, *, is_own: bool) -> str | None:
        """Return the name under which a file counts, if it does. A trainer's code may move to a snapshot."""
        if self._files.is_in_id(path):
            return None
        if (name := _name_under_roots(self._files.libraries, path)) is not None:
            return name
        if str(path).startswith(self._passed_over) or ".git" in path.parts:
            return None
        # A package's settings, logins and caches, such as ~/.netrc and all in ~/.config.
        if str(path).startswith((f"{Path.home()}/.", "/etc/")) and not is_own and path.suffix != ".py":
            return None
        return _name_under_roots(self._files.scripts, path) or str(path)


def _name_under_roots(roots: Mapping[str, Path], path: Path) -> str | None:
    names = (
        f"{label}/{path.relative_to(root)}" for label, root in roots.items() if path.is_relative_to(root)
    )
    return next(names, None)


def _folders_in(variables: tuple[str, ...], run: RunSpec) -> Iterator[str]:
    return (value.rstrip("/") for value in map({**os.environ, **run.env}.get, variables) if value)


def _not_ingredients(run: RunSpec, files: Files, folder: ExperimentFolder) -> Iterator[str]:
    """Yield how the paths begin that the id or a flag's digest covers, and those that hold what runs make."""
    yield from run.inputs
    yield from (str(file) for named in files.named.values() for file in named)
    yield from (source.path for source in (run.data, run.script) if source)
    made = [folder.out / name for name in FOLDERS_IN_OUT if name != "snapshots"]
    caches = [*files.caches, *_folders_in(_COMPILERS_CACHES, run)]
    branch = [run.branch.path] if run.branch else []
    yield from (f"{path}/" for path in (*made, *caches, *branch, Path(__file__).parents[2]))
    yield from (f"{path}/" for path in (Path.home() / ".triton", Path.home() / ".cache/torch_extensions"))
    yield f"{tempfile.gettempdir()}/torchinductor_"
