"""Where `stop_early=true` pauses the runs, and which launches it cannot serve."""

from dataclasses import dataclass
from fractions import Fraction

from twinrun.configs import metrics
from twinrun.configs.compose import Composed
from twinrun.configs.schema import Config
from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.frameworks.trainers import trainer_of

_FEWEST_STEPS = 2
_LARGEST_LEVEL = 0.025
_TURN_IT_OFF = "Set stop_early=false."


@dataclass(frozen=True, order=True)
class EarlyLook:
    """A test of the runs' first steps."""

    fraction: float
    """Of the steps that the runs take."""
    level: float
    """Its share of the 5 % of false alarms."""

    def __post_init__(self) -> None:
        if not (0 < self.fraction < 1 and 0 < self.level < _LARGEST_LEVEL):
            raise ValueError("an early look's fraction or level is out of range")

    def step(self, run: RunSpec) -> int:
        return run.first_step + int(Fraction(str(self.fraction)) * (run.last_step - run.first_step))


EARLY_LOOKS = (EarlyLook(0.1, 0.005), EarlyLook(0.2, 0.005))


def check_launch(composed: Composed) -> None:
    asked = {config.stop_early for config in composed.comparisons.values()}
    if len(asked) > 1:
        raise InputError("stop_early holds for a whole launch. It cannot be swept, or set by one comparison.")
    if asked == {True} and composed.contrasts:
        raise InputError(
            f"The contrast `{next(iter(composed.contrasts))}` needs both its comparisons at one step, and "
            f"stop_early=true could stop one of them alone. {_TURN_IT_OFF}"
        )


def declared(config: Config, baseline: RunSpec) -> tuple[list[EarlyLook], list[str]]:
    """Return the looks that fit this comparison, and what the user should know of them."""
    if not config.stop_early:
        return [], []
    if not trainer_of(baseline).can_pause:
        raise InputError(
            f"stop_early=true pauses the runs, and trainer={baseline.trainer} cannot resume one. "
            f"{_TURN_IT_OFF}"
        )
    if (metric := metrics.declared(config)[0]) != metrics.LOSS:
        raise InputError(
            f"stop_early=true looks at the training loss, not at metric={metric}. {_TURN_IT_OFF}"
        )
    # A run that resumes is not recorded.
    fewest = max(_FEWEST_STEPS, config.record)
    looks = [look for look in EARLY_LOOKS if look.step(baseline) - baseline.first_step >= fewest]
    if not looks:
        return [], [f"No early look is taken: none would come after {fewest} steps or more."]
    steps = " and ".join(f"step {look.step(baseline):,}" for look in looks)
    return looks, [f"The runs pause at {steps} of {baseline.last_step:,}, and stop if the arms differ there."]
