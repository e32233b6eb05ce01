"""The rule that an ablation's arms train on equal tokens and are evaluated alike, for any trainer."""

import math
from collections.abc import Iterable, Mapping, Sequence

from twinrun.configs.schema import Config
from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec, Values

TOLERANCE = 1e-3
"""Batches need not divide the baseline's tokens. This many more move a loss by far less than any margin."""
MOST_EVALUATIONS, DEFAULT_BATCHES = 5, 8
CHOOSE_STEPS = "Choose a number of steps whose tokens both batch sizes divide."


def refuse_own_steps(config: Config) -> None:
    if config.baseline.steps or config.arm.steps:
        raise InputError(
            f"Under trainer={config.trainer.name}, twinrun gives each arm the steps for equal tokens. "
            "Set steps=N for the baseline, and leave an arm's own steps out."
        )


def check(tokens: float, wanted: float, advice: str) -> None:
    if not math.isclose(tokens, wanted, rel_tol=TOLERANCE):
        raise InputError(
            f"It would train on {tokens:,.0f} tokens and the baseline on {wanted:,.0f}, and an ablation is "
            f"judged at equal tokens. {advice}"
        )


def steps_for(tokens: int, tokens_per_step: int) -> int:
    steps = max(1, round(tokens / tokens_per_step))
    check(steps * tokens_per_step, tokens, CHOOSE_STEPS)
    return steps


def stretched(schedule: Mapping[str, int], factor: float, tuned: Values) -> dict[str, int]:
    """Return the counts of a schedule that change in a run `factor` times as long. A tuned one stays."""
    kept = {name.lstrip("-").replace("-", "_") for name in tuned}
    return {
        name: round(count * factor)
        for name, count in schedule.items()
        if factor != 1 and name.replace("-", "_") not in kept
    }


def given_bytes_per_token(config: Config, *, are_needed: bool) -> list[float | None]:
    rates = [arm.data.bytes_per_token for arm in (config.baseline, config.arm)]
    if are_needed and not all(rates):
        raise InputError(
            "The arms' tokenizers differ, so they are compared in bits per byte. Add the validation set's "
            "baseline.data.bytes_per_token and arm.data.bytes_per_token."
        )
    return rates


def evaluated_samples(baseline_batches: int, batch_sizes: Sequence[int]) -> int:
    """Return as many samples as the baseline asks for, or a few more, so that each arm's batches hold them.

    Megatron draws the samples of all its evaluations at once. With equal counts, it draws the same ones.
    """
    unit = math.lcm(*batch_sizes)
    return unit * math.ceil((baseline_batches or DEFAULT_BATCHES) * batch_sizes[0] / unit)


def notes(planned: RunSpec, stretched: RunSpec, tokens: int) -> list[str]:
    if planned.last_step == stretched.last_step:
        return []
    return [
        f"{planned.arm} takes {stretched.last_step:,} steps, not {planned.last_step:,}, to train on the "
        f"baseline's {tokens:,} tokens. Its schedule is scaled alike."
    ]


def evaluation_interval(last_step: int, all_last_steps: Iterable[int]) -> int:
    """Return an interval that ends at the last step, and falls on the same tokens in all these runs."""
    shared = math.gcd(last_step, *all_last_steps)
    return last_step // max(count for count in range(1, MOST_EVALUATIONS + 1) if shared % count == 0)
