"""Find where two recordings first differ, and what made them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from twinrun.analysis.recordings.alignment import Aligned, Arm, align
from twinrun.analysis.recordings.batches import compare_tokens
from twinrun.analysis.recordings.causes import StepComparison, by_excess, ranked, stated_once
from twinrun.analysis.recordings.facts import compare_facts, in_order
from twinrun.analysis.recordings.recording import Recording
from twinrun.analysis.recordings.replicas import Replicas
from twinrun.analysis.recordings.tensors import BLIND_TOLERANCE, DTYPES, TensorComparison
from twinrun.analysis.recordings.tolerance import SENSITIVITY
from twinrun.analysis.tensors.distance import relative_difference
from twinrun.analysis.tensors.section import LEAST_TOLERANCE, Compared
from twinrun.analysis.tensors.stages import by_layer, findings, summary
from twinrun.errors import InputError
from twinrun.formats.diff import Diff
from twinrun.formats.tensor_names import grouped
from twinrun.formats.trace import PART, STAGES, Section
from twinrun.wording import plural

_PRECISIONS = {**DTYPES, 10: "fp16 or TF32"}


@np.errstate(all="ignore")
def compare_recordings(baseline: Recording, candidate: Recording, reruns: Sequence[Recording]) -> Diff:
    """Compare two recordings. `reruns` are nudged ones of the baseline's command, for the tolerances."""
    size = min(recording.header.size for recording in (baseline, candidate, *reruns))
    return _Comparison(align(baseline, candidate, size), reruns).result()


def could_be_rounding(diff: Diff) -> bool:
    """Tell whether tolerances from nudged reruns could clear the first finding."""
    first = diff.findings[0] if diff.findings else None
    if not first or first.stage in ("init", "batch") or first.cause not in (None, "loss scale"):
        return False
    return bool(first.tolerance) and first.relative_difference is not None


