"""Compare one recorded step, and say what made the two jobs part in it.

The gradients are the judge. The tokens, the random state and the outputs explain why they differ, and are not
blamed while they agree.
"""

import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from twinrun.analysis.recordings.alignment import Aligned
from twinrun.analysis.recordings.batches import compare_token_weights, compare_tokens
from twinrun.analysis.recordings.facts import lost_gradients, other_random_state
from twinrun.analysis.recordings.forward import ForwardPass
from twinrun.analysis.recordings.tensors import BLIND_TOLERANCE, TensorComparison
from twinrun.analysis.tensors.section import Compared
from twinrun.analysis.tensors.stages import causes
from twinrun.formats.diff import Cause, Stage
from twinrun.formats.tensor_names import pattern
from twinrun.formats.trace import Section
from twinrun.wording import plural

# Other tokens or weights move the median gradient by at least this share of their own distance.
_CONFIRMING_SHARE = 0.2


class StepComparison:
    def __init__(
        self, aligned: Aligned, tensors: TensorComparison, step: int, unreduced: Collection[str]
    ) -> None:
        """Make these in the order of the steps, each after `tensors.weights`."""
        self._aligned, self._tensors, self._step = aligned, tensors, step
        gradients = tensors.gradients(step, unreduced)
        self._gradients, self._clipped = (_of(gradients, stage) for stage in ("gradient", "clip"))
        self._state, self._updates = tensors.state(step), tensors.updates(step)
        self._buffers, self._frozen = tensors.buffers(step), tensors.frozen(step)
        self._forward = ForwardPass(aligned, step, tensors.drift)
        self._backward = self._forward.faulty_backward(tensors.assumed_gradient_tolerance)
        self.tokens = compare_tokens(aligned, step)
        self.has_outputs = self._forward.last_distance is not None
        self.backward_findings = list(self._explain_gradients())
        """The cause, if the step's gradients differ."""

    def compared(self) -> list[Compared]:
        """List all that was compared, for the table of stages."""
        is_blamed = bool(self.backward_findings)
        tokens = [self.tokens] if self.tokens and (is_blamed or not self.tokens.differs) else []
        outputs = [output for output in self._forward.compared() if is_blamed or not output.differs]
        state = [replace(tensor, section=Section(self._step - 1, "state")) for tensor in self._state]
        return [*tokens, *outputs, *self._gradients, *self._clipped, *self._updates, *state, *self._buffers]

    def findings(self) -> list[Compared]:
        """Return the cause alone, or failing that the tensors of the first stage that differs."""
        narrower = [update for update in self._updates if update.is_only_narrower]
        return (
            self.backward_findings
            or ranked(self._clipped)
            or self._lone_weights()
            or stated_once(narrower, "weight")
            or stated_once(_differing(self._state), "tensor")
            or ranked(self._updates)
            or ranked(self._buffers)
        )

    def _explain_gradients(self) -> Iterator[Compared]:
        old, new = (arm.batch(self._step) for arm in self._aligned.arms)
        differ = self._do_gradients_differ()
        weights = compare_token_weights(self._aligned, self._step)
        scale = self._tensors.common_scale(self._gradients)
        is_same_batch = self.tokens and not self.tokens.differs
        if differ and old and new and (lost := lost_gradients(old, new)) and not is_same_batch:
            yield lost
        elif self.tokens and self.tokens.differs and self._is_confirmed(self.tokens):
            yield self.tokens
        elif differ and (frozen := ranked(self._frozen)):
            yield from frozen
        elif differ and (forward := self._explain_forward()):
            yield forward
        elif weights and weights.differs and self._is_confirmed(weights):
            yield weights
        elif missing := _with_cause(self._gradients, "no gradient"):
            yield from stated_once(missing, "weight")
        elif scale:
            yield scale
        elif differ and self._backward:
            yield self._backward
        elif (
            differ
            and old
            and new
            and old.is_cleared != new.is_cleared
            and self._step > self._aligned.steps[0]
        ):
            role = "candidate" if old.is_cleared else "baseline"
            words = f"the {role} did not call zero_grad, and adds to the gradients of the step before"
            yield replace(
                (ranked(self._gradients) or self._gradients)[0],
                name="zero_grad",
                blocks={},
                signatures=(words,),
            )
        else:
            yield from ranked(self._gradients)

    def _do_gradients_differ(self) -> bool:
        if self._gradients:
            return any(gradient.differs for gradient in self._gradients)
        # Without the weights' gradients, the outputs' own have to do.
        last = self._forward.last_distance
        return last is None or last > self._tensors.assumed_gradient_tolerance or self._backward is not None

    def _is_confirmed(self, difference: Compared) -> bool:
        """Tell whether the gradients moved as this would move them. In bf16 that may lie within tolerance."""
        if not self._gradients:
            return True
        if math.isinf(difference.distance):
            return 2 * sum(gradient.differs for gradient in self._gradients) >= len(self._gradients)
        moved = statistics.median(gradient.distance for gradient in self._gradients)
        return moved >= min(_CONFIRMING_SHARE * difference.distance, BLIND_TOLERANCE)

    def _explain_forward(self) -> Compared | None:
        old, new = (arm.batch(self._step) for arm in self._aligned.arms)
        module = self._forward.faulty_module()
        if old and new and old.given and new.given and old.random != new.random:
            random = other_random_state(old, new)
            if module and self._forward.differs_after_a_draw:
                return replace(module, signatures=random.signatures, cause=random.cause)
            if not self.has_outputs and self._gradients:
                return random
        if module is None:
            return None
        buffers = [
            tensor.name for tensor in _differing(self._buffers) if tensor.name.startswith(f"{module.name}.")
        ]
        return replace(
            module, signatures=(*module.signatures, *(f"its buffer {name} differs" for name in buffers[:1]))
        )

    def _lone_weights(self) -> list[Compared]:
        """Find the weights that only one job's optimizers step on, as when a second optimizer has stopped."""
        old, new = (arm.sketches(self._step, "weights") for arm in self._aligned.arms)
        first = [arm.sketches(self._aligned.steps[0], "weights") for arm in self._aligned.arms]
        lone = [
            Compared(
                section=Section(self._step, "update"),
                name=name,
                distance=math.inf,
                signatures=(f"only the {'baseline' if name in old else 'candidate'} steps on it",),
            )
            for name in {**old, **new}
            if old and new and (name in old) != (name in new) and (name in first[0]) == (name in first[1])
        ]
        return stated_once(lone, "weight")


