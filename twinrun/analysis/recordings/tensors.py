"""Compare the weights, gradients, optimizer state and updates of two recordings, one step after another."""

import collections
import math
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from twinrun.analysis.recordings.alignment import Aligned, Arm
from twinrun.analysis.recordings.assembly import Sketch
from twinrun.analysis.recordings.tolerance import (
    SENSITIVITY,
    SKETCH_ROUNDING,
    AssumedNoise,
    MeasuredNoise,
    Sketches,
    are_elementwise,
    epsilon,
    flipped_signs,
    orthogonalized,
    orthogonalized_state,
    output_tolerance,
    scale_of,
    typical_size,
)
from twinrun.analysis.tensors import signatures
from twinrun.analysis.tensors.distance import Pair, norm, ratio_of_norms, relative_difference
from twinrun.analysis.tensors.section import LEAST_TOLERANCE, Compared
from twinrun.analysis.tensors.tolerance import MARGIN
from twinrun.formats.recording import Kind
from twinrun.formats.trace import PART, Section

Allowed = Callable[[str, str | None, float], float]
"""The norm of the largest harmless difference, given a tensor's name, a block and the baseline's norm."""

BLIND_TOLERANCE = 0.25
"""Beyond this, a real fault could pass."""
DTYPES = {52: "fp64", 23: "fp32", 10: "fp16", 7: "bf16", 3: "fp8"}
# In fewer values, noise may look like a change of scale.
_ENOUGH_FOR_A_SCALE = 64
_NEARLY_ALL = 0.9
_FP32_BITS = 23
# The share of each earlier update by which two sound jobs may have parted before their first recorded step.
_PARTED_PER_STEP = 0.2