class _Comparison:
    def __init__(self, aligned: Aligned, reruns: Sequence[Recording]) -> None:
        self._aligned = aligned
        self._gaps: list[str] = []
        self._missing: list[str] = []
        """The gaps that leave a result without findings no answer."""
        self._reruns = [arm for rerun in reruns if (arm := self._as_noise(rerun))]
        self._tensors = TensorComparison(aligned, self._reruns)
        self._replicas = [
            Replicas(arm.recording, "" if arm.is_candidate else "the baseline's ", arm.offset)
            for arm in reversed(aligned.arms)
        ]
        self._facts_steps = 0
        self._compared: list[Compared] = []
        self._steps: dict[int, StepComparison] = {}

    def result(self) -> Diff:
        recorded = self._recorded_findings()
        apart = [replicas.first_apart() for replicas in self._replicas]
        groups = [
            *(stated_once(tensors, "tensor") for tensors in apart),
            *([difference] for difference in self._differing_facts(recorded)),
            recorded,
        ]
        groups = sorted(filter(None, groups), key=lambda group: _precedence(group[0]))
        # After the first cause every tensor differs. Settings and replicas do not follow from it.
        named = [
            tensor
            for group in groups
            if group is groups[0] or _is_independent(group[0], groups[0][0])
            for tensor in group
        ]
        by_stage = {
            stage: [tensor for tensor in self._compared if tensor.section.stage == stage] for stage in STAGES
        }
        if named and not any(tensor.differs for tensor in by_stage[named[0].section.stage]):
            by_stage[named[0].section.stage].append(named[0])
        self._note_gaps(is_clean=not named)
        baseline, candidate = (arm.recording for arm in self._aligned.arms)
        return Diff(
            baseline=str(baseline.folder),
            candidate=str(candidate.folder),
            stage=named[0].section.stage if named else None,
            findings=[finding for tensor in named for finding in findings(tensor)],
            following=self._following(named, [tensor for tensors in apart for tensor in tensors]),
            stages=[summary(stage, tensors) for stage, tensors in by_stage.items() if tensors],
            layers=[cell for stage, tensors in by_stage.items() for cell in by_layer(stage, tensors)],
            reruns=len(self._reruns),
            method=self._method(),
            not_checked=list(dict.fromkeys([*self._missing, *self._gaps])),
            incomplete=self._missing[0] if self._missing and not named else None,
        )

    def _recorded_findings(self) -> list[Compared]:
        """Compare step after step until something differs, since an error then spreads to every tensor."""
        aligned, previous = self._aligned, None
        lone = self._lone_weights() if aligned.steps else []
        for step in aligned.steps:
            if not self._skipped_alike(step):
                break
            weights = self._tensors.weights(step)
            if previous not in (None, step - 1) and SENSITIVITY * self._tensors.drift > BLIND_TOLERANCE:
                self._gaps.append(
                    f"Step {step}, after the warm-up: rounding has carried the weights too far apart."
                )
                break
            self._compared += weights
            differing = [tensor for tensor in weights if tensor.differs]
            if found := [tensor for tensor in lone if tensor.is_in_both] or differing:
                return (
                    ranked(found)
                    if found is differing and 2 * len(found) <= len(weights)
                    else stated_once(found, "weight")
                )
            unreduced = {
                name for replicas in self._replicas for name in replicas.reduced_late(step - replicas.offset)
            }
            if unreduced:
                self._gaps.append(f"The gradient of {_listed(unreduced)}, which only the optimizer reduces.")
            self._steps[step] = compared = StepComparison(aligned, self._tensors, step, unreduced)
            self._compared += compared.compared()
            if found := compared.findings():
                is_explained = lone and (compared.backward_findings or lone[0].cause)
                return stated_once(lone, "weight") if is_explained else found
            previous = step
        if lone and lone[0].cause:
            # No later step bore out that the other job leaves it untrained.
            raise _different_models(lone[0].name, aligned.arms, aligned.steps[0])
        if lone:
            self._missing.append(
                f"{_listed(tensor.name for tensor in lone)}, whose values no weight of the other job has."
            )
        return []

    def _skipped_alike(self, step: int) -> bool:
        """Tell whether both jobs have come to the same batch. A step that overflowed has used one up."""
        old, new = (arm.skipped_before(step) for arm in self._aligned.arms)
        first = self._aligned.steps[0]
        if self._aligned.candidate.offset:
            old, new = (arm.skipped_before(step) - arm.skipped_before(first) for arm in self._aligned.arms)
        if old != new:
            (self._gaps if self._tensors.has_moved else self._missing).append(
                f"Step {step} and on: overflows made the baseline skip {plural(old, 'step')}, and the "
                f"candidate {new}, so their batches differ. Lower the first loss scale."
            )
        return old == new

    def _lone_weights(self) -> list[Compared]:
        """Explain the weights that only one job trains, or refuse. `is_in_both` marks a sure fault."""
        step, arms = self._aligned.steps[0], self._aligned.arms
        sides = [arm.sketches(step, "weights") for arm in arms]
        if not all(sides):
            return []
        lone, unexplained = [], set()
        for arm, other, ours, theirs in zip(arms, arms[::-1], sides, sides[::-1], strict=True):
            for name, sketch in ours.items():
                if name in theirs and theirs[name].place.shape != sketch.place.shape:
                    raise _different_models(name, arms, step)
                if name in theirs:
                    continue
                found = Compared(section=Section(0, "init"), name=name, distance=math.inf)
                is_matrix = len(sketch.place.shape) > 1 and sketch.numbers.any()
                twins = (
                    twin
                    for twin in ours.keys() & theirs.keys()
                    if is_matrix
                    and ours[twin].place.shape == sketch.place.shape
                    and relative_difference(ours[twin].parts[None], sketch.parts[None]) < LEAST_TOLERANCE
                )
                if name in other.sketches(step, "frozen"):
                    words = f"it is frozen in {other.role}"
                    found = replace(
                        found, section=Section(step, "gradient"), signatures=(words,), cause="no gradient"
                    )
                elif name in other.sketches(step, "unstepped"):
                    words = f"no optimizer of {other.role} steps on it"
                    found = replace(found, section=Section(step, "update"), signatures=(words,))
                elif twin := next(twins, None):
                    found = replace(
                        found, signatures=(f"it is tied to {twin} in {other.role}, and a copy in {arm.role}",)
                    )
                else:
                    unexplained.add(arm.role)
                    found = replace(
                        found, signatures=(f"no weight of {other.role} has its values",), is_in_both=False
                    )
                lone.append(found)
        if len(unexplained) == 1:
            extra = [tensor for tensor in lone if not tensor.is_in_both]
            if not (untrained := self._trained_in_one(extra)):
                raise _different_models(extra[0].name, arms, step)
            return [tensor for tensor in lone if tensor.is_in_both] or untrained
        return lone

    def _trained_in_one(self, extra: Sequence[Compared]) -> list[Compared]:
        """Explain weights that one job lacks. If its gradients agree, it has their values as constants."""
        step, tensors = self._aligned.steps[0], TensorComparison(self._aligned, ())
        weights = tensors.weights(step)
        shared = [tensor for tensor in tensors.gradients(step) if tensor.section.stage == "gradient"]
        if not shared or any(tensor.differs for tensor in (*weights, *shared)):
            return []
        return [
            replace(
                tensor,
                section=Section(step, "gradient"),
                signatures=(f"only {arm.role} has it as a parameter, and all other gradients agree",),
                cause="no gradient",
            )
            for arm in self._aligned.arms
            for gradients in [arm.sketches(step, "gradient")]
            for tensor in extra
            if tensor.name in gradients and gradients[tensor.name].numbers.any()
        ]

    def _differing_facts(self, recorded: Sequence[Compared]) -> Iterator[Compared]:
        old, new = (arm.recording.facts for arm in self._aligned.arms)
        if not (old.steps and new.steps):
            self._gaps.append("The learning rate and the batch of later steps, which format 1 does not hold.")
            return
        offset = self._aligned.candidate.offset + old.resumed_at - new.resumed_at
        facts = compare_facts(old, new, offset, self._aligned.candidate.matches)
        self._facts_steps = facts.steps
        self._gaps += facts.not_checked
        for difference in facts.differences:
            step = difference.section.step - old.resumed_at
            if difference.section.stage == "update" or step not in self._steps:
                yield replace(difference, section=difference.section._replace(step=step))
            elif not recorded:
                self._gaps.append(
                    f"The {difference.cause or 'batch'} after the recorded steps. It seems to differ at step "
                    f"{step} already, where the gradients agree."
                )

    def _following(self, named: Sequence[Compared], apart: Sequence[Compared]) -> list[str]:
        """Name the first weights' tensors to differ after the cause, the farthest beyond tolerance first."""
        differing = [
            tensor
            for tensor in self._compared
            if tensor.differs and tensor.section.stage not in ("batch", "forward")
        ]
        if named and named[0].cause == "replicas":
            differing = list(apart)
        first = [tensor for tensor in differing if tensor.section == differing[0].section] if named else []
        shown = {tensor.name.partition(PART)[0] for tensor in named}
        return list(
            dict.fromkeys(
                tensor.name for tensor in by_excess(first) if tensor.name.partition(PART)[0] not in shown
            )
        )

    def _as_noise(self, rerun: Recording) -> Arm | None:
        """Refuse a run that differs by more than a nudge, which would widen the tolerances past any fault."""
        baseline = self._aligned.baseline
        arm = replace(baseline, recording=rerun)
        steps = [step for step in self._aligned.steps if step in baseline.recording.asked_steps]
        if not steps or baseline.recording.unplaced:
            return None
        pair = Aligned(baseline, arm, steps)
        tensors = TensorComparison(pair, ())
        if not set(steps) <= set(rerun.steps):
            shared = len(set(steps) & set(rerun.steps))
            reason = f"it has {plural(shared, 'step')} of the {len(steps)} that are compared"
        elif any(baseline.skipped_before(step) != arm.skipped_before(step) for step in steps):
            self._gaps.append(f"The noise of {rerun.folder}: its gradients overflowed at other steps.")
            return None
        elif any(tensor.differs for tensor in tensors.weights(steps[0])):
            reason = "it starts from other weights"
        elif any((tokens := compare_tokens(pair, step)) and tokens.differs for step in steps):
            reason = "it reads other data"
        elif rerun.header.nudge and rerun.nudged_bits > rerun.bits:
            self._gaps.append(
                f"The noise of {rerun.folder}: its nudge was finer than the model's own rounding."
            )
            return None
        elif all(tensor.is_bitwise_equal for tensor in tensors.gradients(steps[0])):
            self._gaps.append(
                f"The noise of {rerun.folder}: it repeats the baseline exactly. Record it with --nudge."
            )
            return None
        else:
            return arm
        raise InputError(
            f"{rerun.folder} is not a rerun of {baseline.recording.folder}: {reason}. Record the "
            "baseline's command again, with --nudge."
        )

    def _note_gaps(self, *, is_clean: bool) -> None:
        aligned, steps = self._aligned, self._steps.values()
        recordings = [arm.recording for arm in aligned.arms]
        if not aligned.steps:
            later, earlier = aligned.arms[:: -1 if aligned.candidate.offset > 0 else 1]
            start = later.recording.steps[0] + later.offset - earlier.offset
            self._missing.append(
                f"Every tensor: the recordings have no step in common. Record {earlier.recording.folder} "
                f"again with --start {start}."
            )
            return
        for recording in recordings:
            if recording.unplaced:
                self._missing.append(
                    f"The gradients and the optimizer's state: in {recording.folder}, {recording.unplaced}."
                )
        self._note_unshared_steps()
        if is_clean and not self._missing and not self._tensors.has_moved:
            self._missing.append(
                "The update, since no weight of the baseline moved. Check its rate, or record more steps."
            )
        if steps and not any(step.tokens for step in steps):
            self._gaps.append(
                "The tokens of the recorded steps, which the two models are given in different forms."
            )
        if steps and is_clean and not any(step.has_outputs for step in steps):
            self._gaps.append(
                "The modules' outputs, as in a compiled model or a pipeline. The gradients stand in."
            )
        for stage in ("gradient", "update") if is_clean else ():
            if blind := _blind(tensor for tensor in self._compared if tensor.section.stage == stage):
                gap = f"The {stage} of {_listed(blind)}: rounding alone may move it by over a quarter."
                # An update is still held to its length. With most gradients unknown, as in fp8, nothing is.
                names = {tensor.name for tensor in self._compared if tensor.section.stage == stage}
                if stage == "gradient" and 2 * len(blind) > len(names):
                    self._missing.append(gap if self._reruns else f"{gap} Give nudged --reruns.")
                else:
                    self._gaps.append(gap)
        self._gaps.append("The tensors of the steps that were not recorded.")

    def _note_unshared_steps(self) -> None:
        last = self._aligned.steps[-1]
        for arm, other in (self._aligned.arms, self._aligned.arms[::-1]):
            if last + 1 - other.offset in other.recording.steps:
                # A job that was asked for the step, and ended before it, may have ended by a fault.
                has_ended = (
                    last + 1 - arm.offset in arm.recording.asked_steps and not self._aligned.candidate.offset
                )
                (self._missing if has_ended else self._gaps).append(
                    f"The steps after step {last}, where {arm.recording.folder} ends."
                )

    def _method(self) -> str:
        bits, offset = self._aligned.bits, self._aligned.candidate.offset
        source = (
            f"from {plural(len(self._reruns), 'rerun')}"
            if self._reruns
            else f"from the precision, {_PRECISIONS.get(bits, f'{bits} bits')}, for lack of nudged reruns"
        )
        facts = f", and the facts of {self._facts_steps:,}" if self._facts_steps else ""
        lines = [
            f"Sketches of {plural(len(self._aligned.steps), 'step')}{facts}: sizes are estimates, and "
            f"equality is that of the sketches. Tolerances come {source}."
        ]
        if offset:
            first = max(offset, 0) + 1
            lines.append(
                f"The candidate's step {first - offset} is the baseline's step {first}, and counted so."
            )
        if matches := self._aligned.candidate.matches:
            lines.append(
                f"{plural(len(matches), 'weight')} were matched by value, and have the candidate's names."
            )
        return "\n".join(lines)


