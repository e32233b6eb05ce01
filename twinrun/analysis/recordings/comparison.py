"""Find the first stage at which two recordings differ, and the tensors that do."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from twinrun.analysis.recordings.batches import compare_batches
from twinrun.analysis.recordings.recording import Recording
from twinrun.analysis.recordings.steps import Steps
from twinrun.analysis.tensors.section import Compared
from twinrun.analysis.tensors.stages import by_layer, causes, findings, summary
from twinrun.errors import InputError
from twinrun.formats.diff import Diff
from twinrun.formats.tensor_names import grouped
from twinrun.formats.trace import STAGES
from twinrun.wording import plural

_BLIND_TOLERANCE = 0.25
_PRECISIONS = {52: "fp64", 23: "fp32", 10: "fp16 or TF32", 7: "bf16", 3: "fp8"}


@np.errstate(all="ignore")
def compare_recordings(baseline: Recording, candidate: Recording, reruns: Sequence[Recording]) -> Diff:
    count = min(baseline.steps, candidate.steps)
    gaps = list(_short(baseline, candidate))
    noisy = [each for each in reruns if _shows_noise(baseline, each, count, gaps)]
    steps = Steps(baseline, candidate, noisy)
    compared: list[Compared] = []
    for step in range(1, count + 1):
        # An error spreads to every tensor, so the steps after it say nothing more, except of the data.
        is_clean = not any(each.differs for each in compared)
        compared += steps.weights(step) if is_clean else []
        trained = [*steps.gradients(step), *steps.updates(step)] if is_clean else []
        for batch, is_certain in compare_batches(baseline, candidate, step):
            if not batch.differs or is_certain or _suggest_other_data(trained):
                compared.append(batch)
            elif is_clean:
                gaps.append(f"The batch's {batch.name}, which the two models are given in different forms.")
        compared += trained

    first = next((each.section for each in compared if each.differs), None)
    named, following = causes([each for each in compared if each.section == first]) if first else ([], [])
    by_stage = {stage: [each for each in compared if each.section.stage == stage] for stage in STAGES}
    return Diff(
        baseline=str(baseline.folder),
        candidate=str(candidate.folder),
        stage=first.stage if first else None,
        findings=[finding for each in named for finding in findings(each)],
        following=[each.name for each in following],
        stages=[summary(stage, tensors) for stage, tensors in by_stage.items() if tensors],
        layers=[cell for stage, tensors in by_stage.items() for cell in by_layer(stage, tensors)],
        reruns=len(noisy),
        method=_method(count, len(noisy), min(baseline.bits, candidate.bits)),
        not_checked=list(dict.fromkeys([*gaps, *_gaps(steps, compared, is_clean=first is None)])),
    )


def _suggest_other_data(compared: Sequence[Compared]) -> bool:
    """Other data turns nearly every gradient, and does not just scale it."""
    turned = [
        each.differs and not any("direction" in words for words in each.signatures)
        for each in compared
        if each.section.stage == "gradient"
    ]
    return 2 * sum(turned) > len(turned)


def _method(steps: int, reruns: int, bits: int) -> str:
    source = (
        f"from {plural(reruns, 'rerun')}"
        if reruns
        else f"from the precision, {_PRECISIONS.get(bits, f'{bits} bits')}, since there are no nudged reruns"
    )
    return (
        f"Sketches of {plural(steps, 'step')}: sizes are estimates, and equality is that of the sketches. "
        f"Tolerances come {source}."
    )


def _short(baseline: Recording, candidate: Recording) -> Iterator[str]:
    shorter = min(baseline, candidate, key=lambda each: each.steps)
    if shorter.steps < max(baseline.header.steps, candidate.header.steps):
        yield f"The steps after step {shorter.steps}, where {shorter.folder} ends."


def _shows_noise(baseline: Recording, rerun: Recording, count: int, gaps: list[str]) -> bool:
    """Refuses a run that differs by more than a nudge, which would widen the tolerances past any fault."""
    steps = Steps(baseline, rerun, ())
    batches = (each for step in range(1, count + 1) for each in compare_batches(baseline, rerun, step))
    if rerun.steps < count:
        reason = f"it has {plural(rerun.steps, 'step')}, and {count} are compared"
    elif any(each.differs for each in steps.weights(1)):
        reason = "it starts from other weights"
    elif any(each.differs and is_certain for each, is_certain in batches):
        reason = "it reads other data"
    elif rerun.header.nudge and rerun.nudged_bits > rerun.bits:
        gaps.append(f"The noise of {rerun.folder}: its nudge was finer than the model's own rounding.")
        return False
    elif all(each.is_bitwise_equal for each in steps.gradients(1)):
        gaps.append(f"The noise of {rerun.folder}: it repeats the baseline exactly. Record it with --nudge.")
        return False
    else:
        return True
    raise InputError(
        f"{rerun.folder} is not a rerun of {baseline.folder}: {reason}. Record the baseline's command again, "
        "with --nudge."
    )


def _gaps(steps: Steps, compared: Sequence[Compared], *, is_clean: bool) -> Iterator[str]:
    if not any(each.section.stage == "batch" for each in compared):
        yield "The batch: the recordings have no input of the model in common."
    if is_clean and not steps.has_moved:
        yield "The update, since no weight of the baseline moved. Check its rate, or record more steps."
    for stage in ("gradient", "update") if is_clean else ():
        if blind := _blind(each for each in compared if each.section.stage == stage):
            yield f"The {stage} of {_listed(blind)}: rounding alone may move it by over a quarter."
    if steps.disagree_in_both:
        yield (
            f"All but the first rank's copy of {_listed(steps.disagree_in_both)}. The copies disagree in "
            "both recordings: they are not kept in step, or are shards that the recorder cannot place."
        )
    if steps.unmatched:
        yield f"{_listed(steps.unmatched)}, at the steps where only one recording has them."
    yield "The forward pass, whose faults show as gradients that differ."
    yield "Frozen weights, buffers and the optimizer's state."


def _blind(compared: Iterable[Compared]) -> list[str]:
    sharpest: dict[str, float] = {}
    inexact = set()
    for each in compared:
        sharpest[each.name] = min(sharpest.get(each.name, math.inf), 0 if each.differs else each.tolerance)
        inexact |= set() if each.is_bitwise_equal else {each.name}
    return [name for name in inexact if sharpest[name] > _BLIND_TOLERANCE]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(grouped(sorted(names)))
