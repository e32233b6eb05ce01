"""What `ablation`, `tune` and `sizes` ask of a config, and the defaults that they change."""

import dataclasses
import math
from collections.abc import Sequence

from twinrun.configs import metrics
from twinrun.configs.schema import Arm, Config
from twinrun.errors import InputError
from twinrun.formats.results import END

SIZE = "{size}"
MOST_TUNED_SETTINGS, MOST_GRID_VALUES, MOST_BEYOND, MOST_SIZES = 2, 25, 5, 12

_SET_BY_TWINRUN = ("seed", "steps", "out", "replicate", "size")


def is_tuned(config: Config) -> bool:
    return any(config.grids_of(arm) for arm in (config.baseline, config.arm))


def asking_key(config: Config) -> str | None:
    """Return the first of `ablation`, `tune` and `sizes` that the config sets."""
    given = {"ablation=true": config.ablation, "tune": is_tuned(config), "sizes": config.sizes}
    return next((key for key, is_given in given.items() if is_given), None)


def has_own_change(config: Config) -> bool:
    """Tell whether the keys of an ablation already say how the arms differ, so that no layout has to."""
    arms = (config.baseline, config.arm)
    return config.ablation or any(arm.optimizer or arm.model or arm.tune for arm in arms)


def mentions_size(config: Config) -> bool:
    texts = [config.trainer.command, config.trainer.config, *config.args]
    for arm in (config.baseline, config.arm):
        texts += [*arm.args, arm.model if isinstance(arm.model, str) else None]
    return any(SIZE in (text or "") for text in texts)


def size_label(size: str) -> str:
    """Return the end of a comparison's name that tells its size."""
    return f" ({size})"


def at_size(config: Config, size: str) -> Config:
    """Fill in `{size}` wherever a config may have it."""

    def filled(text: str | None) -> str | None:
        return text and text.replace(SIZE, size)

    def all_filled(words: Sequence[str]) -> list[str]:
        return [word.replace(SIZE, size) for word in words]

    baseline, candidate = (
        dataclasses.replace(arm, args=all_filled(arm.args), model=filled(arm.model and str(arm.model)))
        for arm in (config.baseline, config.arm)
    )
    trainer = dataclasses.replace(
        config.trainer, command=filled(config.trainer.command), config=filled(config.trainer.config)
    )
    return dataclasses.replace(
        config, size=size, trainer=trainer, args=all_filled(config.args), baseline=baseline, arm=candidate
    )


def with_defaults(config: Config) -> Config:
    """Give each pair its own seed, judge an ablation on its final held-out loss, and name the arms."""
    if config.arm.name == config.baseline.name and has_own_change(config):
        baseline, candidate = (
            _with_implied_name(config.baseline, "baseline", config),
            _with_implied_name(config.arm, "candidate", config),
        )
        config = dataclasses.replace(config, baseline=baseline, arm=candidate)
    if asking_key(config):
        config = dataclasses.replace(config, vary=config.vary or "seed", shrink=config.shrink or "false")
    if not config.ablation:
        return config
    is_default = config.metric == metrics.LOSS
    metric = metrics.VALIDATION_LOSS if is_default else config.metric
    return dataclasses.replace(config, metric=metric, window=config.window or END)


def _with_implied_name(arm: Arm, role: str, config: Config) -> Arm:
    parts = []
    if config.optimizer_of(config.arm) != config.optimizer_of(config.baseline):
        parts.append(config.optimizer_of(arm).name)
    # With sizes, the name of a model would change from one comparison to the next.
    if config.model_of(config.arm).flags != config.model_of(config.baseline).flags and config.size is None:
        parts.append(config.model_of(arm).name or role)
    return dataclasses.replace(arm, name="-".join(parts) or role)


def check_sizes(config: Config) -> None:
    sizes = config.sizes
    if config.size is not None:
        raise InputError("twinrun sets `size` itself. Give sizes=[...], or model=NAME for one size.")
    if "" in sizes or (sizes and not 2 <= len(set(sizes)) == len(sizes) <= MOST_SIZES):
        raise InputError(f"sizes needs 2 to {MOST_SIZES} sizes that differ, not [{','.join(sizes)}].")
    if not sizes and mentions_size(config):
        raise InputError(f"Nothing fills in {SIZE}. Add sizes=[...].")


