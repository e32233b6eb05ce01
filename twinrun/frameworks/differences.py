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
_OPTION = re.compile(r"--?([A-Za-z][^=]*)")
# A `key=value`, or one of torchtitan's subcommands. Neither `cuda:0` nor an address is one.
_SETTING = re.compile(r"([A-Za-z_][\w.-]*)=|([A-Za-z_]\w*[_.-][\w.-]*):(?!//)")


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
    """Return each difference under the name of its flag, its variable or its key in the arm."""
    arms = (config.baseline, config.arm)
    found = {
        key: Difference(key, *values)
        for key, values in (
            ("code", [revisions.code_of(config, arm) for arm in arms]),
            ("parallel", [arm.parallel for arm in arms]),
            ("world_size", [arm.world_size for arm in arms]),
            ("hybrid", [arm.hybrid for arm in arms]),
            ("resume_at", [arm.resume_at for arm in arms]),
        )
        if values[0] != values[1]
    }
    ours, theirs = (flags.layered(config, arm) for arm in arms)
    changed = [name for name in sorted(ours | theirs) if ours.get(name) != theirs.get(name)]
    for name in changed:
        # One of these replaces the other, so neither arm has both or lacks both.
        together = [flag for flag in changed if flag in flags.alternatives(name)]
        label = next((flag for flag in together if flag in theirs), together[0])
        found[label] = Difference(
            "flags", *({flag: side.get(flag) for flag in together} for side in (ours, theirs))
        )
    variables = [config.variables_of(arm) for arm in arms]
    for name in sorted(variables[0] | variables[1]):
        values = [{name: environment[name]} if name in environment else {} for environment in variables]
        if values[0] != values[1]:
            found[name] = Difference("env", *values)
    options = [_options(arm.args) for arm in arms]
    for name in options[0] | options[1]:
        if options[0].get(name) != options[1].get(name):
            found[name] = Difference("args", *(arm_options.get(name, []) for arm_options in options))
    return found


def between(config: Config, taken: Collection[str], name: str) -> Arm:
    """Return the baseline, with the candidate's value for each difference that is taken."""
    arm = dataclasses.replace(config.baseline, name=name)
    if "resume_at" in taken:
        arm = dataclasses.replace(arm, resume_args=config.arm.resume_args)
    own_flags = {flags.normal(key): value for key, value in arm.flags.items()}
    env, options = dict(arm.env), _options(arm.args)
    for label, difference in differences(config).items():
        value = difference.candidate if label in taken else difference.baseline
        # With `parallel`, the flags that the baseline had by way of it must be spelled out.
        if difference.field == "flags" and (label in taken or "parallel" in taken):
            own_flags |= value
        elif label in taken and difference.field == "env":
            env = {key: old for key, old in env.items() if key != label} | value
        elif label in taken and difference.field == "args":
            options[label] = value
        elif label in taken:
            arm = dataclasses.replace(arm, **{difference.field: value})
    # torchtitan takes all that follows a subcommand for its own, so the candidate's order is kept.
    order = dict.fromkeys(
        [*(key for key in options if key not in _options(config.arm.args)), *_options(config.arm.args)]
    )
    args = [word for key in order for word in options.get(key, [])]
    spelled = {f"--{key}" if "_" in key else key: value for key, value in own_flags.items()}
    return dataclasses.replace(arm, flags=spelled, env=env, args=args)


def _options(words: Sequence[str]) -> dict[str, list[str]]:
    """Group a command's words under the setting that each belongs to.

    In `--fast lr=0.1`, nothing says whether `--fast` takes a value. So the two are settings of their own, and
    a search finds that it needs both if it does. An option that is repeated, as `--set` is, takes one.
    """
    options: dict[str, list[str]] = {}
    name = ""
    for before, word in zip(["", *words], words, strict=False):
        if option := _OPTION.match(word):
            name = option[1]
        elif setting := _SETTING.match(word):
            key = setting[1] or setting[2]
            if _OPTION.fullmatch(before) and words.count(before) > 1:
                options[name].pop()
                options.setdefault(key, []).append(before)
            name = key
        options.setdefault(name or word, []).append(word)
    return {name: values for name, values in options.items() if values}


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):
        given = {name: inner for name, inner in value.items() if inner is not None}
        return (
            " ".join(f"{name}={inner}" if len(value) > 1 else str(inner) for name, inner in given.items())
            or _NOT_SET
        )
    if isinstance(value, list):
        return shlex.join(value) or _NOT_SET
    if dataclasses.is_dataclass(value):
        return " ".join(f"{key}={inner}" for key, inner in vars(value).items() if inner is not None)
    return _NOT_SET if value is None else str(value)
