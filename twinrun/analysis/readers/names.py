"""What the frameworks' names mean: which is the training loss, the axis, or a guard."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from twinrun.analysis.run import Sampling, kind_of
from twinrun.errors import InputError

_MOST_LISTED = 40

# All in the form that `plain` gives. Within a tuple the first that a log has wins.
_TRAINING_LOSSES = (
    ("lm loss", "lm loss training lm loss", "lm loss lm loss"),
    ("reduced train loss",),
    ("loss metrics global avg loss",),
    ("train loss step",),
    ("loss", "train loss", "training loss", "loss train", "train lm loss"),
)
STEP_NAMES = (
    "train global step",
    "trainer global step",
    "global step",
    "step",
    "steps",
    "iteration",
    "iterations",
    "iter",
    "iter num",
    "current steps",
    "train step",
    "training step",
    "it",
)
COMPANIONS = {
    "tokens": (
        "tokens",
        "consumed tokens",
        "tokens seen",
        "n tokens seen",
        "num input tokens seen",
        "train num input tokens seen",
        "total tokens",
        "throughput total tokens",
        "train tokens",
    ),
    "samples": ("samples", "consumed samples", "samples vs steps", "samples seen", "samples count"),
    "grad_norm": ("grad norm", "train grad norm", "gradient norm", "grad norm grad norm", "gradnorm"),
    "param_norm": ("param norm", "params norm", "parameter norm", "train param norm"),
    "step_seconds": (
        "step seconds",
        "iteration time",
        "train step timing in s",
        "time metrics end to end s",
    ),
}
_COMPANION_NAMES = {name for names in COMPANIONS.values() for name in names}
_SIDE_LOSS = re.compile(r"\b(balanc\w+|aux\w*|z|mtp|indexer|router|max|min|vs|ppl|time|weight|coeff?)\b")


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """The name without its case and punctuation: `Train/Loss` and `train_loss` are both `train loss`."""
    return " ".join(re.findall(r"[^\W_]+", name.lower()))


def find(names: Iterable[str], spellings: Sequence[str]) -> str | None:
    """The one of `names` that has the earliest of these spellings."""
    found = [name for name in names if plain(name) in spellings]
    return min(found, key=lambda name: spellings.index(plain(name)), default=None)


def is_companion(name: str) -> bool:
    return plain(name) in _COMPANION_NAMES


def is_wanted(name: str, metric: str | None) -> bool:
    """Whether a reader has to keep this series, when the user asked for `metric`."""
    return is_companion(name) or bool(candidates([name], metric))


def candidates(names: Sequence[str], metric: str | None) -> list[str]:
    """The names that could be meant by `metric` or, without one, by the training loss."""
    if metric is not None:
        return (
            [name for name in names if name == metric]
            or [name for name in names if plain(name) == plain(metric)]
            or [name for name in names if {plain(name), plain(metric)} == {"loss", "lm loss"}]
        )
    for spellings in _TRAINING_LOSSES:
        if found := [name for name in names if plain(name) in spellings]:
            return found
    return [name for name in names if kind_of(name) == "training_loss" and not _SIDE_LOSS.search(plain(name))]


def choose_metric(names: Sequence[str], metric: str | None, label: str) -> str:
    """The one candidate, or an error that lists the choices."""
    found = candidates(names, metric)
    if len(found) == 1:
        return found[0]
    if not names:
        raise InputError(f"{label} holds no metrics.")
    if metric is None:
        problem = "has several losses" if found else "has no training loss that twinrun recognises"
    else:
        problem = f"has {'several metrics like' if found else 'no metric'} {metric!r}"
    choices = found or sorted(names, key=lambda name: "loss" not in name.lower())
    more = f" and {len(choices) - _MOST_LISTED} more" if len(choices) > _MOST_LISTED else ""
    listed = ", ".join(repr(name[:200]) for name in choices[:_MOST_LISTED])
    raise InputError(f"{label} {problem}. Choose with --metric: {listed}{more}.")


def is_torchtitan_loss(name: str) -> bool:
    return plain(name).startswith("loss metrics global")


def sampling_in_tracker(metric: str, names: Iterable[str]) -> Sampling | None:
    """What a framework sends to TensorBoard or W&B under this name, told by its names."""
    if plain(metric) in ("lm loss", "lm loss training lm loss", "reduced train loss") or is_torchtitan_loss(
        metric
    ):
        return "single_step"
    from_hugging_face = {"train/epoch", "train/learning_rate"} <= set(names)
    return "interval_mean" if metric == "train/loss" and from_hugging_face else None
