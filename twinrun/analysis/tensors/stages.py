"""Find the first stage at which two recorded runs differ, and the tensors that do."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from twinrun.analysis.tensors.section import Compared, SectionComparison, TracedArms
from twinrun.analysis.tensors.tolerance import Tolerances
from twinrun.formats.diff import Diff, Finding, LayerSummary, StageSummary
from twinrun.formats.tensor_names import grouped, layer_of, pattern
from twinrun.formats.trace import MASTER, PART, STAGES, Section, Stage, Trace

# Beyond this, reruns lie so far apart that a real fault could pass.
_BLIND_TOLERANCE = 0.25
_MINOR_SHARE = 0.1
_MOST = 0.75


def compare_stages(arms: TracedArms, steps: int, reruns: Iterable[Trace]) -> Diff:
    """Compare two arms. `reruns` is read only while a tensor exceeds its tolerance, which they only widen."""
    trained = [Section(step, stage) for step in range(1, steps + 1) for stage in STAGES[1:]]
    resumed = [Section(step, "state", resumed=True) for step in range(1, steps)]
    tolerances = Tolerances(arms.baseline, arms.facts["qkv_rows"])
    compared = {
        section: list(SectionComparison(arms, section, tolerances))
        for section in [Section(0, "init"), *trained, *filter(arms.candidate.has, resumed)]
    }
    waiting = iter(reruns)
    while (doubtful := _could_be_noise({section: compared[section] for section in trained})) and (
        rerun := next(waiting, None)
    ):
        tolerances.add(rerun, doubtful)
        compared |= {section: list(SectionComparison(arms, section, tolerances)) for section in doubtful}

    by_stage: dict[Stage, list[Compared]] = {stage: [] for stage in STAGES}
    for section, tensors in compared.items():
        by_stage[section.stage] += tensors
    _drop_updates_that_follow_state(by_stage)
    first, passed_over = _first_stage(by_stage)
    named, following = causes(by_stage[first]) if first else ([], [])
    return Diff(
        stage=first,
        findings=[finding for tensor in named for finding in findings(tensor)],
        reruns=tolerances.reruns,
        following=[tensor.name for tensor in following],
        stages=[summary(stage, compared) for stage, compared in by_stage.items()],
        layers=[cell for stage, tensors in by_stage.items() for cell in by_layer(stage, tensors)],
        not_checked=[
            *passed_over,
            *(gap for stage, tensors in by_stage.items() for gap in _blind_spots(stage, tensors)),
            *_unmoved_weights(arms.baseline, trained),
        ],
    )


def _could_be_noise(compared: Mapping[Section, Sequence[Compared]]) -> list[Section]:
    """Return every step of each stage in which a wider tolerance could clear a tensor."""
    stages = {
        section.stage
        for section, tensors in compared.items()
        if any(
            tensor.differs and math.isfinite(tensor.distance) and not tensor.is_only_narrower
            for tensor in tensors
        )
    }
    return [section for section in compared if section.stage in stages - {"batch"}]


def _first_stage(by_stage: Mapping[Stage, Sequence[Compared]]) -> tuple[Stage | None, list[str]]:
    """Find the first stage that differs. A narrow sum of gradients must not hide a larger fault after it."""
    stages = [stage for stage in STAGES if any(tensor.differs for tensor in by_stage[stage])]
    gradients = [tensor for tensor in by_stage["gradient"] if tensor.differs]
    if len(stages) > 1 and stages[0] == "gradient" and all(tensor.is_only_narrower for tensor in gradients):
        names = ", ".join(grouped(dict.fromkeys(tensor.name for tensor in gradients)))
        return stages[1], [f"What it costs that the gradient of {names} is {gradients[0].signatures[0]}."]
    return next(iter(stages), None), []


def _unmoved_weights(baseline: Trace, sections: Sequence[Section]) -> Iterator[str]:
    updates = (baseline.read(section).values() for section in sections if section.stage == "update")
    if not any(piece.values.any() for update in updates for pieces in update for piece in pieces):
        yield "The update, since no weight of the baseline moved. Check its learning rate."


def _drop_updates_that_follow_state(by_stage: dict[Stage, list[Compared]]) -> None:
    """Drop the updates that differ only because the state before them was rounded, or lost in a resume."""
    rounded = {
        tensor.name.removesuffix(f"{PART}{MASTER}")
        for tensor in by_stage["state"]
        if tensor.differs and tensor.is_rounded_to_bf16
    }
    lost = {
        tensor.name.partition(PART)[0]: tensor.section.step
        for tensor in reversed(by_stage["state"])
        if tensor.differs and tensor.section.resumed
    }
    by_stage["update"] = [
        tensor
        for tensor in by_stage["update"]
        if not tensor.differs
        or (
            tensor.name not in rounded
            and tensor.section.step <= lost.get(tensor.name, lost.get("iteration", math.inf))
        )
    ]


def _earliest(compared: Sequence[Compared]) -> list[Compared]:
    """Return each tensor at the first step where it differs as a whole, or failing that in a block."""
    first: dict[str, Compared] = {}
    for tensor in sorted(compared, key=lambda tensor: (tensor.distance <= tensor.tolerance, tensor.section)):
        if tensor.differs:
            first.setdefault(tensor.name, tensor)
    order = {name: index for index, name in enumerate(dict.fromkeys(tensor.name for tensor in compared))}
    return sorted(first.values(), key=lambda tensor: order[tensor.name])


def causes(compared: Sequence[Compared]) -> tuple[list[Compared], list[Compared]]:
    """Split a stage's differing tensors into those to name and those that only follow from them."""
    differing = _earliest(compared)
    stage = differing[0].section.stage
    if stage == "init" and (lone := [tensor for tensor in differing if not tensor.is_in_both]):
        return _with_missing_layers(lone, compared), [tensor for tensor in differing if tensor.is_in_both]
    if stage == "forward":
        return differing[:1], differing[1:]
    if stage == "update":
        return [_with_first_step(tensor, compared) for tensor in differing], []
    following = set(_inherited_gradients(differing, compared)) if stage == "gradient" else set()
    return (
        [tensor for tensor in differing if tensor.name not in following],
        [tensor for tensor in differing if tensor.name in following],
    )


