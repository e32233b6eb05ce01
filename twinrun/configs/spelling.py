"""From values back to the overrides that give them, so that every trial of a search can be typed again."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from twinrun.configs.compose import quoted
from twinrun.configs.schema import Arm

ArmKey = Literal["arm", "baseline"]

_NAME = re.compile(r"[A-Za-z_][\w-]*", re.ASCII)
_NO_TEXT = ("true", "false", "null", "inf", "nan")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def without(overrides: Sequence[str], *keys: str) -> list[str]:
    """Drop the overrides that set one of these keys, or anything under it."""
    dropped = re.compile(rf"({'|'.join(map(re.escape, keys))})(\..*)?")
    return [override for override in overrides if not dropped.fullmatch(key_of(override))]


def spelled(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    if isinstance(value, str):
        return value if _NAME.fullmatch(value) and value.lower() not in _NO_TEXT else quoted(value)
    return "null" if value is None else str(value).lower()


def arm_overrides(key: ArmKey, arm: Arm) -> Iterator[str]:
    """Yield the overrides that spell this arm. They start from `recipe`, the arm that sets nothing."""
    yield from (f"{key}=recipe", f"{key}.name={spelled(arm.name)}")
    for mapping in ("flags", "env"):
        for name, value in getattr(arm, mapping).items():
            if _NAME.fullmatch(name):
                yield f"+{key}.{mapping}.{name}={spelled(value)}"
            else:
                yield f"++{key}.{mapping}={{{name}:{spelled(value)}}}"
    for name, words in (("args", arm.args), ("resume_args", arm.resume_args)):
        if words:
            yield f"+{key}.{name}=[{','.join(map(quoted, words))}]"
    for group in ("optimizer", "model"):
        if chosen := getattr(arm, group):
            yield f"{key}.{group}={quoted(chosen.name)}"
    if arm.hybrid:
        yield f"{key}.hybrid=true"
    if not arm.parallel:
        yield f"{key}.parallel=false"
    others = {"world_size": arm.world_size, "resume_at": arm.resume_at} | {
        f"code.{name}": value for name, value in vars(arm.code).items()
    }
    yield from (f"{key}.{name}={spelled(value)}" for name, value in others.items() if value is not None)
