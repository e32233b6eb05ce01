"""Compare the tensors of one stage of one step."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from twinrun.analysis.tensors import signatures
from twinrun.analysis.tensors.distance import EPSILON, Pair, are_equal, norm, ratio_of_norms, replica_spread
from twinrun.analysis.tensors.tolerance import Tolerances
from twinrun.errors import InputError
from twinrun.formats.diff import Cause
from twinrun.formats.trace import (
    LOSS,
    LOSS_MASK,
    MASTER,
    PART,
    REPORTED,
    TOKEN_LOSSES,
    Piece,
    Section,
    Trace,
    whole,
)

LEAST_TOLERANCE = 1e-5
VOCABULARY = ("embedding.word_embeddings.weight", "output_layer.weight")
_MOST_SHARDS_LISTED = 8
# Two draws of n normal values have spreads within about 1/sqrt(n) of each other.
_SPREAD_SIGMAS = 6


@dataclass(frozen=True, kw_only=True)
class Compared:
    section: Section
    name: str
    distance: float
    tolerance: float = 0.0
    differs: bool = True
    is_bitwise_equal: bool = False
    blocks: dict[str, float] = field(default_factory=dict)
    """Those that differ."""
    signatures: tuple[str, ...] = ()
    is_in_both: bool = True
    is_only_narrower: bool = False
    """It lies within its tolerance, and differs by having been summed or kept in a narrower dtype."""
    is_rounded_to_bf16: bool = False
    cause: Cause | None = None

    @property
    def excess(self) -> float:
        """Return the distance in tolerances."""
        return ratio_of_norms(self.distance, self.tolerance)


@dataclass(frozen=True, kw_only=True)
class TracedArms:
    baseline: Trace
    candidate: Trace
    facts: Mapping[str, Any]
    """About the candidate's model and layout."""
    is_drawn_alike: bool
    """Whether one seed should give both arms the same initial weights."""

    @functools.cached_property
    def weight_epsilon(self) -> float:
        """Return the epsilon of the baseline's narrowest weights, in which the activations are kept too."""
        weights = self.baseline.read(Section(0, "init")).values()
        return max(EPSILON.get(pieces[0].dtype, 0) for pieces in weights)


