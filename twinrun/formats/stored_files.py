"""How any stored file is written and read: whole, with a format version, and checked before use."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from twinrun.errors import InputError

FORMAT_VERSION = 1

_Record = TypeVar("_Record")


class DamagedError(InputError):
    """A stored file is not as twinrun wrote it."""

    def __init__(self, path: Path, how: object) -> None:
        # The files of a run only make sense together.
        lost = "its run's folder" if path.parent.parent.name in ("runs", "preparations") else "it"
        super().__init__(
            f"{path} is damaged: {str(how)[:200].rstrip('.')}. "
            f"Restore it from a copy, or move {lost} away and repeat the command that made it."
        )


def write_whole(path: Path, content: bytes) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False)
    write_whole(path, f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` stored, less its format version."""
    return versioned(path, path.read_bytes())


def read_as(kind: type[_Record], path: Path) -> _Record:
    """Read a stored dataclass."""
    # Not at the top: ranks read their job and their run folder, in images that need not have it.
    import pydantic

    versioned(path, text := path.read_bytes())
    try:
        return pydantic.TypeAdapter(kind).validate_json(text, strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise DamagedError(
            path, f"{first['msg']} at {'.'.join(map(str, first['loc'])) or 'its top'}"
        ) from None


def versioned(path: Path, text: bytes) -> dict[str, Any]:
    content = json_object(path, text)
    version = content.pop("format_version", None)
    if not isinstance(version, int):
        raise InputError(f"{path} has no format version, so twinrun did not write it.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this twinrun reads up to {FORMAT_VERSION}. "
            "Upgrade twinrun."
        )
    return content


def json_object(path: Path, text: bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedError(path, error) from None
    if not isinstance(content, dict):
        raise DamagedError(path, "it should hold JSON objects")
    return content


def tail(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read()
