"""The commands to try on a config that `init` has written."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from twinrun.formats.spec import SHARDS
from twinrun.frameworks.megatron.arms import surroundings
from twinrun.frameworks.megatron.recipe.config import Recipe
from twinrun.frameworks.megatron.recipe.unknowns import UNKNOWN

_CHECKOUTS_SCRIPTS = ("pretrain_gpt.py", "pretrain_hybrid.py", "pretrain_mamba.py")
_LAYOUT_FLAGS = ("tensor-model-parallel-size", SHARDS)


def next_commands(recipe: Recipe, name: str, config_dir: Path) -> dict[str, str]:
    """Return the commands to try next, each under a label that says what it is for."""
    model = ["--config-dir", str(config_dir), f"model={name}"]
    needed = surroundings.without(dict.fromkeys(recipe.missing, True))
    small = [*model, "arm=recipe", "baseline=single", *_values(needed)]
    return {
        "Try it on this machine": shlex.join(["twinrun", "audit", *small]),
        "Train it, shrunken": shlex.join(["twinrun", "launch", *small, "shrink=true"]),
        "Next": shlex.join(["twinrun", "launch", *model, *_overrides(recipe)]),
    }


def _values(flags: Iterable[str]) -> list[str]:
    return [f"model.flags.{name}=VALUE" for name in flags]


def _overrides(recipe: Recipe) -> Iterator[str]:
    yield "arm=gtp2"
    if any(recipe.flags.get(flag, 1) != 1 for flag in _LAYOUT_FLAGS):
        yield "baseline=recipe"
    file = Path(UNKNOWN.sub("DIR", recipe.script or "pretrain_gpt.py"))
    if file.name not in _CHECKOUTS_SCRIPTS:
        yield f"trainer.script={file}"
    if (file.parent / "megatron").is_dir():
        yield f"code.path={file.parent.resolve()}"
    elif file.name in _CHECKOUTS_SCRIPTS:
        yield "code.path=YOUR_MEGATRON_LM"
    yield from _values(recipe.missing)
