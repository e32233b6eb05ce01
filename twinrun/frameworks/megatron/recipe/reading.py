"""A recipe from each thing that `twinrun init` takes, and the config that it becomes."""

import re
import shlex
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.formats.megatron_output import parse_arguments
from twinrun.formats.stored_files import write_whole
from twinrun.frameworks.megatron.arms.flags import OWNED
from twinrun.frameworks.megatron.arms.pairs import first_runs
from twinrun.frameworks.megatron.recipe.command_line import TrainingCall, training_call
from twinrun.frameworks.megatron.recipe.config import Recipe, is_training_variable
from twinrun.frameworks.megatron.recipe.job_script import recipe_in_script
from twinrun.frameworks.megatron.recipe.shell_variables import MOST_CHARACTERS
from twinrun.frameworks.megatron.recipe.yaml_recipe import read_yaml_recipe
from twinrun.processes.programs import call, harness
from twinrun.processes.workers import Workers
from twinrun.secrets import without_secrets

_RESOLVE_SECONDS = 600


def config_path(name: str, out: Path) -> Path:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]*", name):
        raise InputError("--name must begin with a letter, and hold only letters, digits, `_`, `.` and `-`.")
    if Path(str(files("twinrun.configs") / "model" / f"{name}.yaml")).exists():
        raise InputError(f"twinrun has a model of its own named {name}. Choose another --name.")
    return out / "model" / f"{name}.yaml"


def write_config(recipe: Recipe, config: Path) -> None:
    if config.exists() and config.read_text(encoding="utf-8") != recipe.yaml():
        raise InputError(f"{config} exists, with other contents. Remove it, or choose another --name.")
    config.parent.mkdir(parents=True, exist_ok=True)
    write_whole(config, recipe.yaml().encode())


def recipe_in_file(path: Path) -> Recipe:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MOST_CHARACTERS + 1)
    if len(text) > MOST_CHARACTERS or "\0" in text:
        raise InputError(f"{path} is no job script: it is binary, or over {MOST_CHARACTERS:,} characters.")
    is_yaml = path.suffix.lower() in (".yaml", ".yml") or (
        not text.startswith("#!") and re.search(r"^MODEL_ARGS *:", text, re.MULTILINE)
    )
    try:
        return read_yaml_recipe(text) if is_yaml else recipe_in_script(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def recipe_in_command(words: Sequence[str], environment: Mapping[str, str]) -> Recipe:
    """Read the recipe in a training command.

    `words` and `environment` are as a shell hands them to the command.
    """
    exported = {name: value for name, value in environment.items() if is_training_variable(name)}
    if found := training_call(words, exported):
        return Recipe.of(found)
    if words and words[0].startswith("--"):
        return Recipe.of(TrainingCall(None, list(words), exported))
    # The command may be quoted for another shell, as in `srun bash -c "..."`.
    exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in exported.items())
    if any(".py " in word for word in words):
        return recipe_in_script(exports + shlex.join(words))
    raise InputError(
        "After `--`, give the training command with its flags: python pretrain_gpt.py --FLAG ..."
    )


def recipe_in_log(head: str, path: Path) -> Recipe:
    """Read the recipe in the arguments that Megatron printed. `head` is the start of the log at `path`."""
    printed = parse_arguments(head)
    if "hidden_size" not in printed:
        raise InputError(f"{path} does not hold Megatron's arguments. Rank 0 prints them, at its start.")
    recipe = Recipe()
    logged = without_secrets(printed)
    for name in printed.keys() - logged.keys():
        if printed[name] not in ("None", "False"):
            recipe.drop(name, "secrets")
    run, _ = first_runs(compose([]).shared)
    with Workers() as workers:
        asking = call(harness.megatron.dump.flags_of, logged=logged, ignored_flags=list(OWNED))
        found = workers.start(run, asking).result(_RESOLVE_SECONDS)
    recipe.add_flags(found["words"])
    for reason, key in (
        ("Megatron derives these", "derived"),
        (f"{run.code.name} has no such flags", "unknown"),
    ):
        for name in found[key]:
            recipe.drop(name, reason)
    recipe.notes += [f"with {run.code.name}, {mismatch}" for mismatch in found["unmatched"]]
    return recipe
