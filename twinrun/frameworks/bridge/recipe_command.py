"""Read a command of Bridge's `run_recipe.py` into a model config for `trainer=bridge`."""

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from omegaconf import OmegaConf

from twinrun.errors import InputError
from twinrun.frameworks.bridge.arms import SET_BY_TWINRUN
from twinrun.frameworks.megatron.recipe.config import Recipe
from twinrun.secrets import is_secret, scrub

SCRIPT = "run_recipe.py"

_SHORTHANDS = {
    ("-ms", "--max_steps"): "train.train_iters",
    ("-gb", "--global_batch_size"): "train.global_batch_size",
    ("-mb", "--micro_batch_size"): "train.micro_batch_size",
    ("-sl", "--seq_length"): "dataset.seq_length",
    ("-tp", "--tensor_model_parallel_size"): "model.tensor_model_parallel_size",
    ("-pp", "--pipeline_model_parallel_size"): "model.pipeline_model_parallel_size",
    ("-cp", "--context_parallel_size"): "model.context_parallel_size",
    ("-vp", "--virtual_pipeline_model_parallel_size"): "model.virtual_pipeline_model_parallel_size",
    ("-ep", "--expert_model_parallel_size"): "model.expert_model_parallel_size",
    ("-etp", "--expert_tensor_parallel_size"): "model.expert_tensor_parallel_size",
    ("--lr",): "optimizer.lr",
    ("--min_lr",): "optimizer.min_lr",
    ("--warmup_iters",): "scheduler.lr_warmup_iters",
    ("--pretrained_checkpoint",): "checkpoint.pretrained_checkpoint",
    ("--save_dir",): "checkpoint.save",
    ("--load_dir",): "checkpoint.load",
    ("--save_interval",): "checkpoint.save_interval",
}


@dataclass
class BridgeRecipe(Recipe):
    """Its `flags` are Bridge's overrides."""

    function: str = ""

    @property
    def warnings(self) -> list[str]:
        return self.notes

    def yaml(self) -> str:
        overrides = [f"{key}={value}".replace("${", r"\${") for key, value in self.flags.items()]
        content = {
            "defaults": [{"override /trainer": "bridge"}, "_self_"],
            "trainer": {
                "recipe": self.function,
                "overrides": ["arm=candidate", "baseline=baseline", "optimizer=recipe"],
            },
            "args": overrides,
        }
        return f"# @package _global_\n{OmegaConf.to_yaml(content)}"

    def next_commands(self, name: str, config_dir: Path) -> dict[str, str]:
        arms = ["--config-dir", str(config_dir), f"model={name}", "baseline=single"]
        return {"Try it on this machine": shlex.join(["twinrun", "diff", *arms])}


def recipe_in_command(words: Sequence[str]) -> BridgeRecipe | None:
    """Return the recipe of a command that calls Bridge's script, and None for any other command."""
    start = next((index + 1 for index, word in enumerate(words) if Path(word).name == SCRIPT), None)
    if start is None:
        return None
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for names, key in _SHORTHANDS.items():
        parser.add_argument(*names, dest=key)
    for name in ("--recipe", "--model"):
        parser.add_argument(name)
    parser.add_argument("--mode", choices=["pretrain"])
    parser.add_argument("--dataset", choices=["mock"])
    try:
        given, overrides = parser.parse_known_args(words[start:])
    except argparse.ArgumentError as error:
        raise InputError(
            f"trainer=bridge pre-trains on a recipe's own data, and cannot take this: {error}"
        ) from None
    for word in (word for word in overrides if word.startswith("-") or "=" not in word):
        raise InputError(
            f"{scrub(word)} has no counterpart under trainer=bridge. Leave it out, or give NAME=VALUE."
        )
    if not (given.recipe or given.model):
        raise InputError(f"The command gives {SCRIPT} neither --recipe nor --model.")
    recipe = BridgeRecipe(function=given.recipe or f"{given.model}_pretrain_config")
    shorthands = [(key, value) for key in _SHORTHANDS.values() if (value := getattr(given, key))]
    mock = [("dataset.blend", "null"), ("dataset.blend_per_split", "null")] * bool(given.dataset)
    for key, value in [*mock, *shorthands, *(word.split("=", 1) for word in overrides)]:
        if key.lstrip("+") in SET_BY_TWINRUN:
            recipe.drop(key, "twinrun sets these itself")
        elif is_secret(key) or scrub(value) != value:
            recipe.drop(key, "secrets")
        else:
            recipe.flags[key] = value
    return recipe
