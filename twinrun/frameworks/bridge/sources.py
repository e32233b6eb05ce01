"""Find, install and copy the Megatron-Bridge and the Megatron that a config names."""

import dataclasses
import functools
import importlib.metadata
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from twinrun.configs.schema import Code
from twinrun.errors import InputError
from twinrun.formats.spec import Source, digest_of, file_digest
from twinrun.frameworks import revisions
from twinrun.frameworks.copying import copy_whole, files_under
from twinrun.frameworks.megatron.arms import sources as megatron_sources

RELEASE = "0.8.0"
# Bridge's own list of requirements names CUDA builds. These are the ones that pre-training imports.
_REQUIREMENTS = (f"megatron-bridge=={RELEASE}", "transformers==5.23.0", "peft==0.21.0", "diffusers==0.43.0")
_FROM_THE_EXTRA = ("transformers", "accelerate", "datasets")


def trainer_code(code: Code) -> tuple[Source, Source]:
    """Return the Megatron and the Bridge. `code.path` may be a checkout of either."""
    folder = Path(code.path).expanduser().resolve() if code.path else None
    roots = (
        [root for root in (folder / "src", folder) if (root / "megatron/bridge").is_dir()] if folder else []
    )
    if not (folder and roots):
        return megatron_sources.megatron(code), _release()
    submodule = folder / "3rdparty/Megatron-LM"
    submodule_path = str(submodule) if (submodule / "megatron/core").is_dir() else None
    megatron = megatron_sources.megatron(
        dataclasses.replace(code, path=submodule_path, release=code.release or _core())
    )
    return megatron, Source(name=revisions.name_of(folder), path=str(roots[0]), digest=_digest(roots[0]))


def dependencies() -> Path | None:
    """Return the folder with Bridge's dependencies, or None if Bridge is installed beside twinrun."""
    if _installed():
        return None
    for package in _FROM_THE_EXTRA:
        if importlib.util.find_spec(package) is None:
            raise InputError(
                f"trainer=bridge needs {package}, which is not installed. Install twinrun[bridge] "
                "(`pip install '.[bridge]'` in a checkout), on Linux with Python 3.12 or later."
            )
    return megatron_sources.installed_in_cache(
        f"megatron-bridge-{RELEASE}", _REQUIREMENTS, "run twinrun where Megatron-Bridge is installed"
    )


def copy(bridge: Source, target: Path) -> None:
    root = Path(bridge.path)
    copy_whole(root, _files(root), target, lambda made: _digest(made) == bridge.digest)


def _core() -> str:
    return importlib.metadata.version("megatron-core")


def _installed() -> tuple[Path, str] | None:
    """Return the folder and version of a Bridge in this environment. NVIDIA's images have an editable one."""
    megatron = importlib.util.find_spec("megatron")
    for folder in map(Path, (megatron and megatron.submodule_search_locations) or ()):
        if (folder / "bridge").is_dir():
            return folder.parent, importlib.metadata.version("megatron-bridge")
    return None


@functools.cache
def _release() -> Source:
    folder, version = _installed() or (dependencies(), RELEASE)
    assert folder
    return Source(name=f"megatron-bridge-{version}", path=str(folder), digest=_digest(folder))


def _files(root: Path) -> Iterator[Path]:
    return files_under(root / "megatron/bridge")


def _digest(root: Path) -> str:
    source_files = (file for file in _files(root) if "__pycache__" not in file.parts)
    return digest_of({str(file.relative_to(root)): file_digest(file) for file in source_files})
