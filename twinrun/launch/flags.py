"""Merge an arm's Megatron flags, and work out the ranks that they need."""

import math
from collections.abc import Mapping
from typing import Any

from twinrun.configs.schema import Arm, Config
from twinrun.errors import InputError
from twinrun.secrets import is_secret, scrub
from twinrun.spec import Flags

MEGATRON_DEFAULT_SEED = 1234

OWNED = {
    "save": "checkpoints go to the run folder; see `out`",
    "load": "a run resumes from its own folder",
    "save-interval": "set `checkpoint_every`",
    "tensorboard-dir": "metrics go to the run folder; see `out`",
    "wandb-save-dir": "metrics go to the run folder; see `out`",
    "wandb-project": "metrics go to the run folder; see `out`",
}
# Megatron takes one flag of each set, so a later one replaces an earlier one.
_ALTERNATIVES = (
    {"lr-warmup-fraction", "lr-warmup-iters", "lr-warmup-samples"},
    {"train-iters", "train-samples"},
)


def merged(config: Config, arm: Arm) -> Flags:
    """The arm's flags. Each layer wins over those before it."""
    layers: list[Mapping[str, Any]] = [
        config.trainer.flags,
        {"seed": MEGATRON_DEFAULT_SEED},
        config.model.flags,
        config.optimizer.flags,
        config.model.flags_by_optimizer.get(config.optimizer.name, {}),
        config.flags,
        _shorthands(config),
        arm.flags,
    ]
    flags: dict[str, Any] = {}
    for layer in layers:
        for typed, value in layer.items():
            name = _normal(typed)
            for rival in next((names for names in _ALTERNATIVES if name in names and value), ()):
                flags.pop(rival, None)
            flags[name] = value
    kept = {name: value for name, value in sorted(flags.items()) if value is not None and value is not False}
    for name, value in kept.items():
        _check(name, value)
    if "global-batch-size" not in kept:
        raise InputError(
            "global-batch-size is not set, and Megatron would derive another one for each layout. "
            "Add +flags.global-batch-size=N."
        )
    return kept


def environment(arm: Arm) -> dict[str, str]:
    variables = {str(name): str(value) for name, value in arm.env.items() if value is not None}
    for name, value in variables.items():
        _refuse_secret(name, value)
    return variables


def fewest_ranks(flags: Flags) -> int:
    """The smallest world size that holds this layout."""
    tensor = _count(flags, "tensor-model-parallel-size")
    dense = _count(flags, "tensor-parallel-num-weight-shards", tensor) * _count(
        flags, "context-parallel-size"
    )
    expert_tensor = _count(flags, "expert-tensor-parallel-size", tensor)
    expert_shards = _count(flags, "expert-tensor-parallel-num-weight-shards", expert_tensor)
    experts = expert_shards * _count(flags, "expert-model-parallel-size")
    return math.lcm(dense, experts, tensor) * _count(flags, "pipeline-model-parallel-size")


def with_micro_batch(flags: Flags, world_size: int) -> Flags:
    """Check that the ranks can share the global batch. Unless set, each takes its share in one pass."""
    if world_size % (needed := fewest_ranks(flags)):
        raise InputError(f"Its layout needs a multiple of {needed} ranks, and world_size is {world_size}.")
    kinds = ("tensor-model", "pipeline-model", "context")
    data_ranks = world_size // math.prod(_count(flags, f"{kind}-parallel-size") for kind in kinds)
    batch, micro_batch = _count(flags, "global-batch-size"), _count(flags, "micro-batch-size")
    if batch % (data_ranks * micro_batch):
        raise InputError(
            f"A global batch of {batch} cannot be divided among {data_ranks} data ranks in micro-batches of "
            f"{micro_batch}. Make global-batch-size a multiple of {data_ranks * micro_batch}."
        )
    return {"micro-batch-size": batch // data_ranks, **flags}


def seed(flags: Flags) -> int:
    return _count(flags, "seed", MEGATRON_DEFAULT_SEED)


def _shorthands(config: Config) -> dict[str, int]:
    chosen = {"train-iters": config.steps, "seed": config.seed}
    for name in map(_normal, config.flags):
        if chosen.get(name) is not None:
            raise InputError(f"{name} is set twice, as a flag and as `steps` or `seed`. Keep one.")
    return {name: value for name, value in chosen.items() if value is not None}


def _normal(name: object) -> str:
    return str(name).removeprefix("--").replace("_", "-")


def _check(name: str, value: object) -> None:
    if name in OWNED:
        raise InputError(f"twinrun sets --{name} itself ({OWNED[name]}). Remove that flag.")
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, bool | int | float | str) or (
            isinstance(item, float) and not math.isfinite(item)
        ):
            raise InputError(f"The flag {name} must be a finite number, a word, true or a list of those.")
        _refuse_secret(name, str(item))


def _refuse_secret(name: str, value: str) -> None:
    if is_secret(name) or scrub(value) != value:
        raise InputError(
            f"{name} holds a secret, and a config is stored with its runs. Export it in your shell instead: "
            "runs inherit the environment."
        )


def _count(flags: Flags, name: str, default: int = 1) -> int:
    value = flags.get(name, default)
    if isinstance(value, bool) or not str(value).isdecimal() or int(str(value)) < 1:
        raise InputError(f"{name} must be a whole number of 1 or more, not {value!r}.")
    return int(str(value))
