"""A Bridge recipe's arms with tuned overrides, and as an ablation."""

import ast
import dataclasses
import math
import re
from collections.abc import Sequence

from twinrun.configs.schema import Config
from twinrun.configs.spelling import spelled
from twinrun.errors import InputError, about_arm
from twinrun.formats.spec import HeldOut, Settings, Values
from twinrun.frameworks import equal_tokens
from twinrun.frameworks.bridge import arms
from twinrun.frameworks.protocol import ArmPair
from twinrun.processes.workers import Workers

_IN_STEPS = (
    "train.train_iters",
    *(f"scheduler.lr_{part}_iters" for part in ("warmup", "decay", "wsd_decay")),
)
_BLEND = ("dataset.blend", "dataset.data_path", "dataset.split")
_PER_SPLIT = "dataset.blend_per_split"
_ADVICE = f"Give both one dataset on which neither trains, as the second entry of {_PER_SPLIT}."


def variant(config: Config, values: tuple[Values, Values], workers: Workers) -> ArmPair:
    equal_tokens.refuse_own_steps(config)
    pair = _tuned(config, values, workers)
    if not config.ablation:
        return pair
    runs, plain = [pair.baseline, pair.candidate], _tuned(config, ({}, {}), workers)
    settings = [arms.resolved(run, workers) for run in runs]
    untuned = [arms.resolved(run, workers) for run in (plain.baseline, plain.candidate)]
    tokenizers = [
        {key: recipe_settings[key] for key in recipe_settings if key.startswith("tokenizer.tokenizer_")}
        for recipe_settings in settings
    ]
    rates = equal_tokens.given_bytes_per_token(config, are_needed=tokenizers[0] != tokenizers[1])
    name = _validation_set(settings, may_differ=all(rates))

    tokens = plain.baseline.last_step * _tokens_per_step(untuned[0])
    all_steps = [max(1, round(tokens / _tokens_per_step(recipe_settings))) for recipe_settings in untuned]
    samples = equal_tokens.evaluated_samples(
        _whole(untuned[0], "validation.eval_iters"), list(map(_evaluation_batch, untuned))
    )
    made, notes = [], list(pair.notes)
    for run, arm_settings, rate, tuned in zip(runs, settings, rates, values, strict=True):
        with about_arm(run.arm):
            steps = equal_tokens.steps_for(tokens, _tokens_per_step(arm_settings))
        overrides = {
            **equal_tokens.stretched(_schedule(arm_settings), steps / run.last_step, tuned),
            "validation.eval_iters": math.ceil(samples / _evaluation_batch(arm_settings)),
            "validation.eval_interval": equal_tokens.evaluation_interval(steps, all_steps),
        }
        made.append(
            dataclasses.replace(
                run,
                words=[*run.words, *(f"{key}={value}" for key, value in overrides.items())],
                flags=run.flags | {"steps": steps},
                last_step=steps,
                held_out=HeldOut(name=name, bytes_per_token=rate),
            )
        )
        notes += equal_tokens.notes(run, made[-1], tokens)
    return ArmPair(made[0], made[1], notes)


def _tuned(config: Config, values: tuple[Values, Values], workers: Workers) -> ArmPair:
    baseline, candidate = (
        dataclasses.replace(
            arm, args=[*arm.args, *(f"{key}={spelled(value)}" for key, value in arm_values.items())]
        )
        for arm, arm_values in zip((config.baseline, config.arm), values, strict=True)
    )
    (pair,) = arms.pairs(dataclasses.replace(config, baseline=baseline, arm=candidate), workers)
    return pair


def _whole(settings: Settings, key: str) -> int:
    """Return 0 for a setting that is not set."""
    return int(settings[key]) if settings.get(key, "").isdecimal() else 0


def _tokens_per_step(settings: Settings) -> int:
    if settings.get("train.rampup_batch_size", "None") != "None" or not _whole(settings, "train.train_iters"):
        raise InputError("An ablation of a Bridge recipe needs train.train_iters, and a constant batch size.")
    return _whole(settings, "train.global_batch_size") * _whole(settings, "dataset.seq_length")


def _evaluation_batch(settings: Settings) -> int:
    return _whole(settings, "validation.eval_global_batch_size") or _whole(
        settings, "train.global_batch_size"
    )


def _schedule(settings: Settings) -> dict[str, int]:
    return {key: count for key in _IN_STEPS if (count := _whole(settings, key))}


def _validation_set(settings: Sequence[Settings], *, may_differ: bool) -> str:
    """Name the data that both arms hold out. It `may_differ` where each arm has its own tokenizer."""
    if settings[0].get("dataset.eod_mask_loss") != settings[1].get("dataset.eod_mask_loss"):
        raise InputError(
            "With dataset.eod_mask_loss in one arm, the arms would not evaluate the same tokens."
        )
    ours, theirs = map(_held_out, settings)
    if ours != theirs and not may_differ:
        raise InputError(
            f"The arms have no held-out set in common, since they validate on other data. {_ADVICE}"
        )
    return ours


def _held_out(settings: Settings) -> str:
    blend, path, split = (settings.get(key, "None") for key in _BLEND)
    if (per_split := settings.get(_PER_SPLIT, "None")) != "None":
        training, validation, *_ = ast.literal_eval(per_split)
        if validation and not set(validation[0]) & set(training[0]):
            return " ".join(map(str, [*validation[0], *(validation[1] or [])]))
    elif blend == path == "None":
        return "Megatron's mock validation data"
    elif len(shares := re.findall(r"[.\d]+", split)) > 1 and shares[1].strip("0."):
        return f"the validation split ({split}) of {path if blend == 'None' else blend}"
    raise InputError(f"The arms have no held-out set. {_ADVICE}")
