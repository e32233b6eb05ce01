"""The errors that a command turns into one message and an exit status."""

import contextlib
from collections.abc import Iterator


class TwinrunError(Exception):
    """An expected failure. Its message is all that the user sees, so it says what to do."""

    exit_status = 4


class InputError(TwinrunError, ValueError):
    """The user's files, settings or machine do not allow an answer."""

    exit_status = 2


class RunFailedError(TwinrunError):
    """A training run ended without finishing."""

    exit_status = 3


@contextlib.contextmanager
def about_arm(arm: str) -> Iterator[None]:
    """Name the arm in an error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Arm {arm}: {error}") from None


def missing_extra(package: str) -> InputError:
    return InputError(
        f"This command needs {package}, which is not installed. Install twinrun with its `train` extra, "
        "twinrun[train] (`pip install '.[train]'` in a checkout), on Linux with Python 3.12 or later."
    )
