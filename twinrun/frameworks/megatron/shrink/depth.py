"""Choose the fewest layers that put one of each kind on each pipeline stage, real or virtual."""

import itertools
from collections.abc import Sequence
from typing import Any

from twinrun.errors import InputError
from twinrun.formats.spec import Flags
from twinrun.frameworks.megatron.arms import flags, parallelism
from twinrun.frameworks.megatron.arms.layer_lists import EVERY_NTH, expanded, marks_by_layer

_LAYOUT, _PER_VIRTUAL, _VIRTUAL = (
    "pipeline-model-parallel-layout",
    "num-layers-per-virtual-pipeline-stage",
    "num-virtual-stages-per-pipeline-rank",
)
_UNEVEN = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
_COUNTED_AS_LAYERS = ("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split")
_FEWEST_LAYERS, _MOST_LAYERS = 2, 64


def shrunken(full_arms: Sequence[Flags], arms: Sequence[Flags]) -> list[dict[str, Any]]:
    """Return new values for each arm's flags of depth. `full_arms` have their full degrees."""
    kinds = [list(dict.fromkeys(_layer_kinds(arm))) for arm in full_arms]
    least = max(map(len, kinds))
    for count in range(max(least, _FEWEST_LAYERS), _MOST_LAYERS):
        stages = [_stage_flags(full, arm, count, least) for full, arm in zip(full_arms, arms, strict=True)]
        if None not in stages:
            return [
                (stage_flags or {}) | _layer_flags(full, arm, arm_kinds, count)
                for full, arm, stage_flags, arm_kinds in zip(full_arms, arms, stages, kinds, strict=True)
            ]
    raise InputError(f"No model of up to {_MOST_LAYERS} layers fits both arms' pipelines. Add shrink=false.")


def layer_count(arm: Flags) -> int:
    return len(_layer_kinds(arm))


def _layer_kinds(arm: Flags) -> list[Any]:
    """Return a key for each layer, which is equal for layers of one kind."""
    if pattern := _pattern(arm):
        return list(pattern.partition("/")[0].replace("|", ""))
    count = flags.count(arm, "num-layers")
    columns = [marks_by_layer(name, arm[name], count) for name in EVERY_NTH if name in arm]
    return list(zip(*columns, strict=True)) or [()] * count


def _pattern(arm: Flags) -> str:
    return next((str(arm[name]) for name in parallelism.PATTERNS if name in arm), "")


def _chunk_count(full: Flags, arm: Flags) -> int:
    """Count the shrunken pipeline's stages, with two virtual ones each if the recipe has any."""
    stages = flags.count(arm, parallelism.PIPELINE)
    cuts = expanded(str(full.get(_LAYOUT, ""))).count("|") + _pattern(full).count("|")
    has_virtual = (
        cuts >= flags.count(full, parallelism.PIPELINE)
        or flags.count(full, _VIRTUAL) > 1
        or _PER_VIRTUAL in full
    )
    return stages * 2 if has_virtual and stages > 1 else stages


def _stage_flags(full: Flags, arm: Flags, count: int, least: int) -> dict[str, Any] | None:
    """Return the flags that split `count` layers as the recipe does, or None if none can.

    Every chunk must get at least `least` layers.
    """
    chunks, stages = _chunk_count(full, arm), flags.count(arm, parallelism.PIPELINE)
    changes: dict[str, Any] = {_VIRTUAL: chunks // stages} if _VIRTUAL in arm and stages > 1 else {}
    if "microbatch-group-size-per-virtual-pipeline-stage" in arm:
        changes["microbatch-group-size-per-virtual-pipeline-stage"] = stages + 1
    if _LAYOUT in arm:
        return _layout_flag(expanded(str(arm[_LAYOUT])).replace(",", ""), chunks, count, least)
    if uneven := [name for name in _UNEVEN if name in arm]:
        short = least * chunks // stages
        changes[uneven[0]] = short
        rest, others = count - short, stages - 1
        changes |= dict.fromkeys(uneven[1:], rest // others)
        return changes if rest > short * others and rest % (others * chunks // stages) == 0 else None
    extra = sum(name in arm for name in _COUNTED_AS_LAYERS)
    per_chunk, remainder = divmod(count + extra, chunks)
    if remainder or per_chunk - bool(extra) < least:
        return None
    return changes | ({_PER_VIRTUAL: per_chunk} if _PER_VIRTUAL in arm else {})


def _layout_flag(layout: str, chunks: int, count: int, least: int) -> dict[str, Any] | None:
    """Return a pipeline layout string for `count` layers, or None if they do not divide evenly."""
    old = layout.split("|")
    new = [""] * chunks
    # A chunk that held only the embedding, or only MTP and the loss, still does.
    filled = range("t" not in old[0], chunks - ("t" not in old[-1]))
    if not filled:
        filled = range(chunks)
    per_chunk, remainder = divmod(count, len(filled))
    if remainder or per_chunk < least:
        return None
    for index in filled:
        new[index] = "t" * per_chunk
    return {_LAYOUT: f"E{'|'.join(new)}{'m' * layout.count('m')}L"}


def _layer_flags(full: Flags, arm: Flags, kinds: list[Any], count: int) -> dict[str, Any]:
    """Return the flags that give the model `count` layers, which cycle through `kinds`."""
    layers = list(itertools.islice(itertools.cycle(kinds), count))
    changes: dict[str, Any] = {"num-layers": count} if "num-layers" in arm else {}
    if "recompute-num-layers" in arm:
        changes["recompute-num-layers"] = 1
    if not (pattern := _pattern(arm)):
        names = [name for name in EVERY_NTH if name in arm]
        columns = zip(names, zip(*layers, strict=True), strict=True)
        return changes | {name: f"[{','.join(map(str, column))}]" for name, column in columns}
    size = count // _chunk_count(full, arm) if "|" in pattern else count
    main = "|".join("".join(layers[start : start + size]) for start in range(0, count, size))
    name = next(name for name in parallelism.PATTERNS if name in arm)
    return changes | {name: main + "".join(pattern.partition("/")[1:])}