def _with_missing_layers(lone: Sequence[Compared], compared: Sequence[Compared]) -> list[Compared]:
    """Mark each tensor of only one arm that belongs to a layer which the other arm lacks altogether."""
    shared = {layer_of(tensor.name) for tensor in compared if tensor.is_in_both}
    words = "no rank of the other arm has a layer with this number"
    return [
        dataclasses.replace(tensor, signatures=(*tensor.signatures, words))
        if layer_of(tensor.name) not in {*shared, None}
        else tensor
        for tensor in lone
    ]


def _with_first_step(found: Compared, compared: Sequence[Compared]) -> Compared:
    """Add the size at step 1, whose real gradient says how large the difference is in training."""
    first = next(tensor for tensor in compared if tensor.name == found.name)
    if first is found or not first.distance:
        return found
    size = f"{100 * first.distance:.3g} % with the real gradient of step 1, rounding included"
    return dataclasses.replace(found, signatures=(*found.signatures, size))


def _inherited_gradients(differing: list[Compared], compared: Sequence[Compared]) -> Iterator[str]:
    """Name the gradients that only inherit an error, which flows back through the model and thins out."""
    largest = max(tensor.distance for tensor in differing)
    last = max(index for index, tensor in enumerate(differing) if tensor.distance >= _MINOR_SHARE * largest)
    source, names = differing[last], list(dict.fromkeys(tensor.name for tensor in compared))
    has_spread = source.name != names[-1] and last >= _MOST * names.index(source.name)
    for tensor in differing[:last] if math.isfinite(largest) else ():
        is_alike = pattern(tensor.name).rpartition(".")[0] == pattern(source.name).rpartition(".")[0]
        is_weaker = has_spread and tensor.distance < source.distance and not tensor.signatures
        if not is_alike and (is_weaker or tensor.distance < _MINOR_SHARE * largest):
            yield tensor.name