class TensorComparison:
    """Call `weights`, `gradients`, `state` and `updates` for each step in turn: each builds on the last."""

    def __init__(self, aligned: Aligned, reruns: Sequence[Arm]) -> None:
        self._aligned, self._reruns, self._bits = aligned, reruns, aligned.bits
        self._optimizers = [arm.recording.optimizers for arm in aligned.arms]
        self._is_placed = not any(arm.recording.unplaced for arm in aligned.arms)
        self._last_step = 0
        self._state_step: int | None = None
        self._has_unseen_past = False
        self._weights: list[Sketches] = []
        self._judged: Sequence[Sketches] = []
        """The gradients that stand for those before clipping."""
        self._updates: list[Sketches] = []
        self._stepped_on: Sketches = {}
        self._drawn: set[str] = set()
        self._gradient_distances: dict[tuple[str, str | None], float] = collections.defaultdict(float)
        self._gradient_noise: dict[str, MeasuredNoise] = collections.defaultdict(MeasuredNoise)
        self._unexplained_drift = 0.0
        self.drift = 0.0
        """How far the two jobs' weights lie apart."""
        self.has_moved = False

    @property
    def assumed_gradient_tolerance(self) -> float:
        return max(AssumedNoise.of_gradients(self._bits).distance("", None), SENSITIVITY * self.drift)

    def weights(self, step: int) -> list[Compared]:
        earlier, self._weights = self._weights, self._read(step, "weights")
        old, new = self._weights
        compared = []
        if not self._last_step:
            self._drawn = {name for name, sketch in old.items() if sketch.numbers.any()}
            self._has_unseen_past = all(step - arm.offset > 1 for arm in self._aligned.arms)
            compared = self._initial(step, old, new)
        elif step == self._last_step + 1:
            compared = self._kept(Section(step - 1, "state"), earlier)
        else:
            self._has_unseen_past = True
        self._last_step, self.drift = step, self._drift_of(new)
        # What the reruns have drifted too is already in their gradients.
        covered = max((self._drift_of(rerun) for rerun in self._read_reruns(step, "weights")), default=0)
        self._unexplained_drift = self.drift if self.drift > 2 * covered else 0
        return compared

    def frozen(self, step: int) -> list[Compared]:
        old, new = self._read(step, "frozen")
        return self._as_stored(Section(0, "init"), old, new)

    def buffers(self, step: int) -> list[Compared]:
        """Compare those that all ranks share. Others count or average what one rank has seen."""
        old, new = (
            {name: sketch for name, sketch in side.items() if not sketch.spread}
            for side in self._read(step, "buffers")
        )
        tolerance = self.assumed_gradient_tolerance

        def allowed(name: str, _: str | None, size: float) -> float:
            return max(tolerance, 2 * epsilon(min(old[name].place.bits, new[name].place.bits))) * size

        return list(self._compare(Section(step, "state"), old, new, allowed))

    def gradients(self, step: int, left_out: Collection[str] = ()) -> list[Compared]:
        """Compare them before clipping, and after it if either job clips."""
        raw, clipped = (
            [*self._read(step, kind), *self._read_reruns(step, kind)] for kind in ("gradient", "clip")
        )
        last = [{**before, **after} for before, after in zip(raw, clipped, strict=True)]
        self._stepped_on = last[0]
        for name in last[0].keys() & last[1].keys():
            for block, old in last[0][name].parts.items():
                distance = relative_difference(old, last[1][name].parts.get(block, old))
                distance = self.assumed_gradient_tolerance / MARGIN if name in left_out else distance
                self._gradient_distances[name, block] = max(self._gradient_distances[name, block], distance)
        self._judged = raw[:2]
        compared = self._gradients(Section(step, "gradient"), raw)
        if any(clipped[:2]):
            after = self._gradients(Section(step, "clip"), last)
            # A job that clips by a function of its own shows only the clipped gradients.
            if not all(clipped[:2]) and not any(tensor.differs for tensor in after):
                compared = [replace(tensor, section=Section(step, "gradient")) for tensor in after]
                self._judged = last[:2]
            compared += after
        return [tensor for tensor in compared if tensor.name not in left_out]

    def common_scale(self, compared: Sequence[Compared]) -> Compared | None:
        """Tell whether the gradients differ by one factor alone. Noise hardly moves that, even in bf16."""
        old, new = self._judged
        usable = [
            tensor
            for tensor in compared
            if tensor.tolerance < 1 and old[tensor.name].values >= _ENOUGH_FOR_A_SCALE
        ]
        fits = [scale_of(old[tensor.name].parts[None], new[tensor.name].parts[None]) for tensor in usable]
        if len(fits) < 2 or not all(tensor.distance for tensor in usable):
            return None
        ratio = statistics.median(scale for scale, _ in fits)
        tolerance = max(
            output_tolerance(self._bits, self.drift), min(tensor.tolerance for tensor in usable) / 4
        )
        explained = sum(
            left <= abs(ratio) * pair.tolerance and abs(scale - ratio) <= max(abs(ratio) * tolerance, left)
            for pair, (scale, left) in zip(usable, fits, strict=True)
        )
        is_beyond = (
            abs(ratio - 1) > tolerance
            if self._bits < _FP32_BITS
            else any(tensor.differs for tensor in usable)
        )
        if not ratio or not is_beyond or abs(ratio - 1) <= tolerance or explained < _NEARLY_ALL * len(usable):
            return None
        words = signatures.scale_in_words(ratio, self._aligned.candidate.recording.degrees)
        return replace(
            usable[0],
            distance=abs(ratio - 1),
            tolerance=tolerance,
            differs=True,
            blocks={},
            signatures=(f"every gradient has the {words}",),
            cause="loss scale",
        )

    def state(self, step: int) -> list[Compared]:
        """Compare what the optimizers keep as the step begins, if they are of one kind."""
        old, new = self._read(step, "state")
        # Format 1 has neither facts nor state.
        is_recorded = self._is_placed and all(arm.batch(step) for arm in self._aligned.arms)
        if self._optimizers[0] != self._optimizers[1] or not is_recorded:
            return []
        # An optimizer that has kept nothing yet starts from zeros.
        is_made_here = bool(old and new) and self._state_step == step - 1
        self._state_step = step
        if not (old and new):
            zeros = {
                name: replace(sketch, numbers=0 * sketch.numbers) for name, sketch in {**old, **new}.items()
            }
            old, new = old or zeros, new or zeros
        weights = self._weights[0] if is_made_here and not are_elementwise(self._optimizers[0]) else {}
        matrices = {name for name, sketch in weights.items() if len(sketch.place.shape) > 1}
        noise = MeasuredNoise().add(old, self._read_reruns(step, "state") if matrices else ())

        def allowed(name: str, block: str | None, size: float) -> float:
            weight, rounding = (
                name.partition(PART)[0],
                2 * epsilon(min(old[name].place.bits, new[name].place.bits)),
            )
            inherited = MARGIN * self._gradient_distances[weight, block]
            if weight in matrices:
                # SOAP keeps its moments in an eigenbasis. Its rows are not the weight's, and only reruns
                # show how far rounding turns it.
                if block:
                    return math.inf
                amplified = orthogonalized_state(self._gradient_distances[weight, None])
                inherited = max(inherited, amplified, noise.distance(name, None))
            unseen = BLIND_TOLERANCE if self._has_unseen_past and self.drift else 0
            return max(2 * self.assumed_gradient_tolerance, inherited, rounding, unseen) * size

        compared = [
            replace(_with_dtypes(tensor, old[tensor.name], new[tensor.name], "kept"), cause="optimizer state")
            for tensor in self._compare(Section(step, "update"), old, new, allowed)
        ]
        if is_made_here:
            compared = [_as_made_by_the_rule(tensor) for tensor in compared]
        for tensor in compared if self._has_unseen_past else ():
            weight = tensor.name.partition(PART)[0]
            for block in (
                old[tensor.name].parts.keys() & new[tensor.name].parts.keys() if not tensor.differs else ()
            ):
                distance = relative_difference(old[tensor.name].parts[block], new[tensor.name].parts[block])
                self._gradient_distances[weight, block] = max(
                    self._gradient_distances[weight, block], distance
                )
        return compared

    def updates(self, step: int) -> list[Compared]:
        (old, new), reruns = self._read(step, "update"), self._read_reruns(step, "update")
        self._updates = [old, new]
        self.has_moved |= any(update.numbers.any() for update in old.values())
        optimizers = self._optimizers[0] | self._optimizers[1]
        for key in () if self._is_placed else ((name, block) for name in old for block in old[name].parts):
            self._gradient_distances[key] = self.assumed_gradient_tolerance / MARGIN
        noise = MeasuredNoise().add(old, reruns) if reruns else AssumedNoise.of_updates(optimizers)

        def rounding(name: str) -> float:
            """An update is the difference of two rounded weights."""
            bits = min(old[name].place.bits, new[name].place.bits)
            weight = self._weights[0].get(name, old[name])
            return max(SKETCH_ROUNDING, epsilon(bits) / 2) * norm(weight.parts[None])

        def allowed(name: str, block: str | None, size: float) -> float:
            inherited = self._inherited(name, block, old[name], has_signs=optimizers != {"SGD"})
            if not are_elementwise(optimizers) and len(old[name].place.shape) > 1:
                distance = self._gradient_distances[name, None]
                inherited = max(inherited, orthogonalized(distance, has_reruns=bool(reruns)))
            return max(max(LEAST_TOLERANCE, noise.distance(name, block), inherited) * size, rounding(name))

        def with_scale(compared: Compared) -> Compared:
            """Noise hardly changes an update's length, so a wrong length shows well below the tolerance."""
            name, before = compared.name, old[compared.name].parts[None]
            if compared.differs or not compared.distance or old[name].values < _ENOUGH_FOR_A_SCALE:
                return compared
            ratio, left = scale_of(before, new[name].parts[None])
            least = max(LEAST_TOLERANCE, ratio_of_norms(rounding(name), norm(before)))
            tolerance = max(least, left, noise.scale(name), MARGIN * self._gradient_distances[name, None])
            if abs(ratio - 1) <= tolerance or left > abs(ratio) / 2:
                return compared
            words = f"about {ratio:.3f}x the size"
            return replace(compared, differs=True, tolerance=tolerance, signatures=(words,))

        compared = map(with_scale, self._compare(Section(step, "update"), old, new, allowed))
        if not self._is_placed:
            # Only its gradient would tell a bias whose update is all noise.
            return [tensor for tensor in compared if len(old[tensor.name].place.shape) > 1]
        return [_with_dtypes(tensor, old[tensor.name], new[tensor.name], "stepped on") for tensor in compared]

    def _read(self, step: int, kind: Kind) -> list[Sketches]:
        return [arm.sketches(step, kind) for arm in self._aligned.arms]

    def _read_reruns(self, step: int, kind: Kind) -> list[Sketches]:
        return [rerun.sketches(step, kind) for rerun in self._reruns if step in rerun.recording.steps]

    def _drift_of(self, weights: Sketches) -> float:
        """Return the farthest from the baseline's of the weights that did not start as zeros."""
        old = self._weights[0]
        shared = self._drawn & old.keys() & weights.keys()
        distances = (relative_difference(old[name].parts[None], weights[name].parts[None]) for name in shared)
        return max((distance for distance in distances if SKETCH_ROUNDING < distance < math.inf), default=0)

    def _initial(self, step: int, old: Sketches, new: Sketches) -> list[Compared]:
        updates = self._aligned.baseline.sketches(step, "update") if self._has_unseen_past else {}
        parted = {
            name: _PARTED_PER_STEP * step * norm(update.parts[None]) for name, update in updates.items()
        }
        self._drawn -= {name for name, apart in parted.items() if apart > norm(old[name].parts[None]) / 20}
        return self._as_stored(Section(0, "init"), old, new, parted)

    def _as_stored(
        self, section: Section, old: Sketches, new: Sketches, parted: dict[str, float] | None = None
    ) -> list[Compared]:
        nudged = min(arm.recording.nudged_bits for arm in self._aligned.arms)

        def allowed(name: str, _: str | None, size: float) -> float:
            bits = min(nudged, old[name].place.bits, new[name].place.bits)
            return max(max(LEAST_TOLERANCE, 2 * epsilon(bits)) * size, (parted or {}).get(name, 0))

        return list(self._compare(section, old, new, allowed))

    def _kept(self, section: Section, earlier: Sequence[Sketches]) -> list[Compared]:
        """Tell whether the weights are those that the last update left, or have changed alike since."""
        old, new = self._weights
        explained = dict(new)
        for name in set(old).intersection(new, *earlier, *self._updates):
            then = [earlier[arm][name].parts[None] + self._updates[arm][name].parts[None] for arm in (0, 1)]
            explained[name] = new[name].with_whole(new[name].parts[None] - (then[1] - then[0]))

        def allowed(name: str, _: str | None, size: float) -> float:
            return max(LEAST_TOLERANCE, 2 * epsilon(min(old[name].place.bits, new[name].place.bits))) * size

        return [
            replace(
                tensor,
                is_bitwise_equal=not (old[tensor.name].parts[None] != new[tensor.name].parts[None]).any(),
            )
            for tensor in self._compare(section, old, explained, allowed)
        ]

    def _gradients(self, section: Section, sketches: Sequence[Sketches]) -> list[Compared]:
        old, new, *reruns = sketches
        # The steps' passes are alike, and share their samples. A nudge may also wear off.
        measured = self._gradient_noise[section.stage].add(old, reruns)
        noise = measured if self._reruns else AssumedNoise.of_gradients(self._bits)
        typical = typical_size(old)

        def allowed(name: str, block: str | None, size: float) -> float:
            relative = max(
                LEAST_TOLERANCE, noise.distance(name, block), SENSITIVITY * self._unexplained_drift
            )
            # A bias that cancels, such as the keys', has a gradient that is all rounding.
            is_vector = len(old[name].place.shape) == 1
            rounding = 4 * epsilon(self._bits) * typical * math.sqrt(old[name].values)
            return max(relative * size, rounding * is_vector)

        return [
            replace(tensor, cause="no gradient")
            if tensor.differs and old[tensor.name].numbers.any() != new[tensor.name].numbers.any()
            else tensor
            for tensor in self._compare(section, old, new, allowed)
        ]

    def _inherited(self, name: str, block: str | None, sketch: Sketch, *, has_signs: bool) -> float:
        """Return how far the gradients' harmless differences may move an update, or one of its blocks."""
        blocks = dict(sketch.place.blocks)
        shares: dict[str | None, float] = {
            block_name: rows / sum(blocks.values()) for block_name, rows in blocks.items()
        }
        shares = shares or {None: 1.0}
        moved = {}
        for part, share in shares.items():
            distance = self._gradient_distances[name, part]
            flipped = flipped_signs(distance, max(round(share * sketch.values), 1)) if has_signs else 0
            moved[part] = max(flipped, MARGIN * min(distance, 1))
        return (
            moved[block]
            if block in moved
            else math.sqrt(sum(shares[part] * moved[part] ** 2 for part in shares))
        )

    def _compare(
        self, section: Section, old: Sketches, new: Sketches, allowed: Allowed
    ) -> Iterator[Compared]:
        for name in (name for name in old if name in new and old[name].place.shape == new[name].place.shape):
            before, after = old[name], new[name]
            sizes = {}
            for block in (block for block in before.parts if block in after.parts):
                size, apart = norm(before.parts[block]), norm(after.parts[block] - before.parts[block])
                sizes[block] = apart, allowed(name, block, size), size
            beyond = {
                block: ratio_of_norms(apart, size)
                for block, (apart, most, size) in sizes.items()
                if not apart <= most
            }
            apart, most, size = sizes[None]
            yield Compared(
                section=section,
                name=name,
                distance=ratio_of_norms(apart, size),
                tolerance=ratio_of_norms(most, size),
                differs=bool(beyond),
                is_bitwise_equal=apart == 0,
                blocks={block: distance for block, distance in beyond.items() if block},
                signatures=tuple(self._signatures(section, name, before, after)) if None in beyond else (),
            )

    def _signatures(self, section: Section, name: str, old: Sketch, new: Sketch) -> Iterator[str]:
        pair = Pair.of_wholes(old.parts[None], new.parts[None], old.parts[None].shape)
        if not math.isfinite(norm(pair.baseline)):
            yield "not finite in the baseline"
            return
        yield from signatures.of_values(pair, self._aligned.candidate.recording.degrees)
        if section.stage == "update" and name in self._stepped_on:
            yield from signatures.of_update(pair, self._stepped_on[name].parts[None])


def _as_made_by_the_rule(state: Compared) -> Compared:
    """A state that agreed a step ago, as the gradients did, was not lost or loaded wrongly."""
    if not state.differs or state.is_only_narrower:
        return state
    words = "it parts after a step whose state and gradients agreed, as under another update rule"
    return replace(state, cause=None, signatures=(*state.signatures, words))


def _with_dtypes(compared: Compared, old: Sketch, new: Sketch, verb: str) -> Compared:
    """Flag a tensor that one job keeps in half precision. It loses small updates, which shows only later."""
    ours, theirs = old.place.bits, new.place.bits
    if ours == theirs or min(ours, theirs) >= _FP32_BITS:
        return compared
    words = f"{verb} in {DTYPES.get(theirs, theirs)}, and in {DTYPES.get(ours, ours)} by the baseline"
    return replace(
        compared,
        differs=True,
        is_only_narrower=True,
        tolerance=0,
        is_bitwise_equal=False,
        signatures=(words,),
    )
