"""Turn a job script, a YAML recipe, a command or a Megatron log into a model config."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrun.analysis.readers.files import LogFile
from twinrun.frameworks.megatron.recipe import reading
from twinrun.frameworks.megatron.recipe.config import Recipe
from twinrun.frameworks.megatron.recipe.suggestions import next_commands

_LOG_HEAD_BLOCKS = 64


@dataclass(frozen=True)
class MadeConfig:
    config: Path
    recipe: Recipe
    next_commands: dict[str, str]


def init(
    name: str, out: Path, *, file: Path | None = None, log: Path | None = None, command: Sequence[str] = ()
) -> MadeConfig:
    """Write `out/model/NAME.yaml` from one of `file`, `log` and `command`. None of them is run."""
    config = reading.config_path(name, out)
    if log:
        recipe = reading.recipe_in_log(
            "".join(itertools.islice(LogFile(log).blocks(), _LOG_HEAD_BLOCKS)), log
        )
    elif file:
        recipe = reading.recipe_in_file(file)
    else:
        recipe = reading.recipe_in_command(command, os.environ)
    reading.write_config(recipe, config)
    return MadeConfig(config, recipe, next_commands(recipe, name, out))
