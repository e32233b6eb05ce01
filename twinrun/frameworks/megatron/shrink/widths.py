"""Choose small sizes that divide evenly among the shards exactly where the recipe's own sizes do."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from twinrun.errors import InputError
from twinrun.formats.spec import SHARDS, Flags
from twinrun.frameworks.megatron.arms import flags, parallelism, surroundings

_HIDDEN, _CHANNELS, _MOST_HEADS_A_GROUP, _LEAST_VOCABULARY = 64, 16, 8, 256
_AT_MOST = {
    **{"hidden-size": _HIDDEN, "kv-channels": _CHANNELS, "seq-length": 32, "max-position-embeddings": 32},
    **{"ffn-hidden-size": 128, "moe-ffn-hidden-size": 32, "moe-shared-expert-intermediate-size": 48},
    **{"moe-latent-size": 32, "moe-router-topk": 2, "moe-router-num-groups": 2},
    **{"q-lora-rank": 32, "kv-lora-rank": 24, "qk-head-dim": 16, "qk-pos-emb-head-dim": 8, "v-head-dim": 16},
    **{"mamba-head-dim": 16, "mamba-state-dim": 16, "mamba-num-heads": 8, "mamba-num-groups": 4},
    **{"linear-key-head-dim": 16, "linear-value-head-dim": 16},
    **{"linear-num-key-heads": 4, "linear-num-value-heads": 8},
    **{"dsa-indexer-n-heads": 4, "dsa-indexer-head-dim": 16, "dsa-indexer-topk": 16},
    "make-vocab-size-divisible-by": 8,
}
# Megatron's defaults for these are large, so they are set wherever their model is asked for.
_SIZES_BY_MODEL_FLAG = {
    "multi-latent-attention": ("kv-lora-rank", "qk-head-dim", "qk-pos-emb-head-dim", "v-head-dim"),
    "linear-attention-freq": tuple(name for name in _AT_MOST if name.startswith("linear-")),
    **dict.fromkeys(parallelism.PATTERNS, ("mamba-head-dim", "mamba-state-dim", "mamba-num-groups")),
    "hidden-size": ("make-vocab-size-divisible-by",),
}
_FFN_SIZES = ("ffn-hidden-size", "moe-ffn-hidden-size", "moe-shared-expert-intermediate-size")
_MOST_WINDOW = 8


def shrunken(full_arms: Sequence[Flags], arms: Sequence[Flags]) -> list[dict[str, Any]]:
    """Return new values for each arm's flags of width. `full_arms` have their full degrees."""
    changes = [_capped_sizes(arm) | _experts(arm, arms) for arm in arms]
    for name in _FFN_SIZES:
        if all(name in arm for arm in arms):
            size = _ffn_size(name, full_arms, arms, changes[0][name])
            changes = [new | {name: size} for new in changes]
    groups = _query_groups(full_arms, arms)
    changes = [new | _heads(arm, groups, arms) for arm, new in zip(arms, changes, strict=True)]
    vocabulary = _vocabulary(full_arms, [arm | new for arm, new in zip(arms, changes, strict=True)])
    return [new | {"vocab-size": vocabulary, "padded-vocab-size": None} for new in changes]


def lost_properties(full_arms: Sequence[Flags], arms: Sequence[Flags]) -> Iterator[str]:
    """Describe each uneven split of the full recipe that the shrunken one no longer has.

    An even number of rows always divides between two shards.
    """
    if any(
        _qkv_rows(full) % _shards(full) and not _qkv_rows(arm) % _shards(arm)
        for full, arm in zip(full_arms, arms, strict=True)
    ):
        yield "the QKV weight's rows now divide among its shards, and at full size they do not"


def rough_parameters(arm: Flags, layers: int) -> int:
    hidden = flags.count(arm, "hidden-size")
    ffn = flags.count(arm, "ffn-hidden-size", 4 * hidden)
    mlp = flags.count(arm, "num-experts") * flags.count(arm, "moe-ffn-hidden-size", ffn)
    return hidden * (layers * (2 * _qkv_rows(arm) + 3 * mlp) + 2 * flags.count(arm, "vocab-size"))


def _capped_sizes(arm: Flags) -> dict[str, Any]:
    needed = {name for model, names in _SIZES_BY_MODEL_FLAG.items() if model in arm for name in names}
    sizes: dict[str, Any] = {
        name: min(flags.count(arm, name, most), most)
        for name, most in _AT_MOST.items()
        if name in needed | arm.keys()
    }
    if "window-size" in arm:
        sides = str(arm["window-size"]).strip("()[] ").split(",")
        sizes["window-size"] = ",".join(str(min(int(side), _MOST_WINDOW)) for side in sides)
    if "mup-base-hidden-size" in arm:
        multiple = flags.count(arm, "hidden-size") / flags.count(arm, "mup-base-hidden-size")
        sizes["mup-base-hidden-size"] = max(1, round(sizes["hidden-size"] / multiple))
    return sizes


