"""The rule that an ablation's arms train on the same number of tokens, for any trainer."""

import math
from collections.abc import Iterable

from twinrun.configs.schema import Config
from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec

TOLERANCE = 1e-3
"""Batches need not divide the baseline's tokens. This many more move a loss by far less than any margin."""
EVALUATIONS = 4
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
    return last_step // max(count for count in range(1, EVALUATIONS + 2) if shared % count == 0)
