"""Compare the weights, gradients and updates of two recordings, one step after another."""

import collections
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from twinrun.analysis.recordings.assembly import Sketch
from twinrun.analysis.recordings.recording import Recording
from twinrun.analysis.recordings.tolerance import (
    SKETCH_ROUNDING,
    AssumedNoise,
    MeasuredNoise,
    Sketches,
    are_elementwise,
    epsilon,
    flipped_signs,
    orthogonalized,
    scale_of,
)
from twinrun.analysis.tensors import signatures
from twinrun.analysis.tensors.distance import Pair, norm, ratio_of_norms, relative_difference
from twinrun.analysis.tensors.section import LEAST_TOLERANCE, Compared
from twinrun.analysis.tensors.tolerance import MARGIN
from twinrun.errors import InputError
from twinrun.formats.recording import Kind
from twinrun.formats.trace import Section

Allowed = Callable[[str, str | None, float], float]
"""The norm of the largest harmless difference, given a tensor's name, a block and the baseline's norm."""

# Weights that have drifted apart move a gradient by up to this many times as much.
_SENSITIVITY = 30
# In fewer values, noise may look like a change of scale.
_ENOUGH_FOR_A_SCALE = 64
_BF16_BITS = 7


class Steps:
    """Call `weights`, `gradients` and `updates` for each step in turn: each builds on those before it."""

    def __init__(self, baseline: Recording, candidate: Recording, reruns: Sequence[Recording]) -> None:
        self._baseline, self._candidate, self._reruns = baseline, candidate, reruns
        self._size = min(each.header.size for each in (baseline, candidate, *reruns))
        self._bits = min(baseline.bits, candidate.bits)
        self._weights: list[Sketches] = []
        self._updates: list[Sketches] = []
        self._stepped_on: Sketches = {}
        self._drawn: set[str] = set()
        self._drift = 0.0
        self._gradient_distances: dict[tuple[str, str | None], float] = collections.defaultdict(float)
        self._gradient_noise: dict[str, MeasuredNoise] = collections.defaultdict(MeasuredNoise)
        self.has_moved = False
        self.unmatched: set[str] = set()
        """Tensors that only one recording has at some step."""
        self.disagree_in_both: set[str] = set()

    def weights(self, step: int) -> list[Compared]:
        earlier, self._weights = self._weights, [self._read(each, step, "weights") for each in self._arms]
        old, new = self._weights
        if step == 1:
            _check_same_model(self._baseline, self._candidate, old, new)
            self._drawn = {name for name, sketch in old.items() if sketch.numbers.any()}
            compared = self._initial(old, new)
        else:
            compared = self._kept(Section(step - 1, "state"), earlier)
        drift = self._drift_of(new)
        # What the reruns have drifted too is already in their gradients.
        covered = max((self._drift_of(self._read(each, step, "weights")) for each in self._reruns), default=0)
        self._drift = drift if drift > 2 * covered else 0
        return compared

    def gradients(self, step: int) -> list[Compared]:
        """Before clipping, and after it if either job clips."""
        recordings = (*self._arms, *self._reruns)
        raw = [self._read(each, step, "gradient") for each in recordings]
        clipped = [self._read(each, step, "clip") for each in recordings]
        compared = self._gradients(Section(step, "gradient"), raw)
        last = [{**before, **after} for before, after in zip(raw, clipped, strict=True)]
        if any(clipped[:2]):
            compared += self._gradients(Section(step, "clip"), last)
        self._stepped_on = last[0]
        for name in last[0].keys() & last[1].keys():
            for block, old in last[0][name].parts.items():
                distance = relative_difference(old, last[1][name].parts.get(block, old))
                self._gradient_distances[name, block] = max(self._gradient_distances[name, block], distance)
        return compared

    def updates(self, step: int) -> list[Compared]:
        old, new, *reruns = (self._read(each, step, "update") for each in (*self._arms, *self._reruns))
        self._updates = [old, new]
        self.has_moved |= any(each.numbers.any() for each in old.values())
        optimizers = self._baseline.optimizers | self._candidate.optimizers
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

        return list(map(with_scale, self._compare(Section(step, "update"), old, new, allowed)))

    @property
    def _arms(self) -> tuple[Recording, Recording]:
        return self._baseline, self._candidate

    def _read(self, recording: Recording, step: int, kind: Kind) -> Sketches:
        return {name: each.cut_to(self._size) for name, each in recording.sketches(step, kind).items()}

    def _drift_of(self, weights: Sketches) -> float:
        """The farthest from the baseline's of the weights that did not start as zeros."""
        old = self._weights[0]
        shared = self._drawn & old.keys() & weights.keys()
        distances = (relative_difference(old[name].parts[None], weights[name].parts[None]) for name in shared)
        return max((each for each in distances if SKETCH_ROUNDING < each < math.inf), default=0)

    def _initial(self, old: Sketches, new: Sketches) -> list[Compared]:
        nudged = min(each.nudged_bits for each in self._arms)

        def allowed(name: str, _: str | None, size: float) -> float:
            bits = min(nudged, old[name].place.bits, new[name].place.bits)
            return max(LEAST_TOLERANCE, 2 * epsilon(bits)) * size

        return list(self._compare(Section(0, "init"), old, new, allowed))

    def _kept(self, section: Section, earlier: Sequence[Sketches]) -> list[Compared]:
        """Whether the weights are those that the last update left, or have changed alike since."""
        old, new = self._weights
        explained = dict(new)
        for name in set(old).intersection(new, *earlier, *self._updates):
            then = [earlier[arm][name].parts[None] + self._updates[arm][name].parts[None] for arm in (0, 1)]
            explained[name] = new[name].with_whole(new[name].parts[None] - (then[1] - then[0]))

        def allowed(name: str, _: str | None, size: float) -> float:
            return max(LEAST_TOLERANCE, 2 * epsilon(min(old[name].place.bits, new[name].place.bits))) * size

        return [
            replace(
                each, is_bitwise_equal=not (old[each.name].parts[None] != new[each.name].parts[None]).any()
            )
            for each in self._compare(section, old, explained, allowed)
        ]

    def _gradients(self, section: Section, sketches: Sequence[Sketches]) -> list[Compared]:
        old, new, *reruns = sketches
        # The steps' passes are alike, and share their samples. A nudge may also wear off.
        measured = self._gradient_noise[section.stage].add(old, reruns)
        noise = measured if reruns else AssumedNoise.of_gradients(self._bits)
        sizes = [norm(each.parts[None]) / math.sqrt(each.values or 1) for each in old.values()]
        typical = statistics.median([size for size in sizes if math.isfinite(size)] or [0])

        def allowed(name: str, block: str | None, size: float) -> float:
            relative = max(LEAST_TOLERANCE, noise.distance(name, block), _SENSITIVITY * self._drift)
            # A bias that cancels, such as the keys', has a gradient that is all rounding.
            is_vector = len(old[name].place.shape) == 1
            rounding = 4 * epsilon(self._bits) * typical * math.sqrt(old[name].values)
            return max(relative * size, rounding * is_vector)

        return list(self._compare(section, old, new, allowed))

    def _inherited(self, name: str, block: str | None, sketch: Sketch, *, has_signs: bool) -> float:
        """How far the gradients' harmless differences may move an update, or one of its blocks."""
        blocks = dict(sketch.place.blocks)
        shares: dict[str | None, float] = {each: rows / sum(blocks.values()) for each, rows in blocks.items()}
        shares = shares or {None: 1.0}
        moved = {}
        for each, share in shares.items():
            distance = self._gradient_distances[name, each]
            flipped = flipped_signs(distance, max(round(share * sketch.values), 1)) if has_signs else 0
            moved[each] = max(flipped, MARGIN * min(distance, 1))
        return moved[block] if block in moved else math.sqrt(sum(shares[b] * moved[b] ** 2 for b in shares))

    def _compare(
        self, section: Section, old: Sketches, new: Sketches, allowed: Allowed
    ) -> Iterator[Compared]:
        self.unmatched |= old.keys() ^ new.keys()
        for name in (name for name in old if name in new):
            before, after = old[name], new[name]
            sizes = {}
            for block in (block for block in before.parts if block in after.parts):
                size, apart = norm(before.parts[block]), norm(after.parts[block] - before.parts[block])
                sizes[block] = apart, allowed(name, block, size), size
            beyond = {
                block: ratio_of_norms(a, size) for block, (a, most, size) in sizes.items() if not a <= most
            }
            apart, most, size = sizes[None]
            words = list(self._signatures(section, name, before, after)) if None in beyond else []
            spreads = {"": after.spread, "the baseline's ": before.spread}
            disagreeing = {whose: spread for whose, spread in spreads.items() if spread > most}
            if len(disagreeing) == len(spreads):
                self.disagree_in_both.add(name)
            elif disagreeing:
                ((whose, spread),) = disagreeing.items()
                words.append(f"{whose}replicas disagree by {100 * ratio_of_norms(spread, size):.3g} %")
                apart = max(apart, spread)
            yield Compared(
                section=section,
                name=name,
                distance=ratio_of_norms(apart, size),
                tolerance=ratio_of_norms(most, size),
                differs=bool(beyond or words),
                is_bitwise_equal=apart == 0,
                blocks={block: distance for block, distance in beyond.items() if block},
                signatures=tuple(words),
            )

    def _signatures(self, section: Section, name: str, old: Sketch, new: Sketch) -> Iterator[str]:
        pair = Pair.of_wholes(old.parts[None], new.parts[None], old.parts[None].shape)
        if not math.isfinite(norm(pair.baseline)):
            yield "not finite in the baseline"
            return
        yield from signatures.of_values(pair, self._candidate.degrees)
        if section.stage == "gradient" and self._bits > _BF16_BITS:
            yield from signatures.of_gradient(pair)
        if section.stage == "update" and name in self._stepped_on:
            yield from signatures.of_update(pair, self._stepped_on[name].parts[None])


def _check_same_model(baseline: Recording, candidate: Recording, old: Sketches, new: Sketches) -> None:
    for name in {**old, **new}:
        shapes = [list(each[name].place.shape) if name in each else "not trained" for each in (old, new)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"{name} is {shapes[0]} in {baseline.folder} and {shapes[1]} in {candidate.folder}. "
                "These are different models, or one has a layout that the recorder cannot place."
            )
