"""Put two recordings into the same numbers for their steps, and the same names for their weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from twinrun.analysis.recordings.names import Match, match_weights, renamed
from twinrun.analysis.recordings.recording import Activation, Recording
from twinrun.analysis.recordings.tolerance import SKETCH_ROUNDING, Sketches
from twinrun.analysis.tensors.distance import norm, ratio_of_norms
from twinrun.formats.facts import Batch, is_same_batch
from twinrun.formats.recording import Kind, Tokens

_AS_NEAR = 4


@dataclass(frozen=True)
class Arm:
    """A recording, read by the baseline's steps and the candidate's names."""

    recording: Recording
    size: int
    offset: int = 0
    matches: Sequence[Match] = ()
    is_candidate: bool = False

    @property
    def role(self) -> str:
        return "the candidate" if self.is_candidate else "the baseline"

    def sketches(self, step: int, kind: Kind) -> Sketches:
        recorded = self.recording.sketches(step - self.offset, kind)
        cut = {name: sketch.cut_to(self.size) for name, sketch in recorded.items()}
        return renamed(cut, self.matches, is_candidate=self.is_candidate)

    def batch(self, step: int) -> Batch | None:
        return self.recording.batch(step - self.offset)

    def tokens(self, step: int) -> Tokens | None:
        return self.recording.tokens(step - self.offset)

    def activations(self, step: int) -> list[Activation]:
        return self.recording.activations(step - self.offset)

    def skipped_before(self, step: int) -> int:
        return self.recording.iteration(step - self.offset) - (step - self.offset)


@dataclass(frozen=True)
class Aligned:
    baseline: Arm
    candidate: Arm
    steps: list[int]
    """Those that both have recorded."""

    @property
    def arms(self) -> tuple[Arm, Arm]:
        return self.baseline, self.candidate

    @property
    def bits(self) -> int:
        return min(arm.recording.bits for arm in self.arms)


def align(baseline: Recording, candidate: Recording, size: int) -> Aligned:
    offset = _offset(baseline, candidate, size)
    steps = _common_steps(baseline, candidate, offset)
    arms = Arm(baseline, size), Arm(candidate, size, offset)
    matches: list[Match] = []
    if (
        steps
        and (weights := [arm.sketches(steps[0], "weights") for arm in arms])[0].keys() != weights[1].keys()
    ):
        orders = [
            {activation.of.module: index for index, activation in enumerate(arm.activations(steps[0]))}
            for arm in arms
        ]
        matches = match_weights(
            weights[0], weights[1], orders, [arm.sketches(steps[0], "gradient") for arm in arms]
        )
    return Aligned(Arm(baseline, size, 0, matches), Arm(candidate, size, offset, matches, True), steps)


def _common_steps(baseline: Recording, candidate: Recording, offset: int) -> list[int]:
    return [step for step in baseline.steps if step - offset in candidate.steps]


def _offset(baseline: Recording, candidate: Recording, size: int) -> int:
    """Find how many steps the candidate had behind it when it began, less those that the baseline had.

    Equal weights say so best. A rate of zero leaves them equal for several steps, and the optimizers'
    own counts then decide. Those also say it where the steps in common were not recorded.
    """
    taken = [_steps_before(recording) for recording in (baseline, candidate)]
    counted = 0 if taken[0] is None or taken[1] is None else taken[1] - taken[0]
    offsets = {step - candidate.steps[0] for step in baseline.steps}
    offsets |= {baseline.steps[0] - step for step in candidate.steps}
    if counted == 0 and 0 in offsets and _distance(baseline, candidate, 0, size) <= SKETCH_ROUNDING:
        if _reads_alike(baseline, candidate, 0):
            return 0
        # A script may warm up with whole steps, and then put back the weights and the optimizer's state.
        restarts = (
            offset for offset in sorted(offsets, key=abs) if _starts_again(baseline, candidate, offset, size)
        )
        return next(restarts, 0)
    distances = {offset: _distance(baseline, candidate, offset, size) for offset in offsets}
    nearest = min(distances.values())
    if nearest > SKETCH_ROUNDING and counted not in offsets and (counted or not math.isfinite(nearest)):
        return counted
    near = [
        offset for offset in offsets if distances[offset] <= _AS_NEAR * nearest + SKETCH_ROUNDING / _AS_NEAR
    ]
    if nearest > SKETCH_ROUNDING and len(near) > 1 and counted not in offsets:
        return counted
    best = min(near, key=lambda offset: (offset != counted, abs(offset)))
    # A resume that lost its weights has those of the first step again.
    if (
        counted in offsets
        and _reads_alike(baseline, candidate, counted)
        and not _reads_alike(baseline, candidate, best)
    ):
        return counted
    return best


def _reads_alike(baseline: Recording, candidate: Recording, offset: int) -> bool:
    step = _common_steps(baseline, candidate, offset)[0]
    old, new = baseline.batch(step), candidate.batch(step - offset)
    return bool(old and new and is_same_batch(old, new))


def _starts_again(baseline: Recording, candidate: Recording, offset: int, size: int) -> bool:
    step = _common_steps(baseline, candidate, offset)[0]
    return (
        _reads_alike(baseline, candidate, offset)
        and baseline.facts.counts.get(step) == candidate.facts.counts.get(step - offset)
        and _distance(baseline, candidate, offset, size) <= SKETCH_ROUNDING
    )


def _steps_before(recording: Recording) -> int | None:
    first = recording.facts.resumed_at + 1
    count = recording.facts.counts.get(first)
    return recording.facts.resumed_at or None if count is None else count - 1


def _distance(baseline: Recording, candidate: Recording, offset: int, size: int) -> float:
    step = _common_steps(baseline, candidate, offset)[0]
    old, new = (
        Arm(baseline, size).sketches(step, "weights"),
        Arm(candidate, size, offset).sketches(step, "weights"),
    )
    shared = [name for name in old if name in new and old[name].place.shape == new[name].place.shape]
    apart = math.hypot(*(norm(old[name].parts[None] - new[name].parts[None]) for name in shared))
    return (
        ratio_of_norms(apart, math.hypot(*(norm(old[name].parts[None]) for name in shared)))
        if shared
        else math.inf
    )
