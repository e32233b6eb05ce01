"""How any stored file is written and read: whole, with a format version, and checked before use."""

import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from twinrun.errors import InputError

FORMAT_VERSION = 1
FINITE_NUMBERS = {"allow_inf_nan": False}
"""As a record's `__pydantic_config__`, it makes `read_as` refuse NaN and infinity."""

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
    """Replace `path` atomically, so that a crash or a full disk leaves the old file whole."""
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


def is_written_by_twinrun(path: Path) -> bool:
    """Say whether a JSON file begins as every stored file and all `--json` output does."""
    with path.open("rb") as file:
        return bool(re.match(rb'\{\s*"format_version": \d', file.read(64)))


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` stored, less its format version."""
    return versioned(path, path.read_bytes())


def read_as(
    kind: type[_Record], path: Path, *, upgrade: Callable[[dict[str, Any]], None] | None = None
) -> _Record:
    """Read a stored dataclass, and check it against its types.

    Its `__post_init__` checks what types cannot, by raising ValueError. `upgrade` first edits an older
    file's JSON in place.
    """
    # Not at the top: ranks read their run folder, in images that need not have it.
    import pydantic

    content = versioned(path, text := path.read_bytes())
    if upgrade:
        upgrade(content)
        text = json.dumps(content).encode()
    try:
        return _validator(cast(Hashable, kind)).validate_json(text, strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise DamagedError(
            path, f"{first['msg']} at {'.'.join(map(str, first['loc'])) or 'its top'}"
        ) from None


@functools.cache
def _validator(kind: Any) -> Any:
    """Return a type's validator. Cached, since building one takes far longer than using it."""
    import pydantic

    return pydantic.TypeAdapter(kind)


def only_with(*fields: str) -> dict[str, tuple[str, ...]]:
    """Make a field's metadata by which `as_json` leaves its key out unless one of these fields is set."""
    return {"only_with": fields}


def as_json(record: Any) -> Any:
    """Convert a dataclass, and all inside it, to JSON's own types."""
    if isinstance(record, list | tuple):
        return [item if isinstance(item, float) else as_json(item) for item in record]
    if isinstance(record, dict):
        return {key: as_json(item) for key, item in record.items()}
    if not dataclasses.is_dataclass(record):
        return record
    return {
        field.name: as_json(getattr(record, field.name))
        for field in dataclasses.fields(record)
        if not field.metadata
        or any(getattr(record, name) is not None for name in field.metadata["only_with"])
    }


def with_json_numbers(record: Any) -> Any:
    """Return a copy with Python's floats for NumPy's, and None for a number that is not finite."""
    if isinstance(record, float):
        return float(record) if math.isfinite(record) else None
    if isinstance(record, list | tuple):
        return type(record)(map(with_json_numbers, record))
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        return dataclasses.replace(
            record, **{name: with_json_numbers(item) for name, item in vars(record).items()}
        )
    return record


def versioned(path: Path, text: bytes, *, newest: int = FORMAT_VERSION) -> dict[str, Any]:
    content = json_object(path, text)
    version = content.pop("format_version", None)
    if not isinstance(version, int):
        raise InputError(f"{path} has no format version, so twinrun did not write it.")
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this twinrun reads up to {newest}. Upgrade twinrun."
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


def log_tail(log: Path) -> str:
    return tail(log, 1 << 20).decode(errors="replace")


def tail(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read()