def _experts(arm: Flags, arms: Sequence[Flags]) -> dict[str, Any]:
    if "num-experts" not in arm:
        return {}
    ranks = math.lcm(*(flags.count(other, parallelism.EXPERT) for other in arms))
    changes = {"num-experts": min(flags.count(arm, "num-experts"), max(4, 2 * ranks))}
    if "moe-router-group-topk" in arm:
        groups = flags.count(arm, "moe-router-num-groups")
        changes["moe-router-group-topk"] = (
            1 if flags.count(arm, "moe-router-group-topk") < groups else min(groups, 2)
        )
    return changes


def _ffn_size(name: str, full_arms: Sequence[Flags], arms: Sequence[Flags], most: int) -> int:
    def fits(size: int) -> bool:
        return all(
            size % flags.count(arm, parallelism.TENSOR)
            == size % flags.count(arm, parallelism.EXPERT_TENSOR)
            == 0
            and (
                SHARDS not in arm
                or _divides(size, _shards(arm)) == _divides(flags.count(full, name), _shards(full))
            )
            for full, arm in zip(full_arms, arms, strict=True)
        )

    return _first_fitting(range(most, 2 * most), fits, name)


def _query_groups(full_arms: Sequence[Flags], arms: Sequence[Flags]) -> int:
    """Choose a number of query groups that a shard holds whole only if the recipe's does.

    That decides whether Muon sees q, k and v apart.
    """

    def fits(groups: int) -> bool:
        for full, arm in zip(full_arms, arms, strict=True):
            tensor, was = flags.count(arm, parallelism.TENSOR), _groups(full)
            cuts = {(tensor, flags.count(full, parallelism.TENSOR)), (_shards(arm), _shards(full))}
            if any(now > 1 and _divides(groups, now) != _divides(was, then) for now, then in cuts):
                return False
            if groups % tensor and tensor % groups:
                return False
        return True

    if all(_groups(full) == flags.count(full, "num-attention-heads") for full in full_arms):
        return _first_fitting((4, 8), fits, "num-attention-heads", otherwise=4)
    most = min(_groups(full) for full in full_arms)
    return _first_fitting((2, 4, 1) if most > 1 else (1,), fits, "num-query-groups")


def _heads(arm: Flags, groups: int, arms: Sequence[Flags]) -> dict[str, Any]:
    heads_a_group = min(flags.count(arm, "num-attention-heads") // _groups(arm), _MOST_HEADS_A_GROUP)
    ranks = math.lcm(*(flags.count(other, parallelism.TENSOR) for other in arms))
    heads = math.lcm(groups * heads_a_group, ranks)
    changes = {"num-attention-heads": heads, "kv-channels": min(_channels(arm), _CHANNELS)}
    return changes | ({"num-query-groups": groups} if "num-query-groups" in arm else {})


def _vocabulary(full_arms: Sequence[Flags], arms: Sequence[Flags]) -> int:
    """Choose a small vocabulary that is padded in the same arms as the recipe's."""

    def padding(size: int, pair: Sequence[Flags]) -> tuple[bool, ...]:
        rows = [-size % surroundings.vocabulary_step(arm) for arm in pair]
        is_cut = len({surroundings.vocabulary_step(arm) for arm in arms}) > 1
        return *map(bool, rows), is_cut and rows[0] != rows[1]

    wanted = padding(flags.count(full_arms[0], "vocab-size"), full_arms)
    sizes = range(_LEAST_VOCABULARY, 2 * _LEAST_VOCABULARY)
    # A pass without tensor parallelism cannot pad one arm alone.
    nearest = _first_fitting(sizes, lambda size: padding(size, arms)[0] == wanted[0], "vocab-size")
    return _first_fitting(sizes, lambda size: padding(size, arms) == wanted, "vocab-size", otherwise=nearest)


def _first_fitting(
    sizes: Sequence[int], fits: Callable[[int], bool], name: str, otherwise: int | None = None
) -> int:
    if (size := next(filter(fits, sizes), otherwise)) is None:
        raise InputError(f"No small {name} divides among the shards as the recipe's does. Add shrink=false.")
    return size


def _divides(size: int, shards: int) -> bool:
    return size % shards == 0


def _shards(arm: Flags) -> int:
    return flags.count(arm, SHARDS, flags.count(arm, parallelism.TENSOR))


def _groups(arm: Flags) -> int:
    if "group-query-attention" in arm:
        return flags.count(arm, "num-query-groups")
    return flags.count(arm, "num-attention-heads")


def _channels(arm: Flags) -> int:
    return flags.count(
        arm, "kv-channels", flags.count(arm, "hidden-size") // flags.count(arm, "num-attention-heads")
    )


def _qkv_rows(arm: Flags) -> int:
    return (flags.count(arm, "num-attention-heads") + 2 * _groups(arm)) * _channels(arm)
