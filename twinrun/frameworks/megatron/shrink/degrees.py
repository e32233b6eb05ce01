"""Share out a recipe's kinds of parallelism over as few small layouts as hold them all."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from twinrun.errors import InputError
from twinrun.formats.spec import SHARDS, Flags
from twinrun.frameworks.megatron.arms import flags, parallelism

MOST_RANKS = 4

_DEGREES = {
    "TP": parallelism.TENSOR,
    "GTP": SHARDS,
    "CP": parallelism.CONTEXT,
    "PP": parallelism.PIPELINE,
    "EP": parallelism.EXPERT,
    "expert TP": parallelism.EXPERT_TENSOR,
    "expert GTP": parallelism.EXPERT_SHARDS,
    "optimizer instances": parallelism.INSTANCES,
}
_DATA = "DP"
Degrees = dict[str, int]


@dataclass(frozen=True, kw_only=True)
class SmallLayout:
    arms: list[Flags]
    world_size: int
    name: str


def small_layouts(arms: Sequence[Flags]) -> list[SmallLayout]:
    """Choose layouts of at most four ranks that together have every kind of parallelism of the arms.

    Full layouts that fit are kept. Otherwise each kind gets degree 2, or 2 and 4 where the arms differ.
    """
    full = list(map(_degrees, arms))
    if world_size(arms) <= MOST_RANKS:
        return [_layout(list(arms), full, world_size(arms))]
    kinds = [kind for kind in (*_DEGREES, _DATA) if any(arm[kind] > 1 for arm in full)]
    choices = {}
    for size in range(len(kinds), 0, -1):
        for chosen in itertools.combinations(kinds, size):
            small = [_small_degrees(arm, full, chosen) for arm in full]
            placed = [_with_degrees(arm, degrees) for arm, degrees in zip(arms, small, strict=True)]
            ranks = math.lcm(*map(_ranks_needed, placed, small))
            # A pass in which the arms have become equal would test nothing.
            is_a_test = placed[0] != placed[1] or arms[0] == arms[1]
            if ranks <= MOST_RANKS and is_a_test and _is_valid_combination(chosen, kinds, full):
                choices[chosen] = _layout(placed, small, ranks)
    layouts: list[SmallLayout] = []
    uncovered = set(kinds)
    while uncovered:
        best = max(choices, key=lambda chosen: len(uncovered.intersection(chosen)), default=())
        if not uncovered.intersection(best):
            # What both arms share and cannot fit beside their difference is listed among the changes.
            if layouts and all(full[0][kind] == full[1][kind] for kind in uncovered):
                break
            raise InputError(
                f"The arms' {' and '.join(sorted(uncovered))} cannot be shrunk to {MOST_RANKS} ranks. "
                "Add shrink=false, with degrees that fit this machine."
            )
        layouts.append(choices[best])
        uncovered -= set(best)
    return layouts


def world_size(arms: Sequence[Flags]) -> int:
    """Return the fewest ranks on which everything that the arms' flags ask for has an effect."""
    return math.lcm(*(_ranks_needed(arm, _degrees(arm)) for arm in arms))


def is_only_gtp(arm: Flags) -> bool:
    return all(degree == 1 for kind, degree in _degrees(arm).items() if kind != "GTP")


def is_unused_parallelism_flag(name: str, arms: Sequence[Flags]) -> bool:
    """Tell whether the flag belongs to a kind of parallelism that neither arm has."""
    kinds = [kind for kind in _DEGREES if parallelism.FLAGS[kind].fullmatch(name)]
    return any(all(_degrees(arm)[kind] == 1 for arm in arms) for kind in kinds)


def same_layers(pattern: str, arms: Sequence[Flags]) -> bool:
    """Tell whether the arms' values of this layer pattern differ only in their pipeline cuts."""
    return len({str(arm.get(pattern)).replace("|", "") for arm in arms}) == 1


def _degrees(arm: Flags) -> Degrees:
    tensor = flags.count(arm, parallelism.TENSOR)
    expert_tensor = flags.count(arm, parallelism.EXPERT_TENSOR, tensor)
    degrees = {kind: flags.count(arm, name) for kind, name in _DEGREES.items()}
    # Megatron's flags count a weight's shards with those of tensor parallelism.
    degrees["GTP"] = max(1, degrees["GTP"] // tensor)
    degrees["expert GTP"] = max(1, degrees["expert GTP"] // expert_tensor)
    degrees["expert TP"] = expert_tensor if "num-experts" in arm else 1
    # Only a sharded optimizer or an overlapped reduction makes data ranks a kind of their own.
    return degrees | {_DATA: 2 if parallelism.needs_data_ranks(arm) else 1}


def _small_degrees(degrees: Degrees, full: Sequence[Degrees], chosen: Sequence[str]) -> Degrees:
    """Give each chosen kind a small degree that keeps the arms' order, and every other kind 1."""

    def small(kind: str) -> int:
        lower = {arm[kind] for arm in full if 1 < arm[kind] < degrees[kind]}
        return 2 * 2 ** len(lower) if kind in chosen and degrees[kind] > 1 else 1

    return {kind: small(kind) for kind in degrees}


def _is_valid_combination(chosen: Sequence[str], kinds: Sequence[str], full: Sequence[Degrees]) -> bool:
    """Tell whether these kinds can share a layout without the others.

    Optimizer instances need data ranks. Experts that are cut as the other layers are must stay so.
    """
    if "optimizer instances" in chosen and _DATA not in chosen and len(chosen) > 1:
        return False
    if "expert TP" in kinds and all(degrees["expert TP"] == degrees["TP"] for degrees in full):
        return ("TP" in chosen) == ("expert TP" in chosen)
    return True


def _with_degrees(arm: Flags, degrees: Degrees) -> Flags:
    placed = parallelism.without(arm, *(kind for kind in _DEGREES if degrees[kind] == 1))
    sizes = degrees | {
        "GTP": degrees["GTP"] * degrees["TP"],
        "expert GTP": degrees["expert GTP"] * degrees["expert TP"],
    }
    placed |= {name: sizes[kind] for kind, name in _DEGREES.items() if degrees[kind] > 1}
    if "num-experts" in arm and degrees["TP"] > 1:
        placed[parallelism.EXPERT_TENSOR] = degrees["expert TP"]
    if "hierarchical-context-parallel-sizes" in placed:
        placed["hierarchical-context-parallel-sizes"] = [2, degrees["CP"] // 2]
    return placed


def _ranks_needed(arm: Flags, degrees: Degrees) -> int:
    dense = math.prod(degrees[kind] for kind in ("TP", "GTP", "CP", "PP", _DATA, "optimizer instances"))
    experts = math.prod(
        degrees[kind] for kind in ("EP", "expert TP", "expert GTP", "PP", "optimizer instances")
    )
    return math.lcm(flags.fewest_ranks(arm), dense, experts)


def _layout(arms: list[Flags], degrees: Sequence[Degrees], ranks: int) -> SmallLayout:
    largest = {kind: max(arm[kind] for arm in degrees) for kind in degrees[0]}
    named = [f"{kind}{' ' * kind.islower()}{degree}" for kind, degree in largest.items() if degree > 1]
    return SmallLayout(arms=arms, world_size=ranks, name=" x ".join(named) or "one rank")
