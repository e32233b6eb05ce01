"""Have torchtitan's arms in an ablation train on equal tokens, and validate on one held-out set alike."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from twinrun.configs.schema import Config
from twinrun.errors import InputError, about_arm
from twinrun.formats.spec import HeldOut, RunSpec, Settings, Values
from twinrun.frameworks import equal_tokens

OWN_HELD_OUT = "embedded-held-out"
"""Among a run's flags: twinrun's own text is parted into one to train on and one to validate on."""

_IN_STEPS = ("training.steps", "lr_scheduler.warmup_steps", "lr_scheduler.total_steps")
_TRAINING_SET, _VALIDATION_SET = "dataloader.", "validator.dataloader."
_NAMES_A_SET = ("dataset", "dataset_path")
_WHOLE_SET = -1


@dataclass(frozen=True, kw_only=True)
class ResolvedArm:
    run: RunSpec
    settings: Settings
    tuned: Values
    tokens_per_step: int
    data_degree: int
    tokenizer: object
    reads_own_text: bool

    @property
    def local_batch(self) -> int:
        return int(self.settings["training.local_batch_size"])

    def dataset(self, prefix: str) -> list[str | None]:
        return [self.settings.get(f"{prefix}{name}") for name in _NAMES_A_SET]


def as_ablation(
    arms: Sequence[ResolvedArm], untuned: Sequence[ResolvedArm], config: Config
) -> tuple[list[tuple[RunSpec, list[str]]], list[str]]:
    """Return each run with the options that it still needs, and notes for the user."""
    tokens = untuned[0].tokens_per_step * untuned[0].run.last_step
    all_steps = [max(1, round(tokens / arm.tokens_per_step)) for arm in untuned]
    name, is_own = _validation_set(arms)
    rates = equal_tokens.given_bytes_per_token(config, are_needed=arms[0].tokenizer != arms[1].tokenizer)
    made, notes = [], []
    for arm, rate in zip(arms, rates, strict=True):
        with about_arm(arm.run.arm):
            steps = equal_tokens.steps_for(tokens, arm.tokens_per_step)
        options = {
            **equal_tokens.stretched(_schedule(arm), steps / arm.run.last_step, arm.tuned),
            "validator.freq": equal_tokens.evaluation_interval(steps, all_steps),
            "validator.steps": _validation_steps(arm, [*arms, *untuned], untuned),
        }
        flags = arm.run.flags | {"steps": steps} | ({OWN_HELD_OUT: True} if is_own else {})
        held_out = HeldOut(name=name, bytes_per_token=rate)
        run = dataclasses.replace(arm.run, flags=flags, last_step=steps, held_out=held_out)
        made.append((run, ["--validator.enable", *(f"--{key}={value}" for key, value in options.items())]))
        notes += equal_tokens.notes(arm.run, run, tokens)
    return made, notes


def _schedule(arm: ResolvedArm) -> dict[str, int]:
    counts = {name: int(arm.settings[name]) for name in _IN_STEPS if arm.settings.get(name, "").isdecimal()}
    return counts | {"training.steps": max(counts["training.steps"], arm.run.last_step)}


def _validation_set(arms: Sequence[ResolvedArm]) -> tuple[str, bool]:
    """Name the set that both arms validate on, and tell whether it is a part of twinrun's own text."""
    ours, theirs = (arm.dataset(_VALIDATION_SET) for arm in arms)
    advice = f"Give both one that neither trains on, as in +args=[--{_VALIDATION_SET}dataset_path,DIR]."
    if ours != theirs:
        raise InputError(
            f"The arms have no held-out set in common, since they validate on other data. {advice}"
        )
    if any(arm.dataset(_TRAINING_SET) == ours for arm in arms):
        raise InputError(f"The arms have no held-out set, since one trains on the validation data. {advice}")
    if ours == ["c4_validation", "None"] and all(arm.reads_own_text for arm in arms):
        return "the last 5 % of the embedded text", True
    return " in ".join(part for part in ours if part and part != "None"), False


def _validation_steps(arm: ResolvedArm, others: Sequence[ResolvedArm], untuned: Sequence[ResolvedArm]) -> int:
    """Count the batches of the set's start, or take all of the set where the arms would cut it otherwise."""
    asked = int(untuned[0].settings["validator.steps"])
    cuts = {(other.data_degree, other.settings["training.seq_len"], other.tokenizer) for other in others}
    if len(cuts) > 1 and asked != _WHOLE_SET:
        raise InputError(
            "With another sequence length, tokenizer or data-parallel degree, the arms would validate on "
            "other parts of their set. Add +args=[--validator.steps,-1], which takes all of it."
        )
    if asked == _WHOLE_SET:
        return asked
    sequences = equal_tokens.evaluated_samples(asked, [other.local_batch for other in untuned])
    if sequences % arm.local_batch:
        raise InputError(
            f"A local batch of {arm.local_batch} does not divide the {sequences} held-out sequences."
        )
    return sequences // arm.local_batch
