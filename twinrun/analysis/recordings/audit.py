"""Find the faults that one recorded job shows by itself, with no baseline."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from twinrun.analysis.recordings.batches import label_place, place_in_words, weight_range
from twinrun.analysis.recordings.recording import Recording
from twinrun.analysis.recordings.replicas import Replicas
from twinrun.analysis.recordings.tolerance import SKETCH_ROUNDING, token_weight_tolerance, typical_size
from twinrun.analysis.tensors.distance import norm
from twinrun.formats.audit import Audit, RuleFinding
from twinrun.formats.recording import Targets
from twinrun.formats.tensor_names import grouped, pattern
from twinrun.wording import plural

# A z-loss, or logits that are capped after the last module, bend the weights by less than this.
_UNEQUAL = 0.05
_NO_GRADIENT_BITS, _FP16_BITS = 52, 10
_ALL_ROUNDING = 1e-3
_SAME_TOTAL = 0.02


@np.errstate(all="ignore")
def audit_recording(recording: Recording) -> Audit:
    return Audit(
        baseline="a sound job",
        candidate=str(recording.folder),
        findings=[finding for rule in _RULES for finding in rule(recording)],
        parameters_compared=len(recording.sketches(recording.steps[0], "gradient")),
        notes=list(_notes(recording)),
        records=[],
        not_checked=list(_gaps(recording)),
    )


def _targets(recording: Recording) -> dict[int, Targets]:
    tokens = {step: recording.tokens(step) for step in recording.steps}
    return {
        step: step_tokens.targets
        for step, step_tokens in tokens.items()
        if step_tokens and step_tokens.targets
    }


def _finding(rule: str, subject: str, expected: str, found: str) -> RuleFinding:
    return RuleFinding(subject, rule, expected, found, [])


def _of_weights(rule: str, names: Sequence[str], expected: str, found: str) -> Iterator[RuleFinding]:
    return (
        RuleFinding(heading, rule, expected, found, members) for heading, members in grouped(names).items()
    )


def _replicas(recording: Recording) -> Iterator[RuleFinding]:
    if apart := Replicas(recording).first_apart():
        first = apart[0]
        what = {"gradient": "gradients", "update": "updates"}.get(first.section.stage, "weights")
        found = f"in the {what} of step {max(first.section.step, 1)}, {', '.join(first.signatures)}"
        yield from _of_weights(
            "replicas", [tensor.name for tensor in apart], "all ranks keep equal copies", found
        )


def _lost_gradients(recording: Recording) -> Iterator[RuleFinding]:
    batches = list(recording.facts.batches.values())
    # The first step may rightly erase a warm-up pass, and a script's own loss scaler one that overflowed.
    erasing = [batch for batch in batches if batch.erased and (batch is not batches[0] or not batch.given)]
    if erasing and (recording.bits != _FP16_BITS or 2 * len(erasing) >= len(batches)):
        found = (
            f"zero_grad erased a backward pass before its step in {len(erasing):,} of "
            f"{plural(len(batches), 'step')}, first in step {erasing[0].step}"
        )
        yield _finding("lost gradients", "zero_grad", "every backward pass counts", found)


def _same_data(recording: Recording) -> Iterator[RuleFinding]:
    batches = [batch for batch in recording.facts.batches.values() if batch.given]
    repeats = [batch.repeats for batch in batches if batch.repeats]
    if not repeats and not recording.is_cut() and not Replicas(recording).first_apart():
        # Ranks that each hold the whole model can only be data-parallel, whatever wraps it.
        repeats = [(0, 1) for batch in batches if batch.is_alike_on_all_ranks]
    if 2 * len(repeats) > len(batches):
        share = f"{len(repeats):,} of {plural(len(batches), 'step')}"
        found = f"ranks {repeats[0][0]} and {repeats[0][1]} read the same in {share}"
        yield _finding("same data", "batch", "data-parallel ranks read other tokens", found)


def _labels(recording: Recording) -> Iterator[RuleFinding]:
    places = {label_place(targets) for targets in _targets(recording).values()} - {None}
    if places and 1 not in places:
        found = f"each label is {place_in_words(places.pop() or 0)}"
        yield _finding("labels", "labels", "each label is the next token", found)


def _token_weights(recording: Recording) -> Iterator[RuleFinding]:
    tolerance = _UNEQUAL + token_weight_tolerance(recording.bits)
    # A warm-up pass that the script discards by hand counts in the first step.
    steps = list(_targets(recording).items())
    for step, targets in steps[len(steps) > 1 and steps[0][0] == 1 :]:
        if targets.greatest_weight > (1 + tolerance) * targets.least_weight:
            found = f"in step {step} it weights {weight_range(targets, tolerance)}, as a mean of means does"
            yield _finding("token weights", "loss", "the loss weights all tokens equally", found)
            return


def _no_gradient(recording: Recording) -> Iterator[RuleFinding]:
    steps = [recording.sketches(step, "gradient") for step in recording.steps]
    reached = {name for gradients in steps for name, gradient in gradients.items() if gradient.numbers.any()}
    last = recording.sketches(recording.steps[-1], "weights")
    # A weight that is still zero, such as LoRA's second matrix, lets no gradient through to those before it.
    is_blocked = any(not last[name].numbers.any() for name in reached & last.keys())
    routed = {pattern(name) for name in reached if "expert" in name}
    names = [
        name
        for name, gradient in steps[-1].items()
        if name not in reached
        and pattern(name) not in routed
        and (gradient.place.bits == _NO_GRADIENT_BITS or not is_blocked)
    ]
    # Gradients that were all erased are stated once, as that.
    if reached or not any(_lost_gradients(recording)):
        found = f"it got none in {plural(len(steps), 'recorded step')}"
        yield from _of_weights("no gradient", names, "a weight of the optimizer gets a gradient", found)


def _no_update(recording: Recording) -> Iterator[RuleFinding]:
    steps, expected = recording.steps, "a weight that is not frozen moves"
    moved = {
        name
        for step in steps
        for name, sketch in recording.sketches(step, "update").items()
        if sketch.numbers.any()
    }
    weights, gradients = (recording.sketches(steps[-1], kind) for kind in ("weights", "gradient"))
    typical = typical_size(gradients)
    rates: dict[str, float] = {}
    idle: set[str] = set()
    for group in recording.facts.groups.values():
        step_rates = (
            group.settings.get(step + recording.facts.resumed_at, {}).get("lr", 0) for step in steps
        )
        rates |= dict.fromkeys(group.members, max(step_rates))
        idle |= (
            set() if any(settings.get("lr", 1) for settings in group.settings.values()) else {*group.members}
        )
    stuck = []
    for name in (name for name in gradients if name in weights and name not in moved):
        size, gradient = (
            norm(sketches[name].parts[None]) / math.sqrt(sketches[name].values or 1)
            for sketches in (weights, gradients)
        )
        # The first steps of a warm-up may be too short for a sketch to show.
        length = rates.get(name, 0) * (gradient if recording.optimizers == {"SGD"} else 1)
        if gradient > _ALL_ROUNDING * typical and (
            length > SKETCH_ROUNDING * size or (name in idle and recording.facts.steps > 1)
        ):
            stuck.append(name)
    for names, reason in (
        ([name for name in stuck if name in idle], "its learning rate is always 0"),
        (
            [name for name in stuck if name not in idle],
            "it has a gradient, and its updates are lost, as to rounding",
        ),
    ):
        yield from _of_weights("no update", names, expected, reason)
    first, last = (recording.sketches(step, "unstepped") for step in (steps[0], steps[-1]))
    stepped = {name for group in recording.facts.groups.values() for name in group.members}
    left = [
        name
        for name in first
        if name in last and name not in stepped and np.array_equal(first[name].numbers, last[name].numbers)
    ]
    yield from _of_weights("no update", left if len(steps) > 1 else [], expected, "no optimizer steps on it")


_RULES: tuple[Callable[[Recording], Iterator[RuleFinding]], ...] = (
    _replicas,
    _lost_gradients,
    _same_data,
    _labels,
    _token_weights,
    _no_gradient,
    _no_update,
)


def _notes(recording: Recording) -> Iterator[str]:
    totals = [targets.total_weight for targets in _targets(recording).values()]
    # A loss scale, and the ranks' sum, would multiply the total too.
    if (
        totals
        and recording.header.ranks == 1
        and recording.bits != _FP16_BITS
        and abs(totals[0] - 1) > _SAME_TOTAL
    ):
        yield f"The tokens' weights in a step add up to {totals[0]:.3g}. Those of a mean add up to 1."


def _gaps(recording: Recording) -> Iterator[str]:
    if recording.unplaced:
        yield f"Whether each weight gets a gradient and moves: {recording.unplaced}."
    if not recording.facts.steps:
        yield "Lost gradients, and what each rank reads, which format 1 does not hold."
    if not _targets(recording):
        yield "Labels and token weights: no module's logits were seen to go into a cross-entropy."
    yield "All that takes a baseline to tell. `twinrun diff --records` compares two jobs."