def check(config: Config) -> None:
    """Refuse what no trainer could tune, or judge as an ablation."""
    arms = (config.baseline, config.arm)
    for arm in arms:
        _check_grids(config, arm)
    if not 0 <= config.tune_beyond <= MOST_BEYOND:
        raise InputError(f"tune_beyond must be from 0 to {MOST_BEYOND}, not {config.tune_beyond}.")
    if config.ablation:
        _check_ablation(config)
    else:
        megatron_only = {
            "data.held_out": config.data.held_out,
            "An arm's own data": any(arm.data.path or arm.data.bytes_per_token is not None for arm in arms),
            "An arm's own number of steps": any(arm.steps is not None for arm in arms),
        }
        for what in (what for what, is_given in megatron_only.items() if is_given):
            raise InputError(f"{what} needs ablation=true, which judges both arms on one held-out set.")
    if not (key := asking_key(config)):
        return
    obstacles = {
        "vary=rounding": (config.vary == "rounding", "its verdict has to hold across seeds"),
        "stop_early=true": (config.stop_early, "the arm that leads early need not end better"),
        "shrink": (str(config.shrink).lower() != "false", "that changes shapes and rates"),
        "branch_from": (config.branch_from, "a checkpoint fixes the seed, the shape and the schedule"),
        "record": (config.record and is_tuned(config), "the values to record are not known yet"),
        "floor": (
            config.floor and (is_tuned(config) or config.sizes),
            "a floor holds for one size and one setting",
        ),
    }
    for other, (is_given, why) in obstacles.items():
        if is_given:
            raise InputError(f"{key} cannot be used with {other}: {why}.")
    if key != "ablation=true" and metrics.declared(config)[0] in metrics.OF_A_GPU:
        raise InputError(f"{key} needs a loss as the first metric.")


def _check_ablation(config: Config) -> None:
    declared = metrics.declared(config)
    if declared[0] != metrics.VALIDATION_LOSS or metrics.LOSS in declared:
        raise InputError(
            "An ablation's training losses are not comparable, so it is judged on held-out data. Leave "
            f"metric out, or begin it with {metrics.VALIDATION_LOSS} and leave {metrics.LOSS} out."
        )
    if config.record:
        raise InputError(
            "record compares arms with the same weights and batches. Leave it out of an ablation."
        )
    rates = [arm.data.bytes_per_token for arm in (config.baseline, config.arm)]
    if rates != [None, None] and not all(rate and 0 < rate < math.inf for rate in rates):
        raise InputError("Give baseline.data.bytes_per_token and arm.data.bytes_per_token, both above 0.")
    if any(arm.steps is not None and arm.steps < 1 for arm in (config.baseline, config.arm)):
        raise InputError("An arm's steps must be 1 or more.")


def _check_grids(config: Config, arm: Arm) -> None:
    grids = config.grids_of(arm)
    if len(grids) > MOST_TUNED_SETTINGS:
        raise InputError(f"An arm can tune {MOST_TUNED_SETTINGS} settings, not {', '.join(grids)}.")
    for name, values in grids.items():
        if name.lstrip("-") in _SET_BY_TWINRUN:
            raise InputError(f"twinrun sets `{name}` itself, so it cannot be tuned.")
        values = values if isinstance(values, list) else [values]
        if not all(isinstance(value, str) or _is_finite(value) for value in values):
            raise InputError(f"tune.{name} takes a list of finite numbers or words, as in [1e-3,3e-3,1e-2].")
        if len(set(values)) < max(2, len(values)):
            raise InputError(
                f"tune.{name} needs two values or more, all different, as in [1e-3,3e-3,1e-2]. "
                "Set a single value as you would without tuning."
            )
        if len(values) > MOST_GRID_VALUES:
            raise InputError(f"tune.{name} has {len(values)} values. The most is {MOST_GRID_VALUES}.")


def _is_finite(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
