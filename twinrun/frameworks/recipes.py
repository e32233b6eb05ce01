"""Read what a user already trains with into a model config."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrun.errors import InputError
from twinrun.frameworks.bridge import recipe_command
from twinrun.frameworks.megatron.recipe import reading
from twinrun.frameworks.megatron.recipe.config import Recipe
from twinrun.frameworks.megatron.recipe.suggestions import next_commands


@dataclass(frozen=True)
class MadeConfig:
    config: Path
    recipe: Recipe
    next_commands: dict[str, str]


def write_model_config(
    name: str, out: Path, *, file: Path | None, log: tuple[Path, str] | None, command: Sequence[str]
) -> MadeConfig:
    """Write `out/model/NAME.yaml` from a file, from a log with its first lines, or from a command."""
    config = reading.config_path(name, out)
    if bridge := recipe_command.recipe_in_command(command):
        reading.write_config(bridge, config)
        return MadeConfig(config, bridge, bridge.next_commands(name, out))
    if log:
        recipe = reading.recipe_in_log(log[1], log[0])
    elif file:
        recipe = reading.recipe_in_file(file)
    else:
        recipe = reading.recipe_in_command(command, os.environ)
    if Path(recipe.script or "").name == recipe_command.SCRIPT:
        raise InputError(
            f"That is a job of Megatron-Bridge. Put `twinrun init ... --` in front of its "
            f"{recipe_command.SCRIPT} command, and run the job script as usual."
        )
    reading.write_config(recipe, config)
    return MadeConfig(config, recipe, next_commands(recipe, name, out))
