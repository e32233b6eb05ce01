"""Take the parallelism out of a recipe, or shrink it, by the rules that hold for Megatron's flags.

Bridge's settings have the names of those flags. So they are turned into flags, changed, and spelled as
overrides again.
"""

import ast
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from twinrun.formats.spec import Flags, Settings
from twinrun.frameworks.megatron.arms import flags, parallelism
from twinrun.frameworks.megatron.shrink import degrees, depth, is_large, schedule, widths

_SECTIONS = ("model", "train", "optimizer", "scheduler", "ddp", "comm_overlap")
_LAYOUT = "pipeline-model-parallel-layout"
_FLAG_OF_FIELD = {
    "num_moe_experts": "num-experts",
    "virtual_pipeline_model_parallel_size": "num-virtual-stages-per-pipeline-rank",
    "num_layers_in_first_pipeline_stage": "decoder-first-pipeline-num-layers",
    "num_layers_in_last_pipeline_stage": "decoder-last-pipeline-num-layers",
    "microbatch_group_size_per_vp_stage": "microbatch-group-size-per-virtual-pipeline-stage",
}
# These are on by default, and act only under another switch.
_IDLE_BY_ITSELF = re.compile(r"(megatron-)?fsdp-.*|tp-comm-(?!overlap$).*")
_LETTERS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
# These fields have values in every model, and only these models read them.
_READ_ONLY_WITH = {
    "mamba-": parallelism.PATTERNS,
    "linear-": ("experimental-attention-variant",),
    "moe-": ("num-experts",),
}
_WHEN_REMOVED: dict[str, Any] = {
    **dict.fromkeys(
        (
            parallelism.TENSOR,
            parallelism.PIPELINE,
            parallelism.CONTEXT,
            parallelism.EXPERT,
            parallelism.INSTANCES,
        ),
        1,
    ),
    **dict.fromkeys(("lr-warmup-iters", "lr-warmup-samples"), 0),
    **dict.fromkeys((_LAYOUT, parallelism.EXPERT_TENSOR, "hierarchical-context-parallel-sizes"), None),
    **dict.fromkeys((flag for flag in _FLAG_OF_FIELD.values() if flag != "num-experts"), None),
    **dict.fromkeys(("tensor-parallel-num-weight-shards", parallelism.EXPERT_SHARDS), None),
    **dict.fromkeys(("train-samples", "lr-decay-iters", "lr-decay-samples", "lr-wsd-decay-samples"), None),
    "rampup-batch-size": None,
}
"""What a setting becomes without its flag. A switch goes off, and any other keeps its value."""
_MOCK_DATA = ("dataset.blend=null", "dataset.blend_per_split=null", "tokenizer.tokenizer_type=NullTokenizer")
_DEFAULT_VOCABULARY = 32_000


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Both arms, with the overrides that make them and the ranks that each runs on."""

    overrides: list[list[str]]
    world_sizes: list[int]
    name: str = ""
    """Such as `TP2 x EP2`. It is empty for arms at their full size."""


def full_size(settings: Sequence[Settings], parallel: Sequence[bool]) -> Layout:
    arms = _arms(settings, parallel)
    shared = math.lcm(*map(flags.fewest_ranks, arms))
    return Layout(
        overrides=[list(_overrides(old, new)) for old, new in zip(settings, arms, strict=True)],
        world_sizes=[shared if is_parallel else 1 for is_parallel in parallel],
    )


def is_too_large_for_a_cpu(settings: Sequence[Settings], parallel: Sequence[bool]) -> bool:
    arms = _arms(settings, parallel)
    return any(map(is_large, arms)) or math.lcm(*map(flags.fewest_ranks, arms)) > degrees.MOST_RANKS


def shrunken(settings: Sequence[Settings], parallel: Sequence[bool], steps: int | None) -> list[Layout]:
    """Return as few small layouts as hold every kind of parallelism in the arms."""
    whole, layouts = _arms(settings, parallel), []
    for small in degrees.small_layouts(whole):
        arms = small.arms
        for part in (depth.shrunken, widths.shrunken):
            arms = [
                flags.without_unset(arm_flags | new)
                for arm_flags, new in zip(arms, part(whole, arms), strict=True)
            ]
        world_sizes = [small.world_size if is_parallel else 1 for is_parallel in parallel]
        overrides = [
            [
                *_overrides(old, new),
                *_MOCK_DATA,
                f"tokenizer.vocab_size={new['vocab-size']}",
                f"dataset.seq_length={new['seq-length']}",
            ]
            for old, new in zip(settings, schedule.shrunken(arms, world_sizes, steps), strict=True)
        ]
        layouts.append(Layout(overrides=overrides, world_sizes=world_sizes, name=small.name))
    return layouts


def goes_with_parallelism(key: str) -> bool:
    return parallelism.goes_with_any(_flag_of(key))


def _flag_of(key: str) -> str:
    field = key.partition(".")[2]
    return _FLAG_OF_FIELD.get(field, field.replace("_", "-"))


def _keys(settings: Settings) -> list[str]:
    keys = (key for key in settings if key.count(".") == 1 and key.partition(".")[0] in _SECTIONS)
    return [key for key in keys if not _IDLE_BY_ITSELF.fullmatch(_flag_of(key))]


def _arms(settings: Sequence[Settings], parallel: Sequence[bool]) -> list[Flags]:
    return [
        _as_flags(arm_settings) if is_parallel else parallelism.without_any(_as_flags(arm_settings))
        for arm_settings, is_parallel in zip(settings, parallel, strict=True)
    ]


def _as_flags(settings: Settings) -> Flags:
    found: dict[str, Any] = {}
    for key in reversed(_keys(settings)):
        if (text := settings[key]) not in ("None", "False", "[]", "0"):
            found[_flag_of(key)] = True if text == "True" else int(text) if text.isdecimal() else text
    if str(found.get(_LAYOUT)).startswith("["):
        stages = ast.literal_eval(found[_LAYOUT])
        found[_LAYOUT] = "|".join("".join(map(_LETTERS.__getitem__, stage)) for stage in stages)
    if "num-query-groups" in found:
        found["group-query-attention"] = True
    if "vocab-size" not in found:
        size = settings.get("tokenizer.vocab_size", "")
        found["vocab-size"] = int(size) if size.isdecimal() else _DEFAULT_VOCABULARY
    for prefix, readers in _READ_ONLY_WITH.items():
        if not found.keys() & readers:
            found = {name: value for name, value in found.items() if not name.startswith(prefix)}
    return found


def _overrides(settings: Settings, new: Mapping[str, Any]) -> Iterator[str]:
    old = _as_flags(settings)
    for key in _keys(settings):
        flag = _flag_of(key)
        if new.get(flag) == old.get(flag):
            continue
        if flag in new:
            is_pattern = isinstance(new[flag], str) and not new[flag].startswith("[")
            yield f"{key}='{new[flag]}'" if is_pattern else f"{key}={new[flag]}"
        elif settings[key] == "True" or flag in _WHEN_REMOVED:
            if str(value := _WHEN_REMOVED.get(flag, False)) == settings[key]:
                continue
            yield f"{key}={'null' if value is None else value}"
