"""Match the weights of two implementations by their values, where their names differ."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from twinrun.analysis.recordings.assembly import Sketch
from twinrun.analysis.recordings.tolerance import Sketches
from twinrun.analysis.tensors.distance import relative_difference
from twinrun.formats.trace import PART

# Unrelated weights lie about 1.4 apart, and a weight and its copy in bf16 0.002.
_SAME = 0.03
_MOST_FUSED = 4
_NEIGHBORS = 8

Form = Literal["same", "fused", "transposed"]


@dataclass(frozen=True)
class Match:
    """Weights that hold the same values. Fused ones have them in other rows, or in one tensor for several."""

    baseline: tuple[str, ...]
    candidate: tuple[str, ...]
    form: Form = "same"

    @property
    def name(self) -> str:
        return " + ".join(self.candidate)


def match_weights(
    old: Sketches, new: Sketches, orders: Sequence[Mapping[str, int]], gradients: Sequence[Sketches]
) -> list[Match]:
    """Match the weights that only one side has by name. `orders` say when each side calls each module."""
    ours = {name: sketch for name, sketch in old.items() if name not in new}
    theirs = {name: sketch for name, sketch in new.items() if name not in old}
    matches: list[Match] = []

    def accept(proposed: Iterable[Match]) -> None:
        for match in list(proposed):
            if ours.keys() >= set(match.baseline) and theirs.keys() >= set(match.candidate):
                matches.append(match)
                for side, names in ((ours, match.baseline), (theirs, match.candidate)):
                    for name in names:
                        del side[name]

    accept(_drawn(ours, theirs))
    accept(_fused(ours, theirs))
    accept(_biases(matches))
    accept(_constants(ours, theirs, orders, gradients))
    return matches


def renamed(sketches: Sketches, matches: Sequence[Match], *, is_candidate: bool) -> Sketches:
    """Give one side's sketches the candidate's names, and a form that both sides have."""
    if not matches:
        return sketches
    by_first = {(match.candidate if is_candidate else match.baseline)[0]: match for match in matches}
    matched = {name for match in matches for name in (match.candidate if is_candidate else match.baseline)}
    found = {}
    for name, sketch in sketches.items():
        weight, joint, part = name.partition(PART)
        if weight not in matched:
            found[name] = sketch
        elif match := by_first.get(weight):
            members = [
                f"{member}{joint}{part}" for member in (match.candidate if is_candidate else match.baseline)
            ]
            if all(member in sketches for member in members):
                parts = [sketches[member] for member in members]
                found[f"{match.name}{joint}{part}"] = _in_common_form(parts, match.form, is_candidate)
    return found


def module_of(weight: str) -> str:
    return weight.rpartition(".")[0]


def _in_common_form(parts: Sequence[Sketch], form: Form, is_candidate: bool) -> Sketch:
    first = parts[0]
    if form == "same":
        return first
    if form == "fused":
        row = np.sum([part.summary[0] for part in parts], 0)
        shape = (sum(part.place.shape[0] for part in parts), *first.place.shape[1:])
    else:
        row = np.concatenate(first.summary[2:0:-1] if is_candidate else first.summary[1:])
        shape = first.place.shape[:: -1 if is_candidate else 1]
    return replace(first, numbers=row[None, None], place=replace(first.place, shape=shape, blocks=()))


def _is_same(old: Sketch, new: Sketch) -> bool:
    return (
        old.place.shape == new.place.shape and relative_difference(old.parts[None], new.parts[None]) < _SAME
    )


def _drawn(old: Sketches, new: Sketches) -> Iterator[Match]:
    """Match matrices. Norms' gains and biases are often all alike, and wait for `_constants`."""
    matrices = {name: sketch for name, sketch in old.items() if len(sketch.place.shape) > 1}
    for name, sketch in new.items():
        equals = [other for other in matrices if _is_same(matrices[other], sketch)]
        if len(equals) == 1:
            yield Match((equals[0],), (name,))
        for other in matrices if not equals and len(sketch.summary) > 1 else ():
            if len(matrices[other].summary) > 1 and _is_same(
                _in_common_form([matrices[other]], "transposed", False),
                _in_common_form([sketch], "transposed", True),
            ):
                yield Match((other,), (name,), "transposed")


def _fused(old: Sketches, new: Sketches) -> Iterator[Match]:
    yield from (Match(parts, (whole,), "fused") for whole, parts in _fusions(new, old))
    yield from (Match((whole,), parts, "fused") for whole, parts in _fusions(old, new))


def _fusions(wholes: Sketches, pieces: Sketches) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Find matrices whose rows are those of a few neighbors on the other side, in any order."""
    names = [name for name, sketch in pieces.items() if len(sketch.summary) > 1 and sketch.numbers.any()]
    by_shape: dict[tuple[int, ...], list[tuple[tuple[str, ...], np.ndarray]]] = {}
    for index, first in enumerate(names):
        columns = pieces[first].place.shape[1:]
        near = [
            name for name in names[index + 1 : index + _NEIGHBORS] if pieces[name].place.shape[1:] == columns
        ]
        for others in (
            group for count in range(_MOST_FUSED) for group in itertools.combinations(near, count)
        ):
            parts = [pieces[name] for name in (first, *others)]
            shape = (sum(part.place.shape[0] for part in parts), *columns)
            by_shape.setdefault(shape, []).append(
                ((first, *others), np.sum([part.summary[0] for part in parts], 0))
            )
    for name, whole in wholes.items():
        for members, row in by_shape.get(whole.place.shape, ()) if len(whole.summary) > 1 else ():
            if relative_difference(row, whole.summary[0]) < _SAME:
                yield name, members
                break


def _biases(matches: Sequence[Match]) -> Iterator[Match]:
    for match in matches:
        ours, theirs = (
            tuple(f"{module_of(name)}.bias" for name in side) for side in (match.baseline, match.candidate)
        )
        yield Match(ours, theirs, "fused" if match.form == "fused" else "same")


def _constants(
    old: Sketches, new: Sketches, orders: Sequence[Mapping[str, int]], gradients: Sequence[Sketches]
) -> Iterator[Match]:
    """Among equal tensors, go by the order of the calls, or failing that by the nearest gradient."""
    is_ordered = all(
        module_of(name) in order for side, order in zip((old, new), orders, strict=True) for name in side
    )
    free = sorted(old, key=lambda name: orders[0].get(module_of(name), 0))
    for name in sorted(new, key=lambda name: orders[1].get(module_of(name), 0)):
        distances = {
            other: relative_difference(old[other].parts[None], new[name].parts[None])
            for other in free
            if _is_same(old[other], new[name])
        }
        equals = [other for other, distance in distances.items() if distance <= 2 * min(distances.values())]
        if not is_ordered and name in gradients[1] and all(other in gradients[0] for other in equals):
            gradient = gradients[1][name].parts[None]
            equals.sort(key=lambda other: relative_difference(gradients[0][other].parts[None], gradient))
        if equals:
            free.remove(equals[0])
            yield Match((equals[0],), (name,))
