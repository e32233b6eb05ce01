"""Find the tensors whose copies on a job's ranks disagree."""

import functools
import math
from collections.abc import Iterator

from twinrun.analysis.recordings.recording import Recording
from twinrun.analysis.recordings.tolerance import SKETCH_ROUNDING, epsilon, output_tolerance, typical_size
from twinrun.analysis.tensors.distance import norm, ratio_of_norms
from twinrun.analysis.tensors.section import LEAST_TOLERANCE, Compared
from twinrun.formats.recording import Kind
from twinrun.formats.trace import Section

# Kernels that are not deterministic leave the copies a rounding apart, and Adam makes more of that.
_LEAST_GRADIENT_SPREAD, _LEAST_UPDATE_SPREAD = 1e-3, 0.1
_KINDS: tuple[Kind, ...] = ("weights", "gradient", "update")


class Replicas:
    def __init__(self, recording: Recording, whose: str = "", offset: int = 0) -> None:
        self._recording, self._whose, self.offset = recording, whose, offset

    def first_apart(self) -> list[Compared]:
        """Return the tensors that disagree where any first does, the farthest first."""
        for step in self._recording.steps if self._recording.header.ranks > 1 else ():
            for kind in _KINDS:
                apart = [
                    tensor
                    for tensor in self._apart(step, kind)
                    if kind != "gradient" or not self.is_reduced_late(tensor.name)
                ]
                if apart:
                    return sorted(apart, key=lambda divergence: -divergence.distance)
        return []

    def reduced_late(self, step: int) -> set[str]:
        """Name the gradients that the optimizer itself reduces, so that each rank's is only a part."""
        apart = self._apart(step, "gradient") if self._recording.header.ranks > 1 else ()
        return {tensor.name for tensor in apart if self.is_reduced_late(tensor.name)}

    def is_reduced_late(self, name: str) -> bool:
        return name in self._moved_alike

    @functools.cached_property
    def _moved_alike(self) -> set[str]:
        updates = [
            update
            for step in self._recording.steps
            for update in self._recording.sketches(step, "update").items()
        ]
        moved = {name for name, update in updates if update.numbers.any()}
        return moved - {
            name
            for name, update in updates
            if update.spread > _LEAST_GRADIENT_SPREAD * norm(update.parts[None])
        }

    def _apart(self, step: int, kind: Kind) -> Iterator[Compared]:
        sketches, bits = self._recording.sketches(step, kind), self._recording.bits
        if not any(sketch.spread for sketch in sketches.values()):
            return
        weights, typical = self._recording.sketches(step, "weights"), typical_size(sketches)
        is_initial = kind == "weights" and step == self._recording.steps[0]
        for name, sketch in sketches.items():
            size = norm(sketch.parts[None])
            rounding = max(SKETCH_ROUNDING, epsilon(sketch.place.bits)) * norm(
                weights.get(name, sketch).parts[None]
            )
            if kind == "gradient":
                share = max(_LEAST_GRADIENT_SPREAD, output_tolerance(bits))
                allowed = share * max(size, typical * math.sqrt(sketch.values))
            elif kind == "update":
                allowed = max(_LEAST_UPDATE_SPREAD * size, rounding)
            else:
                update = self._recording.sketches(step, "update").get(name)
                moved = _LEAST_UPDATE_SPREAD * (step - 1) * norm(update.parts[None]) if update else 0
                allowed = max(LEAST_TOLERANCE * size, rounding, moved)
            if sketch.spread > allowed:
                distance, recorded_step = ratio_of_norms(sketch.spread, size), step + self.offset
                words = [f"{self._whose}replicas disagree by {100 * distance:.3g} %"]
                words += ["or they are shards, cut in a way that the recorder cannot place"] * is_initial
                sections = {
                    "gradient": Section(recorded_step, "gradient"),
                    "update": Section(recorded_step, "update"),
                }
                yield Compared(
                    section=sections.get(
                        kind, Section(0, "init") if is_initial else Section(recorded_step - 1, "state")
                    ),
                    name=name,
                    distance=distance,
                    tolerance=ratio_of_norms(allowed, size),
                    signatures=tuple(words),
                    cause="replicas",
                )
