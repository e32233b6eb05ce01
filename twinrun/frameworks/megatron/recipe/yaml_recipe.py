"""Read a recipe in the form of Megatron-LM's functional tests: YAML with `MODEL_ARGS` and `ENV_VARS`.

Values become words as in `tests/functional_tests/shell_test_utils/_run_training.sh` there.
"""

import re
import shlex
from collections.abc import Mapping
from typing import Any

import yaml

from twinrun.errors import InputError
from twinrun.frameworks.megatron.recipe.config import Recipe
from twinrun.frameworks.megatron.recipe.unknowns import split, unknown

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?)[-=]([^{}]*))?\}|\{[^}]*\}+|\(.*\))|`[^`]*`")
_HYBRID_FLAGS = {"hybrid-layer-pattern", "hybrid-override-pattern"}


class _TextLoader(yaml.SafeLoader):
    """Keeps each value as it was typed: to YAML 1.1, `no` is false and `1:30` is 90."""


_TextLoader.yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}


def read_yaml_recipe(text: str) -> Recipe:
    sections = _sections(text)
    variables: dict[str, str] = {}
    for name, value in _mapping(sections, "ENV_VARS").items():
        variables[name] = _expand_variables(_scalar(name, value), variables)

    recipe = Recipe()
    for flag, value in _mapping(sections, "MODEL_ARGS").items():
        if not re.fullmatch(r"--[\w.-]+", flag):
            raise InputError(f"`{flag}` in MODEL_ARGS is no flag. Write each as `--name: value`.")
        words = _words(flag, value, variables)
        if words in (["false"], ["False"], ["FALSE"], ["null"], ["~"]):
            recipe.drop(flag, "the recipe turns these off")
        else:
            recipe.add_flag(flag[2:], [] if words in (["true"], ["True"], ["TRUE"]) else words)
    if not recipe.flags:
        raise InputError("Its MODEL_ARGS has no flags to train with.")
    recipe.add_variables(variables)
    for name in sections:
        if re.fullmatch(r"MODEL_ARGS_\d+|BEFORE_SCRIPT", str(name)):
            recipe.drop(name, "only MODEL_ARGS and ENV_VARS are read")
    recipe.script = "pretrain_hybrid.py" if _HYBRID_FLAGS & recipe.flags.keys() else "pretrain_gpt.py"
    return recipe


def _sections(text: str) -> dict[Any, Any]:
    try:
        sections = yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"Line {line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise InputError("It is not valid YAML.") from None
    if not isinstance(sections, dict) or "MODEL_ARGS" not in sections:
        raise InputError(
            "A YAML recipe needs MODEL_ARGS, as in Megatron-LM's tests. For any other, give the command that "
            "it leads to after `--`, or a log of the job with --from-log."
        )
    return sections


def _mapping(sections: Mapping[Any, Any], name: str) -> dict[str, Any]:
    section = sections.get(name) or {}
    if not isinstance(section, dict):
        raise InputError(f"{name} must hold one `name: value` on each line.")
    return {str(key): value for key, value in section.items()}


def _scalar(name: str, value: object) -> str:
    if isinstance(value, dict | list):
        raise InputError(f"The value of {name} nests. Make it a word, or put it in quotes.")
    return str(value)


def _words(flag: str, value: object, variables: Mapping[str, str]) -> list[str]:
    if isinstance(value, list):
        return [word for item in value for word in split(_expand_variables(_scalar(flag, item), variables))]
    try:
        # The runner trims with xargs, which also takes off one level of quotes.
        text = " ".join(shlex.split(_scalar(flag, value)))
    except ValueError as error:
        raise InputError(f"The value of {flag} cannot be read: {error}") from None
    if listed := re.fullmatch(r"\[([^]]+)\]", text):
        return split(_expand_variables(listed[1], variables))
    expanded = _expand_variables(text, variables)
    # The runner keeps these as one word too, which Megatron cannot use.
    is_list = flag == "--spec" or re.fullmatch(r"[\d ]+", text)
    return [expanded] if re.search(r"[ |()]", text) and not is_list else split(expanded)


def _expand_variables(text: str, variables: Mapping[str, str]) -> str:
    def value_of(found: re.Match[str]) -> str:
        name, default = found[1] or found[2], found[4]
        if name is None:
            return unknown(found[0])
        value = variables.get(name)
        if default is not None and (value is None or (found[3] and not value)):
            return _expand_variables(default, variables)
        return unknown(f"${name}") if value is None else value

    if "\0" in text:
        raise InputError("A value holds a zero byte.")
    return _VARIABLE.sub(value_of, text)