def ranked(compared: Sequence[Compared]) -> list[Compared]:
    """Return those that differ of themselves. Tensors of one kind stay together, the farthest kind first."""
    if not any(tensor.differs for tensor in compared):
        return []
    named = causes(compared)[0] if compared[0].section.stage == "gradient" else _differing(compared)
    return by_excess(named)


def by_excess(differing: Sequence[Compared]) -> list[Compared]:
    farthest: dict[str, float] = {}
    for tensor in differing:
        farthest[pattern(tensor.name)] = max(farthest.get(pattern(tensor.name), 0), tensor.excess)
    return sorted(
        differing, key=lambda difference: (-farthest[pattern(difference.name)], pattern(difference.name))
    )


def stated_once(alike: Sequence[Compared], noun: str) -> list[Compared]:
    """Let the first of several tensors with one cause stand for all."""
    if len(alike) < 2:
        return list(alike)
    words = f"and so for {plural(len(alike) - 1, f'other {noun}')}"
    return [replace(alike[0], blocks={}, signatures=(*alike[0].signatures, words))]


def _of(compared: Sequence[Compared], stage: Stage) -> list[Compared]:
    return [tensor for tensor in compared if tensor.section.stage == stage]


def _differing(compared: Sequence[Compared]) -> list[Compared]:
    return [tensor for tensor in compared if tensor.differs]


def _with_cause(compared: Sequence[Compared], cause: Cause) -> list[Compared]:
    return [tensor for tensor in compared if tensor.differs and tensor.cause == cause]
