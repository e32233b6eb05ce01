"""What the frameworks' names mean: which is the training loss, the axis, or a guard."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrun.analysis.curves.run import Sampling, kind_of

# All in the form that `plain` gives. Within a tuple the first that a log has wins.
_TRAINING_LOSSES = (
    ("lm loss", "lm loss training lm loss", "lm loss lm loss"),
    ("reduced train loss",),
    ("loss metrics global avg loss",),
    ("train loss step",),
    ("loss", "train loss", "training loss", "loss train", "train lm loss"),
)
LOSS_WORDS = ("loss", "nll", "entropy")
"""The name of any loss holds one of these."""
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
PLANNED_STEPS = ("max steps", "total steps", "max iters", "train iters")
PHASES = ("phase", "split", "mode", "stage", "type", "event", "kind", "subset", "set", "prefix", "tag")
"""The names of a column that tells training from evaluation."""
HELD_OUT = r"val(?:id(?:at(?:e|ion|ing))?)?|eval(?:uat(?:e|ion|ing))?|test(?:ing)?"
COMPANIONS = {
    "tokens": (
        "consumed tokens",
        "tokens seen",
        "n tokens seen",
        "num input tokens seen",
        "train num input tokens seen",
        "total tokens",
        "throughput total tokens",
        "train tokens",
        "tokens",  # Last, since litgpt counts one device's under this name, beside `total_tokens`.
    ),
    "samples": ("samples", "consumed samples", "samples vs steps", "samples seen", "samples count"),
    "step_seconds": (
        "step seconds",
        "iteration time",
        "train step timing in s",
        "time metrics end to end s",
    ),
}
_COMPANION_NAMES = {name for names in COMPANIONS.values() for name in names}
_SIDE_LOSS = re.compile(
    r"\b(balanc\w+|aux\w*|z|mtp|indexer|router|max|min|vs|ppl|time|weight|coeff?|best|every|interval|freq)\b"
)
_OTHER_METRIC = re.compile(
    rf"^(lr|learning rate|train|training|{HELD_OUT})$|"
    r"\b(acc|accuracy|ppl|perplexity|bpb|f1|auc|score|reward|time|ms|seconds|mfu|tflops|throughput|mem|memory)\b"
)
_GUARDS = {
    "grad_norm": re.compile(r"\bg(rad)?norm\b|(?=.*\bgrad(ient)?s?\b).*\bnorm\b"),
    "param_norm": re.compile(
        r"\b(p|param)norm\b|\b(param(eter)?|weight)s? (l2 )?norm\b|\bnorm param(eter)?s?\b"
    ),
}
# A threshold, a statistic of the norm, or the norm of one part of the model.
_NOT_A_GUARD = re.compile(
    rf"\b(max|min|std|var|ratio|vs|threshold|limit|time|layers?|blocks?|bias|\d+|{HELD_OUT})\b|^clip"
)
_BEFORE_CLIPPING = re.compile(r"\b(raw|unclipped|pre ?clip\w*|before clip\w*)\b")
_PER_SECOND = r" (per )?(s|sec|second)\b"
# The names that mean the same in every log. Within each, the first pattern that a log matches wins.
_PORTABLE_NAMES = {
    "validation loss": (
        r"^(lm loss validation( lm loss validation)?"
        r"|(val|valid|validation|eval) (lm )?loss|loss (val|valid|validation|eval))$",
        r"^(?!.*\b(train|test)\b)",
        r"^(?!.*\btrain\b)",
    ),
    "throughput": (
        rf"^(?!.*\b(gpu|device)\b).*\btok(en)?s?{_PER_SECOND}",
        rf"\btok(en)?s?{_PER_SECOND}|\b(tps|wps|tgs)\b",
        r"^throughput( per gpu\b.*)?$",
        rf"\bsamples{_PER_SECOND}",
        r"\btflops?\b",
    ),
    "memory": (
        r"(?=.*\b(peak|max)\b)(?=.*\balloc).*\bmem(ory)?\b",
        r"(?=.*\b(peak|max)\b)(?=.*\bgib\b)(?=.*\bactive\b).*\bmem(ory)?\b",
        r"(?=.*\b(peak|max)\b).*\bmem(ory)?\b",
        r"^(?!.*\b(hd|cpu|free|count|total)\b).*\b(mem|memory|vram)\b",
    ),
}
_PORTABLE_HINTS = {"throughput": ("tok", "tps", "wps", "tgs", "samples", "tflop"), "memory": ("mem", "vram")}
_AVERAGING = re.compile(r"\b(train|training|avg|average|mean|running|epoch|batch|step|iter)\b")
_ALIASES = {
    "val loss": "validation loss",
    "valid loss": "validation loss",
    "eval loss": "validation loss",
    "peak memory": "memory",
}


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """Drop a name's case and punctuation: `Train/Loss` and `train_loss` both become `train loss`."""
    return " ".join(re.findall(r"[^\W_]+", name.lower()))


def find(names: Iterable[str], spellings: Sequence[str]) -> str | None:
    """Return the one of `names` that has the earliest of these spellings."""
    found = [name for name in names if plain(name) in spellings]
    return min(found, key=lambda name: spellings.index(plain(name)), default=None)


