"""Find the first stage at which two recorded runs differ, and the tensors that do."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from twinrun.analysis.tensors.section import Arms, Compared, SectionComparison
from twinrun.analysis.tensors.tolerance import Tolerances
from twinrun.formats.diff import Diff, Finding, LayerSummary, StageSummary
from twinrun.formats.tensor_names import grouped, layer_of, pattern
from twinrun.formats.trace import MASTER, PART, STAGES, Section, Stage, Trace

# Beyond this, reruns lie so far apart that a real fault could pass.
_BLIND_TOLERANCE = 0.25
_MINOR_SHARE = 0.1
_MOST = 0.75


def compare_stages(arms: Arms, steps: int, reruns: Iterable[Trace]) -> Diff:
    """`reruns` is read only while some tensor exceeds its tolerance, since a rerun can only widen it."""
    trained = [Section(step, stage) for step in range(1, steps + 1) for stage in STAGES[1:]]
    resumed = [Section(step, "state", resumed=True) for step in range(1, steps)]
    tolerances = Tolerances(arms.baseline, arms.facts["qkv_rows"])
    compared = {
        section: list(SectionComparison(arms, section, tolerances))
        for section in [Section(0, "init"), *trained, *filter(arms.candidate.has, resumed)]
    }
    waiting = iter(reruns)
    while (doubtful := _doubtful({each: compared[each] for each in trained})) and (
        rerun := next(waiting, None)
    ):
        tolerances.add(rerun, doubtful)
        compared |= {section: list(SectionComparison(arms, section, tolerances)) for section in doubtful}

    by_stage: dict[Stage, list[Compared]] = {stage: [] for stage in STAGES}
    for section, tensors in compared.items():
        by_stage[section.stage] += tensors
    _blame_state(by_stage)
    first, passed_over = _first_stage(by_stage)
    named, following = causes(by_stage[first]) if first else ([], [])
    return Diff(
        stage=first,
        findings=[finding for each in named for finding in findings(each)],
        reruns=tolerances.reruns,
        following=[each.name for each in following],
        stages=[summary(stage, compared) for stage, compared in by_stage.items()],
        layers=[cell for stage, tensors in by_stage.items() for cell in by_layer(stage, tensors)],
        not_checked=[
            *passed_over,
            *(gap for stage, tensors in by_stage.items() for gap in _blind_spots(stage, tensors)),
            *_standstill(arms.baseline, trained),
        ],
    )


def _doubtful(compared: Mapping[Section, Sequence[Compared]]) -> list[Section]:
    """Every step of each stage in which a wider tolerance could clear a tensor."""
    stages = {
        section.stage
        for section, tensors in compared.items()
        if any(
            each.differs and math.isfinite(each.distance) and not each.is_only_narrower for each in tensors
        )
    }
    return [section for section in compared if section.stage in stages - {"batch"}]


def _first_stage(by_stage: Mapping[Stage, Sequence[Compared]]) -> tuple[Stage | None, list[str]]:
    """A narrow sum of gradients must not hide a larger fault after it. It is then only mentioned."""
    stages = [stage for stage in STAGES if any(each.differs for each in by_stage[stage])]
    gradients = [each for each in by_stage["gradient"] if each.differs]
    if len(stages) > 1 and stages[0] == "gradient" and all(each.is_only_narrower for each in gradients):
        names = ", ".join(grouped(dict.fromkeys(each.name for each in gradients)))
        return stages[1], [f"What it costs that the gradient of {names} is {gradients[0].signatures[0]}."]
    return next(iter(stages), None), []


def _standstill(baseline: Trace, sections: Sequence[Section]) -> Iterator[str]:
    updates = (baseline.read(section).values() for section in sections if section.stage == "update")
    if not any(piece.values.any() for update in updates for pieces in update for piece in pieces):
        yield "The update, since no weight of the baseline moved. Check its learning rate."


def _blame_state(by_stage: dict[Stage, list[Compared]]) -> None:
    """A fault in what is kept between steps would otherwise be taken for one of the update after it."""
    rounded = {
        each.name.removesuffix(f"{PART}{MASTER}")
        for each in by_stage["state"]
        if each.differs and each.is_rounded_to_bf16
    }
    lost = {
        each.name.partition(PART)[0]: each.section.step
        for each in reversed(by_stage["state"])
        if each.differs and each.section.resumed
    }
    by_stage["update"] = [
        each
        for each in by_stage["update"]
        if not each.differs
        or (
            each.name not in rounded
            and each.section.step <= lost.get(each.name, lost.get("iteration", math.inf))
        )
    ]


def _earliest(compared: Sequence[Compared]) -> list[Compared]:
    """Each tensor that differs, at the first step where it does as a whole, or failing that in a block."""
    first: dict[str, Compared] = {}
    for each in sorted(compared, key=lambda each: (each.distance <= each.tolerance, each.section)):
        if each.differs:
            first.setdefault(each.name, each)
    order = {name: index for index, name in enumerate(dict.fromkeys(each.name for each in compared))}
    return sorted(first.values(), key=lambda each: order[each.name])


def causes(compared: Sequence[Compared]) -> tuple[list[Compared], list[Compared]]:
    """Split a stage's differing tensors into those to name and those that only follow from them."""
    differing = _earliest(compared)
    stage = differing[0].section.stage
    if stage == "init" and (lone := [each for each in differing if not each.is_in_both]):
        return _with_missing_layers(lone, compared), [each for each in differing if each.is_in_both]
    if stage == "forward":
        return differing[:1], differing[1:]
    if stage == "update":
        return [_with_first_step(each, compared) for each in differing], []
    following = set(_downstream(differing, compared)) if stage == "gradient" else set()
    return (
        [each for each in differing if each.name not in following],
        [each for each in differing if each.name in following],
    )


