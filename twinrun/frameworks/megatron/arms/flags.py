"""Merge an arm's Megatron flags, and work out the ranks that they need."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from twinrun.configs.schema import UNKNOWN, Arm, Config
from twinrun.errors import InputError
from twinrun.formats.spec import SHARDS, Device, Flags
from twinrun.frameworks.commands import refuse_secret
from twinrun.frameworks.megatron.arms import batch_schedule, parallelism
from twinrun.frameworks.megatron.arms.owned_flags import OWNED as OWNED

MEGATRON_DEFAULT_SEED = 1234

# Megatron takes one flag of each set, so a later one replaces an earlier one.
_ALTERNATIVES = (
    {"lr-warmup-fraction", "lr-warmup-iters", "lr-warmup-samples"},
    {"train-iters", "train-samples"},
    {"mock-data", "data-path", "train-data-path", "data-args-path", "per-split-data-args-path"},
)


def layered(config: Config, arm: Arm) -> Flags:
    """Return the arm's flags, unchecked. Each layer wins over those before it."""
    model, optimizer = config.model_of(arm), config.optimizer_of(arm)
    layers: list[Mapping[str, Any]] = [
        config.trainer.flags,
        {"seed": MEGATRON_DEFAULT_SEED},
        model.flags,
        optimizer.flags,
        model.flags_by_optimizer.get(optimizer.name, {}),
        config.flags,
    ]
    flags = functools.reduce(_overlaid, layers, dict[str, Any]())
    if not arm.parallel:
        flags = parallelism.without_any(flags)
    return without_unset(_overlaid(_overlaid(flags, _shorthands(config, flags)), arm.flags))


def merged(config: Config, arm: Arm) -> Flags:
    kept = layered(config, arm)
    for name, value in kept.items():
        _check(name, value)
    if not kept.keys() & {"global-batch-size", "step-batch-size-schedule"}:
        raise InputError(
            "global-batch-size is not set, and Megatron would derive another one for each layout. "
            "Add +flags.global-batch-size=N."
        )
    return kept


def refuse_unknown(flags: Flags) -> None:
    for name, value in flags.items():
        if UNKNOWN in (value if isinstance(value, list) else [value]):
            key = f"model.flags.{name}"
            raise InputError(f"`{key}` has no value yet. Add {key}=VALUE, or edit its config.")


def forced(config: Config, device: Device) -> dict[str, Any]:
    trainer = config.trainer
    return _overlaid(dict(trainer.forced_flags), trainer.forced_cpu_flags if device == "cpu" else {})


def without_unset(flags: Mapping[str, Any]) -> Flags:
    return {name: value for name, value in sorted(flags.items()) if value is not None and value is not False}


def fewest_ranks(flags: Flags) -> int:
    """Return the smallest world size that holds this layout."""
    tensor = count(flags, "tensor-model-parallel-size")
    dense = count(flags, SHARDS, tensor) * count(flags, "context-parallel-size")
    expert_tensor = count(flags, "expert-tensor-parallel-size", tensor)
    expert_shards = count(flags, "expert-tensor-parallel-num-weight-shards", expert_tensor)
    experts = expert_shards * count(flags, "expert-model-parallel-size")
    return math.lcm(dense, experts, tensor) * count(flags, "pipeline-model-parallel-size")


def model_ranks(flags: Flags) -> int:
    """Count the ranks that work on the same sequences."""
    degrees = (parallelism.TENSOR, parallelism.PIPELINE, parallelism.CONTEXT)
    return math.prod(count(flags, degree) for degree in degrees)


def schedule(flags: Flags) -> batch_schedule.BatchSchedule:
    return batch_schedule.BatchSchedule.parse(flags.get(batch_schedule.FLAG), count(flags, "seq-length"))


def first_batch(flags: Flags) -> int:
    """Return the global batch size of the first step."""
    return (
        count(flags, "global-batch-size") if "global-batch-size" in flags else schedule(flags).periods[0][1]
    )


