"""What runs inherit from the shell and the Python of a launch: variables, and the packages on their path."""

import functools
import hashlib
import importlib.machinery
import os
import re
import shutil
import site
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from twinrun.configs.cluster_schema import ClusterConfig
from twinrun.formats.spec import RunSpec, digest_of, file_digest
from twinrun.frameworks.frozen.wrappers import PYTHON_ON_PATH
from twinrun.secrets import is_secret, without_secrets

ABSENT = "absent"
ALL_VARIABLES = "*"
READ_BY_COMPILED_CODE = ("PYTHONHASHSEED", "PYTHONOPTIMIZE", "LD_PRELOAD", "XLA_FLAGS")
"""The witness cannot see these being read, so they count for every run."""

_CHOOSES_KERNELS = re.compile(
    r"NVTE|NCCL|CUDA|CUBLAS|CUDNN|NVIDIA_TF32|TORCH|PYTORCH|TRITON|FLASH_ATT|UB_|MEGATRON_|MKL_|ONEDNN|ATEN_"
)
# These say where a job runs, or what it logs. They differ between shells, and change no result.
_CHANGES_NO_RESULT = re.compile(
    r"VISIBLE_DEVICES|DEBUG|_LOG|TRACE|TIMEOUT|CACHE|_SOCKET_|_IB_|_HOME$|_DIR$|^TORCHELASTIC"
)
# These describe the terminal, the login, the node or the job. Search paths count by what they lead to.
_OF_THE_SESSION = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|(\w*_)?TERM\w*|\w*COLORS?\w*|\w*TTY|TMUX\w*|STY|WINDOW(ID)?|\w*DISPLAY"
    r"|PS\d|PROMPT\w*|HIST\w+|LANG\w*|LC_\w+|(SSH|XDG|DBUS|VSCODE|GPG|GITHUB|RUNNER|CI|BASH|PYTEST|WANDB)(_\w+)?"
    r"|HOST(NAME)?|(SLURMD?|SRUN|SUBMITIT|PMIX?|TORCHELASTIC|TWINRUN|MASTER)_\w+|\w*VISIBLE_DEVICES"
    r"|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|TE?MP(DIR)?|(PYTHON|MAN|LD_LIBRARY_)?PATH|(?i:\w+_proxy)"
)
# A package that reads one of these only finds its files, or decides what to print.
_OF_A_PACKAGES_SETUP = re.compile(
    r"HOME|USER(NAME)?|LO?G?NAME|SHELL|\w+_(PATH|ROOT|PREFIX)|\w*(VERBOS|PROGRESS|TELEMETRY|OFFLINE|WARN)\w*"
    r"|(TQDM|CONDA|VIRTUAL_ENV|UV|SSL)\w*"
)


def can_matter(name: str, *, is_own: bool) -> bool:
    """Say whether a variable counts as an input, when the user's own code or else a package reads it."""
    if _OF_THE_SESSION.fullmatch(name) or is_secret(name):
        return False
    return is_own or not (
        name == ALL_VARIABLES or _CHANGES_NO_RESULT.search(name) or _OF_A_PACKAGES_SETUP.fullmatch(name)
    )


@dataclass(frozen=True, kw_only=True)
class Inheritance:
    """Taken where the launch is typed, so that a later launch compares like with like."""

    variables: dict[str, str] = field(default_factory=dict)
    """The values of those that choose kernels."""
    exported: dict[str, str] = field(default_factory=dict)
    """A digest of each variable that could be an input. Only those that a run reads count."""
    python_path: str = ""
    site_folders: list[str] = field(default_factory=list)
    ignore_changes: list[str] = field(default_factory=list)

    @classmethod
    def here(cls, cluster: ClusterConfig) -> Self:
        _installed.cache_clear()
        _package.cache_clear()
        chosen = {
            name: value
            for name, value in sorted(os.environ.items())
            if _CHOOSES_KERNELS.match(name) and not _CHANGES_NO_RESULT.search(name)
        }
        setup = {"cluster.setup": digest_of(cluster.setup)} if cluster.setup else {}
        relevant = {name: value for name, value in os.environ.items() if can_matter(name, is_own=True)}
        exported = {name: digest_of(value)[:8] for name, value in without_secrets(relevant).items()}
        pythons = [shutil.which(name) for name in ("python", "python3")]
        return cls(
            exported={**exported, ALL_VARIABLES: digest_of(exported), PYTHON_ON_PATH: digest_of(pythons)},
            variables=without_secrets(chosen) | setup,
            python_path=os.environ.get("PYTHONPATH", ""),
            site_folders=[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages(),
            ignore_changes=list(cluster.ignore_changes),
        )

    def variables_of(self, run: RunSpec) -> dict[str, str]:
        return {name: value for name, value in self.variables.items() if name not in run.variables}

    def package(self, name: str, run: RunSpec) -> str:
        """Describe what `import name` would give this run. An image's own packages cannot be seen here."""
        inherited, installed = ("", []) if run.container else (self.python_path, self.site_folders)
        inherited = "" if "PYTHONPATH" in run.unset else inherited
        run_folders = run.env.get("PYTHONPATH", inherited).split(os.pathsep)
        return _package(
            name, tuple(str(Path(folder).absolute()) for folder in [*run_folders, *installed] if folder)
        )


@functools.cache
def _package(name: str, folders: tuple[str, ...]) -> str:
    found = []
    for folder in folders:
        # A finder of its own, since Python's remember what a folder once held.
        finder = importlib.machinery.FileFinder(
            folder,
            (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
            (importlib.machinery.SourceFileLoader, importlib.machinery.SOURCE_SUFFIXES),
        )
        if spec := finder.find_spec(name):
            place = Path((spec.submodule_search_locations or [str(spec.origin)])[0])
            if spec.loader:
                return _describe(place)
            # The parts of a namespace package.
            found.append(_describe(place))
    return ", ".join(found) or ABSENT


def _describe(package: Path) -> str:
    """Describe an installed package by its version, build and later edits, and any other by its place."""
    owners = _installed(package.parent).get(package.name)
    if not owners:
        return f"in {package.parent}"
    installed_at = max(record.stat().st_mtime for record, _ in owners)
    edited = {
        os.path.relpath(file, package): file_digest(Path(file))
        for file in _python_files(package)
        if os.stat(file).st_mtime > installed_at  # noqa: PTH116
    }
    versions = " ".join(record.parent.stem for record, _ in owners)
    return f"{versions} ({digest_of([[build for _, build in owners], edited])[:8]})"


def _python_files(package: Path) -> Iterator[str]:
    """Yield a package's source files as text: torch has thousands, and every launch looks at them all."""
    if package.is_file():
        yield str(package)
    for folder, inner, names in os.walk(package):
        inner[:] = [name for name in inner if name not in ("__pycache__", "include", "tests")]
        yield from (f"{folder}/{name}" for name in names if name.endswith(".py"))


@functools.cache
def _installed(folder: Path) -> dict[str, list[tuple[Path, str]]]:
    """Map each entry of a folder to the installers' records that list it, with a digest of their hashes."""
    owners = defaultdict(list)
    for record in sorted(folder.glob("*.dist-info/RECORD")):
        listed = defaultdict(list)
        for line in record.read_bytes().splitlines():
            if b"__pycache__" not in line:
                listed[line.partition(b",")[0].partition(b"/")[0]].append(line)
        for entry, lines in listed.items():
            owners[os.fsdecode(entry)].append((record, hashlib.sha256(b"".join(sorted(lines))).hexdigest()))
    return owners
