"""Find, and fingerprint, the Megatron and the text that a config names."""

import functools
import hashlib
import importlib.metadata
import logging
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from twinrun.configs.schema import Code
from twinrun.errors import InputError, missing_extra
from twinrun.formats.spec import Source, digest_of, file_digest
from twinrun.formats.stored_files import write_whole
from twinrun.frameworks import revisions
from twinrun.frameworks.copying import files_under
from twinrun.processes.machine import cache as cache

_log = logging.getLogger(__name__)

SOURCE_SUFFIXES = {".py", ".cpp", ".cu", ".cuh", ".h"}
_NUMERICAL_PACKAGES = ("torch", "emerging-optimizers")
_INSTALL_SECONDS = 600


@functools.cache
def package_versions() -> dict[str, str]:
    try:
        return {name: importlib.metadata.version(name) for name in _NUMERICAL_PACKAGES}
    except importlib.metadata.PackageNotFoundError as missing:
        raise missing_extra(str(missing.name)) from None


def megatron(code: Code) -> Source:
    if code.path is not None:
        folder = Path(code.path).expanduser().resolve()
        return _megatron_in(folder, revisions.name_of(folder))
    if not re.fullmatch(r"\d[\w.]*", code.release or ""):
        raise InputError(f"code.release must be a version of megatron-core, not {code.release!r}.")
    return _megatron_in(_release(str(code.release)), f"megatron-{code.release}")


def text(path: str | None, *, key: str = "data.path") -> Source:
    file = _embedded_text() if path is None else Path(path).expanduser().resolve()
    if not file.is_file():
        raise InputError(f"{key}: {file} is not a file.")
    return _text_in(file, "embedded text" if path is None else str(file))


def forget() -> None:
    """Read the files again at the next call. Within one plan, each is hashed once."""
    _megatron_in.cache_clear()
    _text_in.cache_clear()


@functools.cache
def _text_in(file: Path, name: str) -> Source:
    return Source(name=name, path=str(file), digest=file_digest(file))


@functools.cache
def _megatron_in(folder: Path, name: str) -> Source:
    for part in ("core", "training"):
        if not (folder / "megatron" / part).is_dir():
            raise InputError(
                f"code.path: {name} has no megatron/{part}. Name the folder that holds `megatron/`, "
                "such as a Megatron-LM checkout."
            )
    files = (file for file in files_under(folder / "megatron") if file.suffix in SOURCE_SUFFIXES)
    # `relative_to` would take longer than the hashing.
    digests = {str(file).removeprefix(str(folder)).lstrip("/"): file_digest(file) for file in files}
    return Source(name=name, path=str(folder), digest=digest_of(digests))


def _release(version: str) -> Path:
    for installed in importlib.metadata.distributions(name="megatron-core"):
        folder = Path(str(installed.locate_file("")))
        if installed.version == version and (folder / "megatron" / "core").is_dir():
            return folder
    advice = "unpack that release anywhere and name it with code.path=DIR"
    return installed_in_cache(f"megatron-core-{version}", [f"megatron-core=={version}"], advice)


def installed_in_cache(name: str, requirements: Sequence[str], advice: str) -> Path:
    """Install packages into a folder of the cache, once and without their own dependencies."""
    folder = cache() / name
    if not folder.is_dir():
        cache().mkdir(parents=True, exist_ok=True)
        with FileLock(cache() / "install.lock"):
            if not folder.is_dir():
                _install(requirements, folder, advice)
    return folder


def _install(requirements: Sequence[str], folder: Path, advice: str) -> None:
    named = requirements[0].replace("==", " ")
    _log.info("Installing %s into %s, once.", named, folder)
    with tempfile.TemporaryDirectory(dir=cache()) as scratch:
        target = Path(scratch) / "release"
        pip = [sys.executable, "-P", "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary", ":all:"]
        command = [*pip, "--target", str(target), *requirements]
        try:
            subprocess.run(command, capture_output=True, text=True, timeout=_INSTALL_SECONDS, check=True)
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            failed = isinstance(error, subprocess.CalledProcessError)
            reason = str(error.stderr).strip().rpartition("\n")[2] if failed else "pip timed out"
            raise InputError(
                f"Could not install {named}: {reason}\nWithout a package index, {advice}."
            ) from None
        target.rename(folder)


def _embedded_text() -> Path:
    from pydoc_data.topics import topics

    content = "\n".join(topics[topic] for topic in sorted(topics)).encode()
    # The text changes with Python's version, so each version of it gets its own file.
    file = cache() / f"text-{hashlib.sha256(content).hexdigest()[:16]}.txt"
    if not file.is_file():
        cache().mkdir(parents=True, exist_ok=True)
        write_whole(file, content)
    return file
