"""Find the module in whose forward or backward pass two jobs first part."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from twinrun.analysis.recordings.alignment import Aligned
from twinrun.analysis.recordings.batches import LOSS
from twinrun.analysis.recordings.names import module_of
from twinrun.analysis.recordings.recording import Activation
from twinrun.analysis.recordings.tolerance import epsilon, output_tolerance, scale_of
from twinrun.analysis.tensors import signatures
from twinrun.analysis.tensors.distance import Pair, relative_difference
from twinrun.analysis.tensors.section import Compared
from twinrun.formats.trace import Section

_MODEL = "model"
# An output with no counterpart by name or weights is taken for one that lies this near.
_NEAR = 0.1
_LEAST_NOISE, _AS_NOISE, _AS_GROWTH = 5e-7, 4, 2
# The residual stream only dilutes a fault. Another convention is undone to less than this share of it.
_AS_UNDONE = 0.05


@dataclass(frozen=True)
class Counterparts:
    old: Activation
    new: Activation
    index: int
    """Among the candidate's."""

    @functools.cached_property
    def distance(self) -> float:
        if self.new.of.role != "query":
            return relative_difference(self.old.values, self.new.values)
        # A kernel may or may not fold attention's scale into the queries.
        ratio, left = scale_of(self.old.values, self.new.values)
        return left / abs(ratio) if ratio and math.isfinite(left) else math.inf


class ForwardPass:
    """The outputs of one step. They can be compared if both jobs trained on the same tokens."""

    def __init__(self, aligned: Aligned, step: int, drift: float) -> None:
        self._step, self._bits = step, aligned.bits
        self.tolerance = output_tolerance(aligned.bits, drift)
        ours, theirs = (arm.tokens(step) for arm in aligned.arms)
        is_comparable = ours and theirs and ours.inputs == theirs.inputs
        old, new = (arm.activations(step) if is_comparable else [] for arm in aligned.arms)
        rows = [arm.recording.rows(step - arm.offset).get("inputs") for arm in aligned.arms]
        self._has_same_rows = bool(rows[0] and rows[1] and {*rows[0].fingerprints} == {*rows[1].fingerprints})
        self._directions = [activation for activation in (*old, *new) if activation.of.role == "directions"]
        old, self._new = (
            [activation for activation in side if activation.of.role != "directions"] for side in (old, new)
        )
        self._pairs = _counterparts(old, self._new, aligned, self.tolerance)

    def compared(self) -> list[Compared]:
        """List the modules' outputs, as agreeing unless they follow the first lasting difference."""
        first = self._first_lasting
        return [
            self._compared(pair, pair.new.of.module)
            for pair in self._pairs
            if pair.new.of.role == "output"
            and (pair.distance <= self.tolerance or (first and pair.index >= first.index))
        ]

    @property
    def last_distance(self) -> float | None:
        return self._pairs[-1].distance if self._pairs else None

    @property
    def differs_after_a_draw(self) -> bool:
        first = self._first_lasting
        return bool(first and (first.old.of.is_after_a_draw or first.new.of.is_after_a_draw))

    def faulty_module(self) -> Compared | None:
        if (pair := self._first_lasting) is None:
            return None
        output, parent = pair.new.of, module_of(pair.new.of.module)
        if output.role == "query":
            words = "attention's queries differ after any rotary embedding, and all before that agrees"
            tables = (
                other for other in self._pairs if other.new.of.is_constant and other.distance > self.tolerance
            )
            also = [
                f"the table of {table.new.of.module} differs too, or the positions do" for table in tables
            ]
            return self._compared(pair, self._source_of_queries(pair) or parent, words, *also[:1])
        if output.role == "input":
            words = f"what it hands to {output.module} differs, and all before that agrees"
            return self._compared(pair, parent, words)
        words = "the first module whose output differs"
        other = f", from that of {pair.old.of.module}" if pair.old.of.module != output.module else ""
        pattern = signatures.of_values(
            Pair.of_wholes(pair.old.values, pair.new.values, pair.old.values.shape), {}
        )
        return self._compared(pair, output.module, words + other, *pattern)

    def faulty_backward(self, tolerance: float) -> Compared | None:
        """Name the last module whose input's gradient differs, leaving aside a factor that all have."""
        firsts = {pair.new.values.tobytes(): pair for pair in reversed(self._pairs)}.values()
        gradients = [
            (pair, pair.old.gradient, pair.new.gradient)
            for pair in sorted(firsts, key=lambda pair: pair.index)
            if pair.old.gradient is not None and pair.new.gradient is not None
        ]
        if not gradients or not (scale := scale_of(*gradients[-1][1:])[0]):
            return None
        distances = [(pair, relative_difference(old, new / scale)) for pair, old, new in gradients]
        if not distances[0][1] > tolerance:
            return None
        # Within a block, a gradient may be one rank's share. That of a block's output is whole.
        agreeing = [
            pair.index for pair, distance in distances if distance <= tolerance and _is_block(pair.new)
        ]
        end = min(agreeing, default=math.inf)
        pair, distance = [entry for entry in distances if entry[1] > tolerance and entry[0].index < end][-1]
        found = Compared(
            section=Section(self._step, "gradient"), name=LOSS, distance=distance, tolerance=tolerance
        )
        if pair is not distances[-1][0]:
            words = (
                "its backward pass, where the gradient of its output agrees and that of its input does not"
            )
            return replace(found, name=self._consumer(pair) or _MODEL, signatures=(words,))
        found = replace(found, section=Section(self._step, "forward"))
        if self._has_same_directions(tolerance):
            words = "each token's gradient has the same direction, and the loss gives it another weight"
            return replace(found, signatures=(words,), cause="token weights")
        return replace(
            found,
            signatures=("the model's outputs agree, and the gradient that the loss gives them does not",),
        )

    @functools.cached_property
    def _first_lasting(self) -> Counterparts | None:
        """Pass over an output that only follows another convention, so that a later one agrees again."""
        noise = max(_LEAST_NOISE, epsilon(self._bits) / 2)
        for place, pair in enumerate(self._pairs):
            # Rounding grows from layer to layer, and a fault comes at once.
            if pair.distance <= max(self.tolerance, _AS_GROWTH * noise):
                noise = max(noise, pair.distance)
                continue
            later = self._pairs[place + 1 :]
            # A layer that starts from zeros, as LoRA's does, hides a difference and does not undo it.
            visible = itertools.takewhile(lambda later_pair: later_pair.new.values.any(), later)
            agreeing = (
                later_pair
                for later_pair in visible
                if later_pair.distance <= min(_AS_NOISE * noise, _AS_UNDONE * pair.distance)
            )
            if any(_depends_on(other.new, pair.new) for other in agreeing):
                continue
            after = (
                other for other in later if other.distance > self.tolerance and not other.new.of.is_constant
            )
            # Padding or packing may shift the positions, which turns queries and keys alike, harmlessly.
            if not pair.new.of.is_constant or (
                self._has_same_rows and next(after, pair).new.of.role != "output"
            ):
                return pair
        return None

    def _compared(self, pair: Counterparts, module: str, *words: str) -> Compared:
        return Compared(
            section=Section(self._step, "forward"),
            name=module or _MODEL,
            distance=pair.distance,
            tolerance=self.tolerance,
            differs=pair.distance > self.tolerance,
            is_bitwise_equal=pair.distance == 0,
            signatures=words,
        )

    def _source_of_queries(self, pair: Counterparts) -> str | None:
        """Find an earlier module without a counterpart that returned the queries, or else a table."""
        paired = {
            other.index
            for other in self._pairs
            if other.distance <= self.tolerance or other.new.of.is_constant
        }
        unmatched = [
            activation for index, activation in enumerate(self._new[: pair.index]) if index not in paired
        ]
        sources = [
            activation
            for activation in unmatched
            if scale_of(pair.new.values, activation.values)[1] < self.tolerance
        ]
        sources = sources or [activation for activation in unmatched if activation.of.is_constant]
        return sources[-1].of.module if sources else None

    def _consumer(self, pair: Counterparts) -> str:
        later = self._new[pair.index :]
        layers = {
            activation.of.module
            for activation in later
            if activation.of.role == "input" and np.array_equal(activation.values, pair.new.values)
        }
        if len(layers) == 1:
            return layers.pop()
        following = next(
            (other for other in later if not np.array_equal(other.values, pair.new.values)), pair.new
        )
        if not layers and following.of.role == "output":
            return following.of.module
        return module_of(min(layers, default=following.of.module))

    def _has_same_directions(self, tolerance: float) -> bool:
        if len(self._directions) != 2 or self._directions[0].of.width != self._directions[1].of.width:
            return False
        return relative_difference(self._directions[0].values, self._directions[1].values) <= tolerance


