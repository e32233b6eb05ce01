"""The settings in which two arms differ, and the arm that lies between them."""

import dataclasses
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from twinrun.configs.schema import Arm, Config
from twinrun.frameworks import revisions
from twinrun.frameworks.megatron.arms import flags

_NOT_SET = "(not set)"
# An option, a `key=value`, or one of torchtitan's subcommands.
_STARTS_AN_OPTION = re.compile(r"--?([A-Za-z][^=]*)|([A-Za-z_][\w.-]*)[=:]")


@dataclass(frozen=True)
class Difference:
    field: str
    """Of `Arm`."""
    baseline: Any
    candidate: Any
    """For `flags` and `env`, these two are mappings in which None takes a name away."""

    def shown(self) -> tuple[str, str]:
        return _shown(self.baseline), _shown(self.candidate)


def differences(config: Config) -> dict[str, Difference]:
    """Each under its flag's or variable's name, or under `code`, `parallel` or `world_size`."""
    arms = (config.baseline, config.arm)
    found = {
        key: Difference(key, *values)
        for key, values in (
            ("code", [revisions.code_of(config, arm) for arm in arms]),
            ("parallel", [arm.parallel for arm in arms]),
            ("world_size", [arm.world_size for arm in arms]),
        )
        if values[0] != values[1]
    }
    ours, theirs = (flags.layered(config, arm) for arm in arms)
    changed = [name for name in sorted(ours | theirs) if ours.get(name) != theirs.get(name)]
    for name in changed:
        # One of these replaces the other, so neither arm has both or lacks both.
        together = [each for each in changed if each in flags.alternatives(name)]
        label = next((each for each in together if each in theirs), together[0])
        found[label] = Difference(
            "flags", *({each: own.get(each) for each in together} for own in (ours, theirs))
        )
    variables = [config.variables_of(arm) for arm in arms]
    for name in sorted(variables[0] | variables[1]):
        values = [{name: own[name]} if name in own else {} for own in variables]
        if values[0] != values[1]:
            found[name] = Difference("env", *values)
    options = [_options(arm.args) for arm in arms]
    for name in options[0] | options[1]:
        if options[0].get(name) != options[1].get(name):
            found[name] = Difference("args", *(own.get(name, []) for own in options))
    return found


def between(config: Config, taken: Collection[str], name: str) -> Arm:
    """The baseline, with the candidate's value for each difference that is taken."""
    arm = dataclasses.replace(config.baseline, name=name)
    own_flags = {flags.normal(key): value for key, value in arm.flags.items()}
    env, options = dict(arm.env), _options(arm.args)
    for label, each in differences(config).items():
        value = each.candidate if label in taken else each.baseline
        # With `parallel`, the flags that the baseline had by way of it must be spelled out.
        if each.field == "flags" and (label in taken or "parallel" in taken):
            own_flags |= value
        elif label in taken and each.field == "env":
            env = {key: old for key, old in env.items() if key != label} | value
        elif label in taken and each.field == "args":
            options[label] = value
        elif label in taken:
            arm = dataclasses.replace(arm, **{each.field: value})
    # torchtitan takes all that follows a subcommand for its own, so the candidate's order is kept.
    order = dict.fromkeys(
        [*(key for key in options if key not in _options(config.arm.args)), *_options(config.arm.args)]
    )
    args = [word for key in order for word in options.get(key, [])]
    spelled = {f"--{key}" if "_" in key else key: value for key, value in own_flags.items()}
    return dataclasses.replace(arm, flags=spelled, env=env, args=args)


def _options(words: Sequence[str]) -> dict[str, list[str]]:
    """A command's words, under the option that each belongs to."""
    options: dict[str, list[str]] = {}
    name, lacks_its_value = "", False
    for word in words:
        start = _STARTS_AN_OPTION.match(word)
        if start and (start[1] or not lacks_its_value):
            name = start[1] or start[2]
        lacks_its_value = bool(start and start[1]) and "=" not in word
        options.setdefault(name or word, []).append(word)
    return options


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):
        given = {name: each for name, each in value.items() if each is not None}
        return (
            " ".join(f"{name}={each}" if len(value) > 1 else str(each) for name, each in given.items())
            or _NOT_SET
        )
    if isinstance(value, list):
        return shlex.join(value) or _NOT_SET
    if dataclasses.is_dataclass(value):
        return " ".join(f"{key}={each}" for key, each in vars(value).items() if each is not None)
    return _NOT_SET if value is None else str(value)
