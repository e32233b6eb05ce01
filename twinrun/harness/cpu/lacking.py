"""What a stand-in does not do is an error that names it, never a path that quietly does something else."""

from typing import Any, NoReturn

from twinrun.errors import InputError


def lacks(what: str) -> NoReturn:
    """Raise the error for a feature that has no stand-in on the CPU."""
    raise InputError(
        f"This needs {what}, for which twinrun has no stand-in on the CPU. Remove the flag that asks for "
        "it, or use device=cuda."
    )


def refuse_options(owner: str, **options: object) -> None:
    """Raise an error if any of these options of the real library is on."""
    for name, value in options.items():
        if value is not None and value is not False:
            lacks(f"the option `{name}` of {owner}")


def placeholder(name: str) -> type:
    """Return a name that Megatron imports, subclasses or tests with isinstance. Calling it is an error."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        lacks(name)

    return type(name.rpartition(".")[2], (), {"__new__": refuse})
