"""Compare the tokens that two jobs trained on in a recorded step, and the weights that the loss gave them."""

import math
from dataclasses import replace

import numpy as np

from twinrun.analysis.recordings.alignment import Aligned
from twinrun.analysis.recordings.facts import BATCH, other_batch
from twinrun.analysis.recordings.tolerance import token_weight_tolerance
from twinrun.analysis.tensors.distance import relative_difference
from twinrun.analysis.tensors.section import Compared
from twinrun.formats.facts import Batch, Digest, is_same_batch
from twinrun.formats.recording import Targets, Tokens
from twinrun.formats.trace import Section

LOSS = "loss"
_PLACES = {-1: "the token before", 0: "the input itself", 1: "the next token", 2: "the token after the next"}
_NEARLY_ALL = 0.9
_ENOUGH_LABELS = 8
_LARGEST_VOCABULARY = 1 << 19
# The recorder's hash of a token, which is part of the stored format.
_HASHES, _HASH_FACTOR, _HASH_OFFSET = 1 << 32, 0x45D9F3B, 4 * 0x9E3779B9


def compare_tokens(aligned: Aligned, step: int) -> Compared | None:
    """Compare by the best that both recordings know. The distance is about how far the gradients would move.

    None if it cannot be told whether the tokens differ, or only their padding.
    """
    section = Section(step, "batch")
    same = Compared(section=section, name=BATCH, distance=0, differs=False, is_bitwise_equal=True)
    old, new = (arm.tokens(step) for arm in aligned.arms)
    ours, theirs = (arm.batch(step) for arm in aligned.arms)
    if not (ours and theirs):
        return _compare_rows(aligned, step)
    is_same = is_same_batch(ours, theirs)
    if not (old and new):
        # What the models were given beside their tokens may still show other labels.
        labels = _compare_rows(aligned, step, "labels") if is_same else None
        if (
            labels
            and labels.differs
            and (inputs := _compare_rows(aligned, step, "inputs"))
            and not inputs.differs
        ):
            return replace(labels, name="labels", cause="labels")
        return None if is_same is None else same if is_same else other_batch(ours, theirs)
    distance = math.inf
    if old.targets and new.targets:
        if old.targets.digest == new.targets.digest:
            # A label may be a class, or the only one of its row, and then says little of what was read.
            return other_batch(ours, theirs) if is_same is False else same
        distance = relative_difference(np.array(old.targets.signs), np.array(new.targets.signs))
    elif old.inputs == new.inputs:
        return other_batch(ours, theirs) if is_same is False else same
    if _differ_in_padding(ours, theirs, old, new):
        is_same = True
    if not is_same and (old.inputs != new.inputs or is_same is False):
        return replace(other_batch(ours, theirs), distance=distance)
    words = ["the same inputs, with other labels"]
    if old.inputs[1] != new.inputs[1]:
        words = [
            f"of the same inputs, {new.inputs[1]:,} are trained on, and {old.inputs[1]:,} in the baseline"
        ]
    places = [label_place(tokens.targets) if tokens.targets else None for tokens in (old, new)]
    for whose, place in zip(("the baseline's", "the candidate's"), places, strict=True):
        words += (
            [f"{whose} label is {_PLACES[place]}"] if place is not None and places[0] != places[1] else []
        )
    return Compared(
        section=section, name="labels", distance=distance, signatures=tuple(words), cause="labels"
    )


def compare_token_weights(aligned: Aligned, step: int) -> Compared | None:
    """Compare each token's share of the loss. A factor that all have in common shows in the gradients."""
    old, new = (tokens.targets if (tokens := arm.tokens(step)) else None for arm in aligned.arms)
    if not (old and new and old.digest == new.digest and old.total_weight and new.total_weight):
        return None
    distance = relative_difference(
        *(np.array(targets.weighted_signs) / targets.total_weight for targets in (old, new))
    )
    tolerance = token_weight_tolerance(aligned.bits)
    ranges = [weight_range(targets, tolerance) for targets in (old, new)]
    return Compared(
        section=Section(step, "forward"),
        name=LOSS,
        distance=distance,
        tolerance=tolerance,
        differs=distance > tolerance,
        is_bitwise_equal=distance == 0,
        signatures=(f"the candidate's loss weights {ranges[1]}, and the baseline's {ranges[0]}",),
        cause="token weights",
    )


def weight_range(targets: Targets, tolerance: float) -> str:
    ratio = targets.greatest_weight / targets.least_weight if targets.least_weight > 0 else math.inf
    return "all tokens equally" if ratio <= 1 + tolerance else f"some tokens {ratio:.3g}x as much as others"


def label_place(targets: Targets) -> int | None:
    """Return how far along the row nearly every label stands among the inputs, if at one distance."""
    for place in (1, 0, 2, -1):
        equal, count = targets.labels_ahead.get(place, (0, 0))
        if count >= _ENOUGH_LABELS and equal >= _NEARLY_ALL * count:
            return place
    return None


def place_in_words(place: int) -> str:
    return _PLACES[place]


def _differ_in_padding(ours: Batch, theirs: Batch, old: Tokens, new: Tokens) -> bool:
    """Tell whether the inputs differ only in copies of one token, and those are not what is trained on."""
    token = _surplus_token(ours.given, theirs.given) if ours.given and theirs.given else None
    return token is not None and token != _surplus_token(old.inputs, new.inputs)


def _surplus_token(old: Digest, new: Digest) -> int | None:
    """Return the token whose copies are all that one digest has more than the other, if there is one."""
    hashes, copies = new[0] - old[0], new[1] - old[1]
    if not copies or hashes % copies or not 0 <= (bits := hashes // copies) < _HASHES:
        return None
    for _ in range(3):
        bits = (bits ^ bits >> 16) * pow(_HASH_FACTOR, -1, _HASHES) % _HASHES
    token = ((bits ^ bits >> 16) - _HASH_OFFSET) % _HASHES
    return token if token < _LARGEST_VOCABULARY else None


def _compare_rows(aligned: Aligned, step: int, only: str | None = None) -> Compared | None:
    """Compare the rows as given, which is all that format 1 knows. Only rows of one length can be."""
    old, new = (arm.recording.rows(step - arm.offset) for arm in aligned.arms)
    compared = None
    for name in (name for name in old if name in new and only in (None, name)):
        # As sets, since all the ranks that share a model are given the same rows.
        expected, read = set(old[name].fingerprints), set(new[name].fingerprints)
        unread, others = len(expected - read), len(read - expected)
        if expected != read and old[name].length != new[name].length:
            return None
        compared = Compared(
            section=Section(step, "batch"),
            name=name,
            distance=math.sqrt((unread + others) / max(len(expected), 1)),
            differs=expected != read,
            is_bitwise_equal=expected == read,
            signatures=(f"of {len(expected)} sequences, {unread} were not read, and {others} others were",),
        )
        if compared.differs:
            break
    return compared
