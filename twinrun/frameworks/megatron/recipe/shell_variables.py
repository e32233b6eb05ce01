"""A shell's variables, as far as reading its script tells them."""

from dataclasses import dataclass, field, replace

from twinrun.errors import InputError
from twinrun.frameworks.megatron.recipe.command_line import (
    CALLERS_EXTRAS,
    has_flags,
    script_index,
    sort_arguments,
)
from twinrun.frameworks.megatron.recipe.config import is_training_variable
from twinrun.frameworks.megatron.recipe.unknowns import split, unknown, unknown_flags

MOST_CHARACTERS = 1 << 20
BLANKS = " \t\n"
ARGUMENTS = "@"
"""The variable that holds `$1`, `$2` and so on."""


@dataclass
class Variables:
    values: dict[str, list[str]] = field(default_factory=lambda: {"IFS": [BLANKS]})
    """A plain variable is a list of one, and an unset one is empty. Any other name is the caller's."""
    exported: dict[str, bool] = field(default_factory=dict)
    """False where the `export` may not have run."""
    exports_all: bool = False
    has_unseen: bool = False
    """Whether code that was not read, such as a sourced file, may have set any name."""

    def copy(self) -> "Variables":
        return replace(self, values=dict(self.values), exported=dict(self.exported))

    def get(self, name: str) -> list[str] | None:
        """Return a variable's items, or None if it is left to the script's caller."""
        if name not in self.values and self.has_unseen and name != ARGUMENTS:
            return [self.stand_in(name)]
        return self.values.get(name)

    def set(self, name: str, items: list[str]) -> None:
        if sum(map(len, items)) + len(items) > MOST_CHARACTERS:
            raise InputError(f"${name} grows past {MOST_CHARACTERS:,} characters.")
        self.values[name] = items
        if self.exports_all:
            self.exported[name] = True

    def unset(self, name: str) -> None:
        self.values[name] = []
        self.exported.pop(name, None)

    def stand_in(self, name: str, written: str = "") -> str:
        """Return the unknown marker for a variable, or for the expression `written` on it."""
        holds_flags = has_flags(self.values.get(name, [])) or CALLERS_EXTRAS.fullmatch(f"${name}")
        return (unknown_flags if holds_flags else unknown)(written or f"${name}")

    def forget(self, name: str) -> None:
        """Make a variable's value unknown."""
        self.set(name, [self.stand_in(name)])

    def forget_all(self) -> None:
        for name in self.values:
            if name not in ("IFS", ARGUMENTS) and not is_training_variable(name):
                self.forget(name)
        self.has_unseen = True

    def environment(self) -> dict[str, str | None]:
        """Return the variables that a command inherits, with None for one that the script has unset."""
        found: dict[str, str | None] = {
            name: None for name, items in self.values.items() if not items and is_training_variable(name)
        }
        for name, is_sure in self.exported.items():
            if items := self.values.get(name):
                found[name] = items[0] if is_sure else self.stand_in(name)
        return found

    def either(self, other: "Variables") -> "Variables":
        """Merge the variables of two branches. What they disagree on becomes unknown."""
        values = {
            name: either_words(name, self.get(name), other.get(name)) for name in self.values | other.values
        }
        exported = {
            name: self.exported.get(name, False) and other.exported.get(name, False)
            for name in self.exported | other.exported
        }
        return Variables(
            values, exported, self.exports_all or other.exports_all, self.has_unseen or other.has_unseen
        )


def either_words(name: str, first: list[str] | None, second: list[str] | None) -> list[str]:
    """Merge the values that a variable has in two branches."""
    if first is not None and first == second:
        return first
    sides = [first or [], second or []]
    if not any(map(has_flags, sides)):
        return [Variables().stand_in(name)]
    is_array = any(len(side) > 1 for side in sides)
    words = _either_flags(
        f"${name}",
        *(
            [
                word
                for item in side
                for word in (split(item) if len(side) == 1 or has_flags([item]) else [item])
            ]
            for side in sides
        ),
    )
    return words if is_array else [f" {' '.join(words)} "]


def _either_flags(name: str, first: list[str], second: list[str]) -> list[str]:
    """Merge two branches' flags. A flag on which they disagree gets an unknown value."""
    start, other_start = script_index(first), script_index(second)
    if start is not None and other_start is not None and first[start] == second[other_start]:
        # What comes before the script is a launcher or a profiler.
        launcher = min(first[: start + 1], second[: other_start + 1], key=len)
        return [*launcher, *_either_flags(name, first[start + 1 :], second[other_start + 1 :])]
    one, other = sort_arguments(first), sort_arguments(second)
    if one.leading != other.leading or start is not None or other_start is not None:
        return [unknown_flags(name)]
    words = [*one.leading, *dict.fromkeys(map(_as_unread, one.unread + other.unread))]
    for flag, values in (one.flags | other.flags).items():
        agreed = values if one.flags.get(flag) == other.flags.get(flag) else [unknown(name)]
        # After `=`, a word is a value whatever it looks like.
        is_joined = bool(agreed) and agreed[0].startswith(("--", "\0"))
        words += [f"--{flag}={agreed[0]}", *agreed[1:]] if is_joined else [f"--{flag}", *agreed]
    return words


def _as_unread(word: str) -> str:
    return word if word.startswith("--") or CALLERS_EXTRAS.fullmatch(word.strip("\0")) else f"--{word}"