def is_companion(name: str) -> bool:
    return plain(name) in _COMPANION_NAMES or guard_of(name) is not None


def is_count(name: str) -> bool:
    return plain(name) in COMPANIONS["tokens"] + COMPANIONS["samples"]


def is_other_metric(name: str) -> bool:
    """Tell whether the name is of something that is logged beside a loss, and so names no run."""
    return bool(_OTHER_METRIC.search(plain(name)))


def is_side_loss(name: str) -> bool:
    return bool(_SIDE_LOSS.search(plain(name)))


@lru_cache(maxsize=4096)
def guard_of(name: str) -> str | None:
    """Return the guard that a name means under any prefix, as `learning/grad_norm` does."""
    words = plain(name).replace("grad 2 0 norm total", "grad norm")  # Lightning's name.
    if _NOT_A_GUARD.search(words):
        return None
    return next((role for role, pattern in _GUARDS.items() if pattern.search(words)), None)


def find_guards(names: Collection[str]) -> dict[str, str]:
    """Find each guard's name in a log. Equally good ones, as of two networks, keep their own names."""

    def rank(name: str) -> tuple[bool, bool, int]:
        # Clipping hides how far a norm has moved.
        words = plain(name)
        return (
            not _BEFORE_CLIPPING.search(words),
            not re.search(r"\b(total|global)\b", words),
            len(words.split()),
        )

    guards: dict[str, str] = {}
    for role in _GUARDS:
        found = sorted((name for name in names if guard_of(name) == role), key=rank)
        best = [name for name in found if rank(name) == rank(found[0])]
        guards |= {role: best[0]} if len(best) == 1 else {name: name for name in best}
    return guards


def is_wanted(name: str, metric: str | None) -> bool:
    """Tell whether a reader has to keep this series, when the user asked for `metric`."""
    # The training loss shows where a run was restarted, whatever the metric.
    if is_companion(name) or kind_of(name) == "validation_loss":
        return True
    return bool(candidates([name], metric) or candidates([name], None))


def candidates(names: Sequence[str], metric: str | None) -> list[str]:
    """Return the names that could be meant by `metric` or, without one, by the training loss."""
    if metric is not None:
        return (
            [name for name in names if name == metric]
            or [name for name in names if plain(name) == plain(metric)]
            or [name for name in names if {plain(name), plain(metric)} == {"loss", "lm loss"}]
            or _under_portable_name(names, _ALIASES.get(plain(metric), plain(metric)))
        )
    for spellings in _TRAINING_LOSSES:
        if found := [name for name in names if plain(name) in spellings]:
            return found
    return [name for name in names if kind_of(name) == "training_loss" and not is_side_loss(name)]


def _under_portable_name(names: Sequence[str], portable: str) -> list[str]:
    if portable in ("train loss", "training loss"):
        return candidates(names, None)
    if portable == "validation loss":
        names = [name for name in names if kind_of(name) == "validation_loss" and not is_side_loss(name)]
    else:
        names = [name for name in names if not re.search(rf"\b({HELD_OUT}|vs)\b", plain(name))]
    for pattern in _PORTABLE_NAMES.get(portable, ()):
        if found := [name for name in names if re.search(pattern, plain(name))]:
            return found
    return []


def training_losses(points: Mapping[str, NDArray[Any]]) -> list[str]:
    """Return the candidates for the training loss, given where in the log each name has its points.

    Among names that differ only in how the loss is averaged, one with far more points is a step's loss,
    and the others are means over epochs. A name that takes over where the loss ends is a candidate too.
    """
    found = candidates(list(points), None)
    if not found or not len(main_points := points[main := max(found, key=lambda name: len(points[name]))]):
        return found
    end = np.max(main_points)
    are_alike = len({_AVERAGING.sub("", plain(name)).replace(" ", "") for name in found}) == 1

    def is_candidate(name: str) -> bool:
        later = int(np.count_nonzero(points[name] > end)) if name != main else 0
        if name not in found:
            return 1 < later == len(points[name])
        return not are_alike or later > 1 or 1.5 * len(points[name]) >= len(main_points)

    return [name for name in points if candidates([name], None) and is_candidate(name)]


def hints(metric: str | None) -> list[str]:
    """Return words of which a line that holds this metric has at least one, in lower case."""
    if metric is None:
        return []
    portable = _ALIASES.get(plain(metric), plain(metric))
    return [max(portable.split(), key=len, default=metric), *_PORTABLE_HINTS.get(portable, ())]


def is_torchtitan_loss(name: str) -> bool:
    return plain(name).startswith("loss metrics global")


def sampling_in_tracker(metric: str, names: Iterable[str]) -> Sampling | None:
    """Tell from a TensorBoard or W&B log's names whether its loss is one step's or an interval's mean."""
    if plain(metric) in ("lm loss", "lm loss training lm loss", "reduced train loss") or is_torchtitan_loss(
        metric
    ):
        return "single_step"
    from_hugging_face = {"train/epoch", "train/learning_rate"} <= set(names)
    return "interval_mean" if metric == "train/loss" and from_hugging_face else None
