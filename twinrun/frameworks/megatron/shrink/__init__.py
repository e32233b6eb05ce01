"""Make any recipe small enough for a laptop, and keep what faults hide in."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from twinrun.configs import metrics
from twinrun.configs.schema import Config, TrainerConfig
from twinrun.errors import InputError
from twinrun.formats.spec import Flags
from twinrun.frameworks.megatron.arms import flags, parallelism, run_spec, sources, surroundings
from twinrun.frameworks.megatron.shrink import degrees, depth, schedule, widths
from twinrun.processes import machine

_SAVING: Flags = {"save-interval": 50}
_MOST_PARAMETERS, _MOST_WORK = 30_000_000, 10**11


@dataclass(frozen=True, kw_only=True)
class ShrunkenPass:
    """A pass holds both arms, shrunken, with as many of their kinds of parallelism as fit together."""

    config: Config
    layout: str
    """Such as `TP2 x PP2`."""
    changes: str

    @property
    def caveat(self) -> str:
        return (
            f"This is the shrunken recipe ({self.layout}), on plain text. It can show a fault of the full "
            "one, but not its size, nor one that needs more ranks, nor its speed."
        )


def is_wanted(config: Config, *, default: str) -> bool:
    """Tell whether to shrink the recipe, from `shrink` or else `default`."""
    choice = str(config.shrink or default).lower()
    if choice not in ("true", "false", "auto"):
        raise InputError(f"shrink must be true, false or auto, not {config.shrink!r}.")
    if choice != "auto":
        return choice == "true"
    arms = surroundings.with_vocabulary(run_spec.arm_flags(config))
    on_a_cpu = not machine.gpus() or config.device == "cpu"
    if on_a_cpu and any(is_large(arm_flags) for arm_flags in arms):
        return True
    # The built-in trainer has emulation for a layout of many ranks.
    can_emulate = config.trainer.name == "builtin" and all(map(degrees.is_only_gtp, arms))
    most = degrees.MOST_RANKS if on_a_cpu else len(machine.gpus())
    return not can_emulate and degrees.world_size(arms) > most


def passes(config: Config) -> list[ShrunkenPass]:
    """Shrink the recipe once for each small layout that is needed to cover its kinds of parallelism."""
    if config.branch_from or config.ranks == "emulated":
        raise InputError("A shrunken recipe trains on real ranks from its own init. Add shrink=false.")
    asked = run_spec.arm_flags(config)
    full_arms = surroundings.with_vocabulary(list(map(surroundings.without, asked)))
    shrunken = [_shrink_to_layout(config, full_arms, layout) for layout in degrees.small_layouts(full_arms)]
    _refuse_lost_differences(asked, [run_spec.arm_flags(shrunken_pass.config) for shrunken_pass in shrunken])
    return shrunken


def _shrink_to_layout(config: Config, full_arms: list[Flags], layout: degrees.SmallLayout) -> ShrunkenPass:
    arms = layout.arms
    for part in (depth.shrunken, widths.shrunken):
        arms = [
            flags.without_unset(arm_flags | new)
            for arm_flags, new in zip(arms, part(full_arms, arms), strict=True)
        ]
    world_sizes = [
        layout.world_size if arm.parallel else flags.fewest_ranks(arm_flags)
        for arm, arm_flags in zip((config.baseline, config.arm), arms, strict=True)
    ]
    arms = schedule.shrunken(arms, world_sizes, config.steps)
    text = sources.text(config.data.path)
    shrunken = run_spec.with_flags(
        config,
        *(
            surroundings.on_text(arm_flags, text) | _SAVING | _evaluation_flags(config, arm_flags)
            for arm_flags in arms
        ),
    )
    has_gpus = config.cluster.name == "slurm" or len(machine.gpus()) >= layout.world_size
    shrunken = dataclasses.replace(
        shrunken,
        trainer=_script_trainer(config),
        data=dataclasses.replace(config.data, path=None),
        world_size=layout.world_size,
        device=config.device if has_gpus else "cpu",
        ranks="real",
        shrink="false",
    )
    changes = "; ".join([*_describe_changes(full_arms[1], arms[1]), *widths.lost_properties(full_arms, arms)])
    return ShrunkenPass(config=shrunken, layout=layout.name, changes=changes)


def _evaluation_flags(config: Config, arm_flags: Flags) -> Flags:
    """Return the flags that make a run evaluate, if a validation loss was asked for."""
    if metrics.VALIDATION_LOSS not in metrics.declared(config):
        return {}
    return {
        "split": "95,5,0",
        "eval-iters": 2,
        "eval-interval": math.gcd(flags.count(arm_flags, "train-iters"), 10),
    }


def _script_trainer(config: Config) -> TrainerConfig:
    if config.trainer.name == "megatron":
        return config.trainer
    # The arms' flags already hold all that the built-in trainer had added.
    return dataclasses.replace(
        config.trainer, name="megatron", forced_flags={"log-interval": 1}, forced_cpu_flags={}
    )


def _describe_changes(old: Flags, new: Flags) -> Iterator[str]:
    for name in sorted(old.keys() | new.keys()):
        if name not in new:
            yield f"no {name}"
        elif old.get(name) != new[name]:
            yield f"{name} {f'{old[name]} -> ' if name in old else ''}{new[name]}"


def _refuse_lost_differences(asked: Sequence[Flags], shrunken: Sequence[Sequence[Flags]]) -> None:
    """Raise an error if the arms differ in a flag and no shrunken pair of them does."""

    def differing(baseline: Flags, candidate: Flags) -> set[str]:
        return {name for name in baseline | candidate if baseline.get(name) != candidate.get(name)}

    kept = set().union(*(differing(*pair) for pair in shrunken))
    # A degree of 1 is the same as none. Kinds of parallelism are kept by the choice of passes.
    lost = {name for name in differing(*asked) - kept if not degrees.is_unused_parallelism_flag(name, asked)}
    if lost := lost - {name for name in parallelism.PATTERNS if degrees.same_layers(name, asked)}:
        raise InputError(
            f"The arms differ in {', '.join(f'--{name}' for name in sorted(lost))}, and shrunken they would "
            "not. Add shrink=false, with sizes that fit this machine as +flags.NAME=VALUE."
        )


def is_large(arm_flags: Flags) -> bool:
    parameters = widths.rough_parameters(arm_flags, depth.layer_count(arm_flags))
    tokens = flags.first_batch(arm_flags) * flags.count(arm_flags, "seq-length")
    return parameters > _MOST_PARAMETERS or parameters * tokens > _MOST_WORK