class SectionComparison:
    def __init__(self, arms: TracedArms, section: Section, tolerances: Tolerances) -> None:
        self._arms, self._section, self._tolerances = arms, section, tolerances
        self._baseline = arms.baseline.read(section._replace(resumed=False))
        self._candidate = arms.candidate.read(section)
        # An update is measured against the weight that it moves and the gradient that makes it.
        is_update = section.stage == "update"
        self._weights = arms.baseline.read(section._replace(stage="state")) if is_update else {}
        self._gradients = arms.baseline.read(section._replace(stage="clip")) if is_update else {}

    def __iter__(self) -> Iterator[Compared]:
        for name in {**self._baseline, **self._candidate}:
            if name in self._baseline and name in self._candidate:
                yield self._compare_tensor(name, self._baseline[name], self._candidate[name])
            elif self._must_be_in_both(name):
                owner = "baseline" if name in self._baseline else "candidate"
                yield replace(self._mismatch(name, f"only the {owner} has it"), is_in_both=False)

    def _must_be_in_both(self, name: str) -> bool:
        # Modules, and what an optimizer keeps, may go by other names in another implementation.
        # A script may keep its loss mask where it cannot be seen.
        if self._section.stage in ("forward", "clip") or name == LOSS_MASK:
            return False
        return PART not in name or (self._section.resumed and self._was_saved(name))

    def _was_saved(self, name: str) -> bool:
        return name not in self._candidate and name in self._arms.candidate.read(
            self._section._replace(resumed=False)
        )

    def _compare_tensor(self, name: str, old: list[Piece], new: list[Piece]) -> Compared:
        expected, stage = whole(old), self._section.stage
        if not np.isfinite(expected).all():
            raise InputError(
                f"The baseline is not finite at step {self._section.step} ({stage}: {name}), so there "
                "is nothing to compare with. Check its learning rate, and under fp16 its initial-loss-scale."
            )
        first_axis = int(name.partition(PART)[0] in VOCABULARY)
        if old[0].shape[first_axis:] != new[0].shape[first_axis:]:
            return self._mismatch(name, f"its shape is {new[0].shape}, and {old[0].shape} in the baseline")
        if stage == "init" and not self._arms.is_drawn_alike:
            return self._compare_by_spread(name, expected, new)
        least = self._least_tolerance(name, expected, old[0].dtype)
        tolerance = max(least, self._tolerances.of(self._section, name))
        if new[0].dtype == old[0].dtype and are_equal(expected, new):
            return Compared(
                section=self._section,
                name=name,
                distance=0,
                tolerance=tolerance,
                differs=False,
                is_bitwise_equal=True,
            )
        pair = Pair.of(expected, new)
        blocks = {
            block: distance
            for block, distance in pair.by_block(name, self._arms.facts["qkv_rows"]).items()
            if distance > max(least, self._tolerances.of(self._section, name, block))
        }
        is_narrower = stage != "forward" and EPSILON.get(new[0].dtype, 0) > EPSILON.get(old[0].dtype, 1)
        distance = pair.distance()
        is_far = distance > tolerance or bool(blocks)
        result = Compared(
            section=self._section,
            name=name,
            distance=distance,
            tolerance=tolerance,
            differs=is_far or is_narrower,
            is_only_narrower=is_narrower and not is_far,
            is_bitwise_equal=pair.is_bitwise_equal and not is_narrower,
        )
        if not result.differs:
            return result
        how = "summed" if stage == "gradient" else "kept"
        found = [f"{how} in {new[0].dtype}, and in {old[0].dtype} by the baseline"] if is_narrower else []
        found += self._signatures(name, pair)
        disagreeing = [
            f"{whose} replicas disagree"
            for whose, pieces in (("its", new), ("the baseline's", old))
            if stage not in ("batch", "forward") and replica_spread(pieces, whole(pieces)) > tolerance
        ]
        return replace(
            result,
            blocks={**blocks, **_differing_shards(pair, tolerance)},
            signatures=(*found, *disagreeing),
            is_rounded_to_bf16=stage == "state" and signatures.is_rounded_to_bf16(pair),
            cause="replicas" if disagreeing else None,
        )

    def _least_tolerance(self, name: str, expected: np.ndarray, dtype: str) -> float:
        stage = self._section.stage
        if stage == "batch":
            return 0.0
        least = LEAST_TOLERANCE if stage == "init" else max(LEAST_TOLERANCE, EPSILON.get(dtype, 0) / 2)
        if name.startswith(REPORTED):
            # Three reruns say little about one number, but a mean errs no more than its terms do.
            least = max(least, self._tolerances.of(self._section, TOKEN_LOSSES))
            # Megatron keeps some auxiliary losses in the activations' dtype.
            return least if name == LOSS else max(least, self._arms.weight_epsilon)
        if stage == "gradient":
            # Each micro-batch's part is rounded as the weights are, and each layout cuts the batch anew.
            return max(least, self._arms.weight_epsilon)
        if stage == "clip":
            # Each layout sums the norm in its own order, which no rerun of the baseline imitates.
            largest = max(math.prod(pieces[0].shape) for pieces in self._baseline.values())
            return max(least, EPSILON["float32"] * math.sqrt(largest))
        if stage == "update" and expected.any():
            # A weight moves in steps of its own last bit.
            weight = self._weights.get(f"{name}{PART}{MASTER}") or self._weights[name]
            return max(least, EPSILON["float32"] * norm(whole(weight)) / norm(expected))
        return least

    def _signatures(self, name: str, pair: Pair) -> Iterator[str]:
        stage = self._section.stage
        if stage == "batch":
            yield from signatures.of_batch(pair)
            return
        yield from (found := list(signatures.of_values(pair, self._arms.facts["degrees"])))
        if stage == "gradient" and not found and self._arms.weight_epsilon == EPSILON["bfloat16"]:
            yield from signatures.of_gradient(pair)
        if stage == "init":
            yield from signatures.of_init(pair)
        if stage == "update":
            yield from signatures.of_update(pair, whole(self._gradients[name]))

    def _compare_by_spread(self, name: str, expected: np.ndarray, new: list[Piece]) -> Compared:
        """Compare two draws of one distribution, which still agree in size, and from rank to rank."""
        drawn = whole(new)
        if spread := replica_spread(new, drawn):
            return Compared(
                section=self._section,
                name=name,
                distance=spread,
                signatures=("its replicas disagree",),
                cause="replicas",
            )
        old_size, new_size = (
            np.array([norm(values) / math.sqrt(values.size)]) for values in (expected, drawn)
        )
        distance = Pair.of_wholes(old_size, new_size, (1,)).distance()
        tolerance = _SPREAD_SIGMAS / math.sqrt(drawn.size)
        return Compared(
            section=self._section,
            name=name,
            distance=distance,
            tolerance=tolerance,
            differs=distance > tolerance,
            is_bitwise_equal=np.array_equal(expected, drawn),
            signatures=(f"drawn with a spread of {new_size[0]:.3g}, and {old_size[0]:.3g} in the baseline",),
        )

    def _mismatch(self, name: str, how: str) -> Compared:
        return Compared(section=self._section, name=name, distance=math.inf, signatures=(how,))


def _differing_shards(pair: Pair, tolerance: float) -> dict[str, float]:
    """Return the shards that differ, unless there are many and all do."""
    shards = pair.by_shard()
    differing = {shard: distance for shard, distance in shards.items() if distance > tolerance}
    return (
        differing
        if len(shards) > 1 and (len(differing) < len(shards) or len(shards) <= _MOST_SHARDS_LISTED)
        else {}
    )