def findings(compared: Compared) -> Iterator[Finding]:
    """Yield a finding for the tensor, and one for each of its blocks that differs."""
    section = compared.section
    parameter, _, part = compared.name.partition(PART)
    signatures = [*compared.signatures, *["after a resume, against an unbroken run"] * section.resumed]
    yield Finding(
        stage=section.stage,
        parameter=parameter,
        block=part or None,
        relative_difference=_finite(compared.distance),
        tolerance=_finite(compared.tolerance),
        step=section.step,
        signature="; ".join(signatures) or None,
        cause=compared.cause,
    )
    for block, distance in compared.blocks.items():
        yield Finding(
            stage=section.stage,
            parameter=parameter,
            block=f"{part} {block}".strip(),
            relative_difference=_finite(distance),
        )


def summary(stage: Stage, compared: Sequence[Compared]) -> StageSummary:
    names = {tensor.name for tensor in compared}
    differing = {tensor.name for tensor in compared if tensor.differs}
    inexact = {tensor.name for tensor in compared if not tensor.is_bitwise_equal}
    passed = [tensor for tensor in compared if tensor.name not in differing and tensor.distance]
    return StageSummary(
        stage=stage,
        tensors=len(names),
        bitwise_equal=len(names - inexact),
        differing=len(differing),
        largest_within_tolerance=_largest(tensor.distance for tensor in passed),
        nearest_to_tolerance=max((tensor.distance / tensor.tolerance for tensor in passed), default=0),
        largest_tolerance=_largest(tensor.tolerance for tensor in passed),
    )


def by_layer(stage: Stage, compared: Sequence[Compared]) -> Iterator[LayerSummary]:
    """Count each layer's equal and differing tensors in one stage."""
    grouped_tensors: dict[str, list[Compared]] = {}
    for tensor in compared:
        outside = "embedding" if tensor.name.startswith("embedding") else "other"
        grouped_tensors.setdefault(layer_of(tensor.name) or outside, []).append(tensor)
    for layer, tensors in grouped_tensors.items():
        counted = summary(stage, tensors)
        yield LayerSummary(stage, layer, counted.tensors, counted.bitwise_equal, counted.differing)


def combined(passes: Sequence[Sequence[StageSummary]]) -> list[StageSummary]:
    """Merge the summaries of several passes: the counts add up, and of each size the largest stands."""
    return [
        StageSummary(
            stage=alike[0].stage,
            tensors=sum(part.tensors for part in alike),
            bitwise_equal=sum(part.bitwise_equal for part in alike),
            differing=sum(part.differing for part in alike),
            largest_within_tolerance=_largest(part.largest_within_tolerance for part in alike),
            nearest_to_tolerance=max(part.nearest_to_tolerance for part in alike),
            largest_tolerance=_largest(part.largest_tolerance for part in alike),
        )
        for alike in zip(*passes, strict=True)
    ]


def _largest(sizes: Iterable[float | None]) -> float | None:
    return _finite(max((math.inf if size is None else size for size in sizes), default=0))


def _smallest_tolerances(compared: Sequence[Compared]) -> dict[str, float]:
    """Return each tensor's smallest tolerance: the least lasting difference that would be found."""
    tolerances: dict[str, float] = {}
    for tensor in compared:
        if not tensor.section.resumed:
            tolerances[tensor.name] = min(tolerances.get(tensor.name, math.inf), tensor.tolerance)
    return tolerances


def _blind_spots(stage: Stage, compared: Sequence[Compared]) -> Iterator[str]:
    inexact = {tensor.name for tensor in compared if not tensor.is_bitwise_equal}
    blind = [
        name
        for name, tolerance in _smallest_tolerances(compared).items()
        if tolerance > _BLIND_TOLERANCE and name in inexact
    ]
    if blind and stage != "init":
        yield f"The {stage} of {', '.join(grouped(blind))}: reruns of the baseline lie too far apart."


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