def _is_block(activation: Activation) -> bool:
    return activation.of.role == "output" and activation.of.module.rpartition(".")[2].isdecimal()


def _depends_on(later: Activation, earlier: Activation) -> bool:
    """Judge by names: a module's output depends on all inside it, and a numbered block's on all before it."""
    if later.of.role != "output":
        return False
    outer, inner = later.of.module, earlier.of.module
    is_around = not outer or inner.startswith(f"{outer}.")
    return is_around or (_is_block(later) and outer.count(".") <= inner.count(".") + 1 and outer != inner)


def _counterparts(
    old: Sequence[Activation], new: Sequence[Activation], aligned: Aligned, tolerance: float
) -> list[Counterparts]:
    """Pair outputs by their modules' names or weights, and the rest by value."""
    matches = aligned.candidate.matches
    modules = {
        module_of(match.candidate[0]): module_of(match.baseline[0])
        for match in matches
        if match.form != "fused"
    }
    by_name: dict[object, Activation] = {
        (
            old_activation.of.module,
            old_activation.of.role,
            old_activation.call,
            old_activation.of.width,
        ): old_activation
        for old_activation in old
    }
    by_width: dict[int, list[Activation]] = {}
    for activation in old:
        by_width.setdefault(activation.of.width, []).append(activation)
    stacked = {
        width: np.array([activation.values for activation in alike]) for width, alike in by_width.items()
    }
    pairs: list[Counterparts] = []
    for index, activation in enumerate(new):
        # Two implementations may give one name to different things.
        module = modules.get(activation.of.module) if matches else activation.of.module
        if named := by_name.get((module, activation.of.role, activation.call, activation.of.width)):
            pairs.append(Counterparts(named, activation, index))
        elif activation.of.width in stacked:
            nearest = by_width[activation.of.width][
                np.square(stacked[activation.of.width] - activation.values).sum(1).argmin()
            ]
            pair = Counterparts(nearest, activation, index)
            is_taken = any(
                other.distance <= tolerance and np.array_equal(other.old.values, nearest.values)
                for other in pairs
            )
            if pair.distance <= tolerance or (pair.distance < _NEAR and not is_taken):
                pairs.append(pair)
    return pairs
