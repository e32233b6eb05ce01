"""What measuring finds against a pass. Rules go by a caveat's kind, and only people read its text."""

from dataclasses import dataclass
from typing import Literal, get_args

from twinrun.formats.results import Condition, Requirement

Kind = Literal[
    "cut_short",
    "restarted",
    "stalled",
    "copy",
    "stray_run",
    "mixed_arm",
    "guard_moved",
    "guard_missing",
    "too_good",
    "blow_up",
    "validation_worse",
    "validation_better",
    "tensors_differ",
]
REQUIREMENTS: tuple[Requirement, ...] = get_args(Requirement)


@dataclass(frozen=True)
class Effect:
    condition: Condition
    """The condition of a pass that is then not shown."""
    bars_the_verdict: bool = False
    """Whether the verdict can only be `worse` or `inconclusive`."""
    fails: tuple[Requirement, ...] = REQUIREMENTS


EFFECTS: dict[Kind, Effect] = {
    "cut_short": Effect("ended", bars_the_verdict=True),
    "restarted": Effect("ended", bars_the_verdict=True),
    "stalled": Effect("alive", bars_the_verdict=True),
    "copy": Effect("distinct", bars_the_verdict=True),
    "stray_run": Effect("agree", bars_the_verdict=True),
    # Unlike runs widen the interval. That hides a regression, and cannot show equivalence.
    "mixed_arm": Effect("agree", fails=("no-regression",)),
    "guard_moved": Effect("unopposed"),
    "guard_missing": Effect("unopposed"),
    "too_good": Effect("unopposed"),
    "blow_up": Effect("unopposed"),
    "validation_worse": Effect("unopposed"),
    # A change that is meant to help is meant to change these.
    "validation_better": Effect("unopposed", fails=("equivalent",)),
    "tensors_differ": Effect("unopposed", fails=("equivalent",)),
}


@dataclass(frozen=True)
class Caveat:
    kind: Kind
    text: str
    """A clause, such as "run 'b' stops at step 70 of a planned 100"."""
    advice: str = ""

    @property
    def effect(self) -> Effect:
        return EFFECTS[self.kind]

    @property
    def sentence(self) -> str:
        return f"{self.text[0].upper()}{self.text[1:]}. {self.advice}".rstrip()