def _precedence(difference: Compared) -> tuple[int, int]:
    """Sort by step and stage. Gradients that were never reduced come before all else in their step."""
    step, stage = in_order(difference)
    return step, 0 if difference.cause == "replicas" and difference.section.stage == "gradient" else stage


def _is_independent(difference: Compared, first: Compared) -> bool:
    is_setting = difference.cause in ("learning rate", "weight decay") and difference.cause != first.cause
    return is_setting or difference.cause == "replicas"


def _different_models(name: str, arms: Sequence[Arm], step: int) -> InputError:
    sides = [arm.sketches(step, "weights") for arm in arms]
    shapes = [list(side[name].place.shape) if name in side else "not trained" for side in sides]
    return InputError(
        f"{name} is {shapes[0]} in {arms[0].recording.folder} and {shapes[1]} in {arms[1].recording.folder}. "
        "These are different models, or one has a layout that the recorder cannot place."
    )


def _blind(compared: Iterable[Compared]) -> list[str]:
    sharpest: dict[str, float] = {}
    inexact = set()
    for tensor in compared:
        sharpest[tensor.name] = min(
            sharpest.get(tensor.name, math.inf), 0 if tensor.differs else tensor.tolerance
        )
        inexact |= set() if tensor.is_bitwise_equal else {tensor.name}
    return [name for name in inexact if sharpest[name] > BLIND_TOLERANCE]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(grouped(sorted(names)))
