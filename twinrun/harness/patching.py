"""Replace a name in someone else's code, failing loudly if it is not there."""

import importlib
from collections.abc import Callable
from typing import Any

from twinrun.errors import InputError


def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    """Set `owner.name` to `wrapper(original)`. `owner` may be a module's name."""
    if isinstance(owner, str):
        owner = importlib.import_module(owner)
    if not hasattr(owner, name):
        raise InputError(
            f"twinrun needs to adapt {getattr(owner, '__name__', type(owner).__name__)}.{name}, which this "
            "trainer or torch does not have. Use a supported release or, for Megatron, ranks=real on GPUs."
        )
    setattr(owner, name, wrapper(getattr(owner, name)))


def replace(owner: Any, name: str, value: Any) -> None:
    wrap(owner, name, lambda _: value)


def returning(value: Any = None) -> Callable[..., Any]:
    """Return a function that takes anything and returns `value`."""
    return lambda *_, **__: value
