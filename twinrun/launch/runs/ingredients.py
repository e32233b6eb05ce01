"""What went into a run beyond its id: the variables that it inherited, and all that it imported and read."""

import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from twinrun.formats.spec import RunSpec, digest_of
from twinrun.formats.store import ExperimentFolder, RunFolder
from twinrun.formats.stored_files import read_as, write_json
from twinrun.frameworks.protocol import Files
from twinrun.frameworks.trainers import trainer_of
from twinrun.harness.witness.sitecustomize import digest
from twinrun.launch.plan.inheritance import ABSENT, Inheritance

MIXED = "changed while the run trained"
"""In place of a value that was not the same throughout."""

# The id covers these.
_OWN_PACKAGES = ("twinrun", "megatron", "__main__")
_COMPILERS_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME")


@dataclass(kw_only=True)
class Ingredients:
    variables: dict[str, str] = field(default_factory=dict)
    flags: dict[str, str] = field(default_factory=dict)
    """A digest of the files that each flag names."""
    packages: dict[str, str] = field(default_factory=dict)
    """For each name that the ranks tried to import."""
    files: dict[str, str] = field(default_factory=dict)
    """A digest of each module and other file that they read, outside the installed packages."""
    images: dict[str, str] = field(default_factory=dict)
    """A digest of the packages in the container."""

    @classmethod
    def load(cls, stored: RunFolder) -> Self | None:
        return read_as(cls, stored.ingredients) if stored.ingredients.exists() else None

    def save(self, stored: RunFolder) -> None:
        write_json(stored.ingredients, dataclasses.asdict(self))

    def entries(self) -> Iterator[tuple[str, str, str]]:
        """Each one's kind, name and value."""
        return ((kind, name, value) for kind, known in vars(self).items() for name, value in known.items())


@dataclass
class Present:
    """What the same ingredients are now. It reads each file once."""

    inheritance: Inheritance
    _digests: dict[Path, str] = field(default_factory=dict)

    def before_start(self, run: RunSpec) -> Ingredients:
        named = {
            flag: "".join(map(self._digest, files))
            for flag, files in trainer_of(run).files(run).named.items()
        }
        flags = {flag: digest_of(digests) for flag, digests in named.items()}
        return Ingredients(variables=self.inheritance.variables_of(run), flags=flags)

    def of(self, recorded: Ingredients, run: RunSpec) -> Ingredients:
        files = trainer_of(run).files(run)
        roots = {**files.libraries, **files.scripts}

        def located(name: str) -> Path:
            root, _, rest = name.partition("/")
            return roots[root] / rest if root in roots else Path(name)

        return dataclasses.replace(
            self.before_start(run),
            packages={name: self.inheritance.package(name, run) for name in recorded.packages},
            files={name: self._digest(located(name)) for name in recorded.files},
            images=recorded.images,
        )

    def _digest(self, file: Path) -> str:
        if file not in self._digests:
            self._digests[file] = digest(file) if file.is_file() else ABSENT
        return self._digests[file]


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
        self._run, self._stored, self._inheritance = run, folder.run(run.id), inheritance
        self._mounts = sorted(mounts.items(), reverse=True)
        self._files = trainer_of(run).files(run)
        self._passed_over = tuple(_not_ingredients(run, self._files, folder))
        self._offsets: dict[Path, int] = {}
        self._written: set[str] = set()
        self._known = Ingredients()

    def begin(self, *, resumes: bool) -> None:
        """Before the ranks start. A run that does not resume forgets what its earlier attempts took in."""
        run, inheritance = self._run, self._inheritance
        self._known = (resumes and Ingredients.load(self._stored)) or Ingredients()
        if not resumes:
            self._discard_notes()
        # Left by a supervisor that was killed.
        self.finish()
        at_start = Present(inheritance).before_start(run)
        if resumes:
            for name in self._known.variables.keys() - at_start.variables.keys():
                self._known.variables[name] = MIXED
        for kind, name, value in at_start.entries():
            self._add(kind, name, value)
        if run.device == "cuda":
            # cuDNN, cuBLAS and NCCL are loaded from this package without an import.
            self._add("packages", "nvidia", inheritance.package("nvidia", run))
        self._known.save(self._stored)

    def catch_up(self) -> None:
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
        """Once no rank is running."""
        self.catch_up()
        self._discard_notes()

    def _discard_notes(self) -> None:
        for notes in self._stored.notes():
            notes.unlink()

    def _take(self, what: str, subject: str, value: str = "") -> None:
        run = self._run
        if what == "import":
            if subject.isidentifier() and subject not in (*_OWN_PACKAGES, *sys.stdlib_module_names):
                self._add("packages", subject, self._inheritance.package(subject, run))
        elif what == "installed":
            if run.container:
                self._add("images", run.container.name, subject)
        elif (name := self._name(subject)) and what == "write":
            # What a run writes, such as a cache or a log of its own, is no ingredient of it.
            self._written.add(name)
            self._known.files.pop(name, None)
        elif name and name not in self._written:
            self._add("files", name, value)

    def _add(self, kind: str, name: str, value: str) -> None:
        known = getattr(self._known, kind)
        known[name] = value if known.get(name, value) == value else MIXED

    def _name(self, opened: str) -> str | None:
        """Under which a file is recorded, if it is. The trainer's code may move, as to a snapshot."""
        path = Path(opened)
        if self._run.container:
            outside = (
                Path(ours, path.relative_to(its)) for its, ours in self._mounts if path.is_relative_to(its)
            )
            if (path := next(outside, Path())) == Path():
                return None
        if self._files.is_in_id(path):
            return None
        if (name := _under(self._files.libraries, path)) is not None:
            return name
        if str(path).startswith(self._passed_over) or (path.suffix != ".py" and _is_a_tools_own(path)):
            return None
        return _under(self._files.scripts, path) or str(path)


def _under(roots: Mapping[str, Path], path: Path) -> str | None:
    names = (
        f"{label}/{path.relative_to(root)}" for label, root in roots.items() if path.is_relative_to(root)
    )
    return next(names, None)


def _not_ingredients(run: RunSpec, files: Files, folder: ExperimentFolder) -> Iterator[str]:
    """How the paths begin that the id or a flag's digest covers, and those that hold what runs make."""
    yield from run.inputs
    yield from (str(file) for named in files.named.values() for file in named)
    yield from (source.path for source in (run.data, run.script) if source)
    made = [folder.out / name for name in ("runs", "preparations", "data-cache")]
    caches = [
        *files.caches,
        *filter(None, map({**os.environ, **run.env}.get, _COMPILERS_CACHES)),
    ]
    branch = [run.branch.path] if run.branch else []
    yield from (f"{each}/" for each in (*made, *caches, *branch, Path(__file__).parents[2]))
    yield from (f"{each}/" for each in (Path.home() / ".triton", Path.home() / ".cache/torch_extensions"))
    yield f"{tempfile.gettempdir()}/torchinductor_"


def _is_a_tools_own(path: Path) -> bool:
    """Settings, logins and caches, such as ~/.netrc and all in ~/.config."""
    return str(path).startswith(f"{Path.home()}/.") or ".git" in path.parts