def with_micro_batch(flags: Flags, world_size: int) -> Flags:
    """Check that the ranks can share the global batch. Unless set, each takes its share in one pass."""
    if world_size % (needed := fewest_ranks(flags)):
        raise InputError(f"Its layout needs a multiple of {needed} ranks, and world_size is {world_size}.")
    data_ranks = world_size // model_ranks(flags)
    batch, micro_batch = first_batch(flags), count(flags, "micro-batch-size")
    if batch % (data_ranks * micro_batch):
        raise InputError(
            f"A global batch of {batch} cannot be divided among {data_ranks} data ranks in micro-batches of "
            f"{micro_batch}. Make global-batch-size a multiple of {data_ranks * micro_batch}."
        )
    if batch_schedule.FLAG in flags:
        # Megatron would derive this from the layout, and the arms would validate on different samples.
        if str(flags.get("eval-iters", 0)) != "0":
            flags = {"eval-global-batch-size": batch, **flags}
        batch = math.gcd(*(size for _, size in schedule(flags).periods if size % data_ranks == 0), batch)
    return {"micro-batch-size": batch // data_ranks, **flags}


def seed(flags: Flags) -> int:
    return count(flags, "seed", MEGATRON_DEFAULT_SEED)


def last_step(flags: Flags, first_step: int) -> int:
    """Return the step at which Megatron will stop."""
    ends = []
    if "exit-interval" in flags:
        interval = count(flags, "exit-interval")
        ends.append((first_step // interval + 1) * interval)
    if (length := _length(flags)) is not None:
        ends.append(length)
    if not ends:
        raise InputError("Nothing says how long to train, or the batch size changes on the way. Set steps=N.")
    if min(ends) <= first_step or int(str(flags.get("exit-interval", first_step + 1))) <= first_step:
        raise InputError(
            f"The branch is at step {first_step}. Make `steps`, the last step, larger than that."
        )
    return min(ends)


def _length(flags: Flags) -> int | None:
    if "train-iters" in flags:
        return count(flags, "train-iters")
    if "train-samples" in flags and batch_schedule.FLAG in flags:
        return schedule(flags).steps_for(count(flags, "train-samples"))
    if "train-samples" in flags and "rampup-batch-size" not in flags:
        return count(flags, "train-samples") // count(flags, "global-batch-size")
    return None


def alternatives(name: str) -> set[str]:
    """Return the flag, and those that it replaces."""
    return next((names for names in _ALTERNATIVES if name in names), {name})


def _overlaid(flags: dict[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    normalised = {normal(name): value for name, value in layer.items()}
    replaced = {
        rival for names in _ALTERNATIVES if names & without_unset(normalised).keys() for rival in names
    }
    return {**{name: value for name, value in flags.items() if name not in replaced}, **normalised}


def _shorthands(config: Config, flags: Mapping[str, Any]) -> dict[str, int]:
    chosen = {"seed": config.seed}
    # A lower `train-iters` would change a recipe's learning-rate schedule and its data order.
    scheduled = without_unset(flags)
    stops_early = (
        config.trainer.name == "megatron"
        and config.steps
        and scheduled.keys() & {"train-iters", "train-samples"}
        and config.steps <= (_length(scheduled) or config.steps)
    )
    chosen["exit-interval" if stops_early else "train-iters"] = config.steps
    for name in map(normal, config.flags):
        if chosen.get(name) is not None:
            raise InputError(f"{name} is set twice, as a flag and as `steps` or `seed`. Keep one.")
    return {name: value for name, value in chosen.items() if value is not None}


def normal(name: object) -> str:
    """Spell a flag's name with dashes, as `num-layers`. One that starts with `--` only loses those."""
    return str(name)[2:] if str(name).startswith("--") else str(name).replace("_", "-")


def _check(name: str, value: object) -> None:
    if name in OWNED:
        raise InputError(f"twinrun sets --{name} itself ({OWNED[name]}). Remove that flag.")
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, bool | int | float | str) or (
            isinstance(item, float) and not math.isfinite(item)
        ):
            raise InputError(f"The flag {name} must be a finite number, a word, true or a list of those.")
        refuse_secret(name, str(item))


def count(flags: Flags, name: str, default: int = 1) -> int:
    value = flags.get(name, default)
    refuse_unknown({name: value})
    if isinstance(value, bool) or not str(value).isdecimal() or int(str(value)) < 1:
        raise InputError(f"{name} must be a whole number of 1 or more, not {value!r}.")
    return int(str(value))
