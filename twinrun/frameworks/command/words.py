"""The words of a user's command. They are never given to a shell."""

import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from twinrun.errors import InputError
from twinrun.frameworks.commands import refuse_secret

_PLACEHOLDERS = ("seed", "steps", "out", "replicate")
_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_]+)\}")
_ASSIGNMENT = re.compile(r"\w+=")
_OF_A_SHELL = re.compile(r"[|&;]+|\d?[<>]+(&\d)?")


def split(command: str | None) -> list[str]:
    try:
        words = shlex.split(command or "")
    except ValueError as error:
        raise InputError(f"trainer.command cannot be split into words: {error}.") from None
    if not words:
        raise InputError("Give the command, as in trainer.command='python train.py --seed {seed}'.")
    if _ASSIGNMENT.match(words[0]):
        raise InputError(f"trainer.command runs without a shell. Write `env {words[0]} ...`, or use arm.env.")
    for word in filter(_OF_A_SHELL.fullmatch, words):
        raise InputError(
            f"trainer.command runs without a shell, so `{word}` would be an argument. Put the command "
            'into a script that passes its arguments on with "$@".'
        )
    return words


def without_python_path(words: list[str]) -> tuple[list[str], dict[str, str]]:
    """Take PYTHONPATH out of a leading `env`, where it would replace the path that starts the witness."""
    settings = list(itertools.takewhile(_ASSIGNMENT.match, words[1:])) if Path(words[0]).name == "env" else []
    paths = [word for word in settings if word.startswith("PYTHONPATH=") and not placeholders([word])]
    if not paths or len(settings) == len(words) - 1:
        return words, {}
    others = [word for word in settings if word not in paths]
    rest = words[1 + len(settings) :]
    return [*([words[0], *others] if others else []), *rest], {"PYTHONPATH": paths[-1].partition("=")[2]}


def check(words: Sequence[str]) -> None:
    for name in placeholders(words) - set(_PLACEHOLDERS):
        known = ", ".join(f"{{{filled_in}}}" for filled_in in _PLACEHOLDERS)
        raise InputError(f"Nothing fills in {{{name}}}. twinrun fills in {known}, and what the arm tunes.")
    for text in (*words, shlex.join(words)):
        refuse_secret("The command", text)


def with_tuned_values(words: Sequence[str], values: Mapping[str, object]) -> list[str]:
    filled_words = list(words)
    for name, value in values.items():
        if not any(f"{{{name}}}" in word for word in filled_words):
            raise InputError(
                f"The command has no {{{name}}}, so no tuned value would reach it. Add one, as in "
                f"--{name} {{{name}}}."
            )
        filled_words = [word.replace(f"{{{name}}}", str(value)) for word in filled_words]
    return filled_words


def placeholders(words: Sequence[str]) -> set[str]:
    return {name for word in words for name in _PLACEHOLDER.findall(word)}


def filled(word: str, values: Mapping[str, object]) -> str:
    return _PLACEHOLDER.sub(lambda found: str(values[found[1]]), word)
