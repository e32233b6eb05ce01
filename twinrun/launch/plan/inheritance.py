"""What runs inherit from the shell and the Python of a launch: variables, and the packages on their path."""

import functools
import hashlib
import importlib.machinery
import os
import re
import site
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from twinrun.configs.cluster_schema import ClusterConfig
from twinrun.formats.spec import RunSpec, digest_of, file_digest
from twinrun.secrets import without_secrets

ABSENT = "absent"

_CHOOSES_KERNELS = re.compile(
    r"NVTE|NCCL|CUDA|CUBLAS|CUDNN|NVIDIA_TF32|TORCH|PYTORCH|TRITON|FLASH_ATT|UB_|MEGATRON_|MKL_|ONEDNN|ATEN_"
)
# These say where a job runs, or what it logs. They differ between shells, and change no result.
_CHANGES_NO_RESULT = re.compile(
    r"VISIBLE_DEVICES|DEBUG|_LOG|TRACE|TIMEOUT|CACHE|_SOCKET_|_IB_|_HOME$|_DIR$|^TORCHELASTIC"
)


@dataclass(frozen=True, kw_only=True)
class Inheritance:
    """Taken where the launch is typed, so that a later launch compares like with like."""

    variables: dict[str, str] = field(default_factory=dict)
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
        return cls(
            variables=without_secrets(chosen) | setup,
            python_path=os.environ.get("PYTHONPATH", ""),
            site_folders=[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages(),
            ignore_changes=list(cluster.ignore_changes),
        )

    def variables_of(self, run: RunSpec) -> dict[str, str]:
        return {name: value for name, value in self.variables.items() if name not in run.variables}

    def package(self, name: str, run: RunSpec) -> str:
        """What `import name` would give this run. Of an image's own packages, nothing can be seen here."""
        inherited, installed = ("", []) if run.container else (self.python_path, self.site_folders)
        inherited = "" if "PYTHONPATH" in run.unset else inherited
        own = run.env.get("PYTHONPATH", inherited).split(os.pathsep)
        return _package(name, tuple(str(Path(each).absolute()) for each in [*own, *installed] if each))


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
    """An installed package's version and build, with any edit since. Another is known by its place."""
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
    """As text: torch has thousands, and every launch looks at them all."""
    if package.is_file():
        yield str(package)
    for folder, inner, names in os.walk(package):
        inner[:] = [name for name in inner if name not in ("__pycache__", "include", "tests")]
        yield from (f"{folder}/{name}" for name in names if name.endswith(".py"))


@functools.cache
def _installed(folder: Path) -> dict[str, list[tuple[Path, str]]]:
    """For each entry of a folder, the installers' records that list it, with a digest of their hashes."""
    owners = defaultdict(list)
    for record in sorted(folder.glob("*.dist-info/RECORD")):
        listed = defaultdict(list)
        for line in record.read_bytes().splitlines():
            if b"__pycache__" not in line:
                listed[line.partition(b",")[0].partition(b"/")[0]].append(line)
        for entry, lines in listed.items():
            owners[os.fsdecode(entry)].append((record, hashlib.sha256(b"".join(sorted(lines))).hexdigest()))
    return owners