def _with_missing_layers(lone: Sequence[Compared], compared: Sequence[Compared]) -> list[Compared]:
    """Of tensors that only one arm has, say which belong to a layer that the other arm lacks altogether."""
    shared = {layer_of(each.name) for each in compared if each.is_in_both}
    words = "no rank of the other arm has a layer with this number"
    return [
        dataclasses.replace(each, signatures=(*each.signatures, words))
        if layer_of(each.name) not in {*shared, None}
        else each
        for each in lone
    ]


def _with_first_step(found: Compared, compared: Sequence[Compared]) -> Compared:
    """A random gradient proves a difference best, but only the real one says how large it is in training."""
    first = next(each for each in compared if each.name == found.name)
    if first is found or not first.distance:
        return found
    size = f"{100 * first.distance:.3g} % with the real gradient of step 1, rounding included"
    return dataclasses.replace(found, signatures=(*found.signatures, size))


def _downstream(differing: list[Compared], compared: Sequence[Compared]) -> Iterator[str]:
    """A wrong gradient flows back into all that comes before it in the model, and thins out as it goes."""
    largest = max(each.distance for each in differing)
    last = max(index for index, each in enumerate(differing) if each.distance >= _MINOR_SHARE * largest)
    source, names = differing[last], list(dict.fromkeys(each.name for each in compared))
    has_spread = source.name != names[-1] and last >= _MOST * names.index(source.name)
    for each in differing[:last] if math.isfinite(largest) else ():
        is_alike = pattern(each.name).rpartition(".")[0] == pattern(source.name).rpartition(".")[0]
        is_weaker = has_spread and each.distance < source.distance and not each.signatures
        if not is_alike and (is_weaker or each.distance < _MINOR_SHARE * largest):
            yield each.name


def findings(compared: Compared) -> Iterator[Finding]:
    """One for the tensor, with the details, and one for each of its blocks that differs."""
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
    names = {each.name for each in compared}
    differing = {each.name for each in compared if each.differs}
    inexact = {each.name for each in compared if not each.is_bitwise_equal}
    passed = [each for each in compared if each.name not in differing and each.distance]
    return StageSummary(
        stage=stage,
        tensors=len(names),
        bitwise_equal=len(names - inexact),
        differing=len(differing),
        largest_within_tolerance=_largest(each.distance for each in passed),
        nearest_to_tolerance=max((each.distance / each.tolerance for each in passed), default=0),
        largest_tolerance=_largest(each.tolerance for each in passed),
    )


def by_layer(stage: Stage, compared: Sequence[Compared]) -> Iterator[LayerSummary]:
    grouped_tensors: dict[str, list[Compared]] = {}
    for each in compared:
        outside = "embedding" if each.name.startswith("embedding") else "other"
        grouped_tensors.setdefault(layer_of(each.name) or outside, []).append(each)
    for layer, tensors in grouped_tensors.items():
        counted = summary(stage, tensors)
        yield LayerSummary(stage, layer, counted.tensors, counted.bitwise_equal, counted.differing)


def combined(passes: Sequence[Sequence[StageSummary]]) -> list[StageSummary]:
    """The summaries of several passes as one: the counts add up, and of each size the largest stands."""
    return [
        StageSummary(
            stage=alike[0].stage,
            tensors=sum(each.tensors for each in alike),
            bitwise_equal=sum(each.bitwise_equal for each in alike),
            differing=sum(each.differing for each in alike),
            largest_within_tolerance=_largest(each.largest_within_tolerance for each in alike),
            nearest_to_tolerance=max(each.nearest_to_tolerance for each in alike),
            largest_tolerance=_largest(each.largest_tolerance for each in alike),
        )
        for alike in zip(*passes, strict=True)
    ]


def _largest(sizes: Iterable[float | None]) -> float | None:
    return _finite(max((math.inf if size is None else size for size in sizes), default=0))


def _sharpest(compared: Sequence[Compared]) -> dict[str, float]:
    """Each tensor's smallest tolerance in any step: the least lasting difference that would be found."""
    tolerances: dict[str, float] = {}
    for each in compared:
        if not each.section.resumed:
            tolerances[each.name] = min(tolerances.get(each.name, math.inf), each.tolerance)
    return tolerances


def _blind_spots(stage: Stage, compared: Sequence[Compared]) -> Iterator[str]:
    inexact = {each.name for each in compared if not each.is_bitwise_equal}
    blind = [
        name
        for name, tolerance in _sharpest(compared).items()
        if tolerance > _BLIND_TOLERANCE and name in inexact
    ]
    if blind and stage != "init":
        yield f"The {stage} of {', '.join(grouped(blind))}: reruns of the baseline lie too far apart."


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
