"""Have torchtitan's own parser resolve a command line."""

import contextlib
import dataclasses
import functools
import io
import logging
import re
from collections.abc import Iterator
from typing import Any

from torchtitan.config import ConfigManager

from twinrun.errors import InputError
from twinrun.formats.spec import Settings

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_DECORATION = re.compile(r"\x1b\[[\d;]*m|[\u2500-\u257f]|-{4,}")
_HELP = re.compile(r" (?:Perhaps you meant|For full help)")


def resolve(words: list[str]) -> Settings:
    """Return every setting, under a dotted name such as `training.steps`."""
    # Its warnings would pass for part of the complaint.
    logging.disable(logging.WARNING)
    printed = io.StringIO()
    try:
        with contextlib.redirect_stderr(printed), contextlib.redirect_stdout(printed):
            config = ConfigManager().parse_args(words)
    except SystemExit:
        complaint = _HELP.split(" ".join(_DECORATION.sub("", printed.getvalue()).split()))[0]
        raise InputError(f"torchtitan refused its arguments: {complaint}") from None
    except Exception as error:
        raise InputError(f"torchtitan refused its config: {error}") from None
    return dict(_flattened(config, ""))


def _flattened(value: Any, name: str) -> Iterator[tuple[str, str]]:
    inner: dict[Any, Any]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Two kinds of component can have the same fields.
        yield f"{name}.class".lstrip("."), type(value).__qualname__.removesuffix(".Config")
        inner = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, dict) and value:
        inner = value
    elif isinstance(value, list | tuple) and any(map(dataclasses.is_dataclass, value)):
        inner = dict(enumerate(value))
    else:
        yield name, _text(value)
        return
    for key, member in inner.items():
        yield from _flattened(member, f"{name}.{key}".lstrip("."))


def _text(value: Any) -> str:
    """Spell a setting alike in every process, since it becomes part of a run's id."""
    if isinstance(value, functools.partial):
        given = [
            *map(_text, value.args),
            *(f"{key}={_text(member)}" for key, member in value.keywords.items()),
        ]
        return f"{_text(value.func)}({', '.join(given)})"
    if isinstance(value, set | frozenset):
        return str(sorted(map(_text, value)))
    return _ADDRESS.sub("", getattr(value, "__qualname__", None) or str(value))
