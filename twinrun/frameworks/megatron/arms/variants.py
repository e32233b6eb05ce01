"""Megatron's arms with tuned flags, and as an ablation."""

import dataclasses
import re

from twinrun.configs.schema import Arm, Config
from twinrun.errors import InputError
from twinrun.formats.spec import Flags, RunSpec, Values
from twinrun.frameworks import equal_tokens
from twinrun.frameworks.megatron.arms import flags, held_out, pairs
from twinrun.frameworks.protocol import ArmPair

# Megatron accepts each of these in any arm, and acts on it only where the other flag matches.
_ONLY_WITH = {
    r"muon-.*": ("optimizer", r".*muon"),
    r"soap-.*": ("optimizer", r".*soap"),
    r"sgd-momentum": ("optimizer", r"sgd"),
    r"adam-.*": ("optimizer", r"(?!sgd).*"),
    r"moe-.*": ("num-experts", r".+"),
    r"mtp-loss-.*": ("mtp-num-layers", r".+"),
    r"(lr-)?wsd-.*": ("lr-decay-style", r"WSD"),
    r"rotary-.*": ("position-embedding-type", r".*rope|yarn|"),
}


def variant(config: Config, values: tuple[Values, Values]) -> ArmPair:
    equal_tokens.refuse_own_steps(config)
    if config.ablation and config.trainer.name == "megatron":
        config = held_out.with_held_out_files(config)
    tuned = dataclasses.replace(
        config, baseline=_with_values(config.baseline, values[0]), arm=_with_values(config.arm, values[1])
    )
    (pair,) = pairs.pairs(tuned)
    for run, arm_values in zip((pair.baseline, pair.candidate), values, strict=True):
        _refuse_settings_without_effect(run, arm_values)
    return held_out.as_ablation(pair, config, values) if config.ablation else pair


def _with_values(arm: Arm, values: Values) -> Arm:
    return dataclasses.replace(arm, flags={**arm.flags, **values})


def _refuse_settings_without_effect(run: RunSpec, values: Values) -> None:
    for name in map(flags.normal, values):
        if needed := _missing_prerequisite(name, run.flags):
            raise InputError(
                f"Tuning {name} would change nothing in {run.arm}, whose {needed} is "
                f"{run.flags.get(needed, 'not set')}. To tune it in one arm, write +arm.tune.{name}=[...]."
            )


def _missing_prerequisite(name: str, arm_flags: Flags) -> str | None:
    for pattern, (other, wanted) in _ONLY_WITH.items():
        if re.fullmatch(pattern, name) and not re.fullmatch(wanted, str(arm_flags.get(other, ""))):
            return other
    return None
