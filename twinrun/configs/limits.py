"""The values that a config's keys may have, whatever the trainer."""

from collections.abc import Sequence

from twinrun.configs.schema import MOST_REPLICATES, Config
from twinrun.errors import InputError


def check_limits(config: Config) -> None:
    check_choice("vary", config.vary or "seed", ("rounding", "seed"))
    check_choice("device", config.device or "cpu", ("cpu", "cuda"))
    check_choice("wandb", config.wandb, ("online", "offline", "off"))
    for key in ("steps", "seed", "world_size", "replicates", "max_replicates"):
        if (number := getattr(config, key)) is not None and number < 1:
            raise InputError(f"{key} must be 1 or more, not {number}.")
    if config.record < 0:
        raise InputError(f"record must be a number of steps, not {config.record}.")
    if not config.replicates <= (config.max_replicates or config.replicates) <= MOST_REPLICATES:
        raise InputError(f"Keep replicates <= max_replicates <= {MOST_REPLICATES}.")


def check_choice(key: str, value: str, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise InputError(f"{key} must be {' or '.join(allowed)}, not {value!r}.")
