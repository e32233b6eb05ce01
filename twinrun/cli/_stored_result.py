"""Show a stored result that may have been edited or damaged since."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jinja2

from twinrun.errors import InputError
from twinrun.formats.store import ExperimentFolder
from twinrun.formats.stored_files import DamagedError, read_json


@contextlib.contextmanager
def showing_result(folder: ExperimentFolder) -> Iterator[dict[str, Any]]:
    """A result has no schema but the code that shows it, so what that code trips over is the damage."""
    result = read_json(folder.result)
    try:
        yield result
    except InputError:
        raise
    except (
        LookupError,
        TypeError,
        AttributeError,
        ValueError,
        ArithmeticError,
        jinja2.UndefinedError,
    ) as error:
        raise DamagedError(folder.result, f"it is not a whole result ({error!r})") from None
