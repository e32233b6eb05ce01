"""Small sizes that divide among a shrunken layout's shards just where the recipe's divide among its own."""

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
_BY_MODEL = {
    "multi-latent-attention": ("kv-lora-rank", "qk-head-dim", "qk-pos-emb-head-dim", "v-head-dim"),
    "linear-attention-freq": tuple(name for name in _AT_MOST if name.startswith("linear-")),
    **dict.fromkeys(parallelism.PATTERNS, ("mamba-head-dim", "mamba-state-dim", "mamba-num-groups")),
    "hidden-size": ("make-vocab-size-divisible-by",),
}
_FFN_SIZES = ("ffn-hidden-size", "moe-ffn-hidden-size", "moe-shared-expert-intermediate-size")
_MOST_WINDOW = 8


def shrunken(whole: Sequence[Flags], arms: Sequence[Flags]) -> list[dict[str, Any]]:
    """New values for each arm's flags. `whole` are the arms at their full degrees."""
    changes = [_capped(own) | _experts(own, arms) for own in arms]
    for name in _FFN_SIZES:
        if all(name in own for own in arms):
            size = _ffn_size(name, whole, arms, changes[0][name])
            changes = [own | {name: size} for own in changes]
    groups = _query_groups(whole, arms)
    changes = [new | _heads(own, groups, arms) for own, new in zip(arms, changes, strict=True)]
    vocabulary = _vocabulary(whole, [own | new for own, new in zip(arms, changes, strict=True)])
    return [own | {"vocab-size": vocabulary, "padded-vocab-size": None} for own in changes]


def lost(whole: Sequence[Flags], arms: Sequence[Flags]) -> Iterator[str]:
    """An even number of rows always divides between two shards."""
    if any(
        _qkv_rows(full) % _shards(full) and not _qkv_rows(own) % _shards(own)
        for full, own in zip(whole, arms, strict=True)
    ):
        yield "the QKV weight's rows now divide among its shards, and at full size they do not"


def rough_parameters(own: Flags, layers: int) -> int:
    hidden = flags.count(own, "hidden-size")
    ffn = flags.count(own, "ffn-hidden-size", 4 * hidden)
    mlp = flags.count(own, "num-experts") * flags.count(own, "moe-ffn-hidden-size", ffn)
    return hidden * (layers * (2 * _qkv_rows(own) + 3 * mlp) + 2 * flags.count(own, "vocab-size"))


def _capped(own: Flags) -> dict[str, Any]:
    needed = {name for model, names in _BY_MODEL.items() if model in own for name in names}
    sizes: dict[str, Any] = {
        name: min(flags.count(own, name, most), most)
        for name, most in _AT_MOST.items()
        if name in needed | own.keys()
    }
    if "window-size" in own:
        sides = str(own["window-size"]).strip("()[] ").split(",")
        sizes["window-size"] = ",".join(str(min(int(side), _MOST_WINDOW)) for side in sides)
    if "mup-base-hidden-size" in own:
        multiple = flags.count(own, "hidden-size") / flags.count(own, "mup-base-hidden-size")
        sizes["mup-base-hidden-size"] = max(1, round(sizes["hidden-size"] / multiple))
    return sizes


def _experts(own: Flags, arms: Sequence[Flags]) -> dict[str, Any]:
    if "num-experts" not in own:
        return {}
    ranks = math.lcm(*(flags.count(each, parallelism.EXPERT) for each in arms))
    changes = {"num-experts": min(flags.count(own, "num-experts"), max(4, 2 * ranks))}
    if "moe-router-group-topk" in own:
        groups = flags.count(own, "moe-router-num-groups")
        changes["moe-router-group-topk"] = (
            1 if flags.count(own, "moe-router-group-topk") < groups else min(groups, 2)
        )
    return changes


def _ffn_size(name: str, whole: Sequence[Flags], arms: Sequence[Flags], most: int) -> int:
    def fits(size: int) -> bool:
        return all(
            size % flags.count(own, parallelism.TENSOR)
            == size % flags.count(own, parallelism.EXPERT_TENSOR)
            == 0
            and (
                SHARDS not in own
                or _divides(size, _shards(own)) == _divides(flags.count(full, name), _shards(full))
            )
            for full, own in zip(whole, arms, strict=True)
        )

    return _first(range(most, 2 * most), fits, name)


def _query_groups(whole: Sequence[Flags], arms: Sequence[Flags]) -> int:
    """Whether a shard holds whole query groups decides whether Muon sees q, k and v apart."""

    def fits(groups: int) -> bool:
        for full, own in zip(whole, arms, strict=True):
            tensor, was = flags.count(own, parallelism.TENSOR), _groups(full)
            cuts = {(tensor, flags.count(full, parallelism.TENSOR)), (_shards(own), _shards(full))}
            if any(now > 1 and _divides(groups, now) != _divides(was, then) for now, then in cuts):
                return False
            if groups % tensor and tensor % groups:
                return False
        return True

    if all(_groups(full) == flags.count(full, "num-attention-heads") for full in whole):
        return _first((4, 8), fits, "num-attention-heads", otherwise=4)
    most = min(_groups(full) for full in whole)
    return _first((2, 4, 1) if most > 1 else (1,), fits, "num-query-groups")


def _heads(own: Flags, groups: int, arms: Sequence[Flags]) -> dict[str, Any]:
    heads_a_group = min(flags.count(own, "num-attention-heads") // _groups(own), _MOST_HEADS_A_GROUP)
    ranks = math.lcm(*(flags.count(each, parallelism.TENSOR) for each in arms))
    heads = math.lcm(groups * heads_a_group, ranks)
    changes = {"num-attention-heads": heads, "kv-channels": min(_channels(own), _CHANNELS)}
    return changes | ({"num-query-groups": groups} if "num-query-groups" in own else {})


def _vocabulary(whole: Sequence[Flags], arms: Sequence[Flags]) -> int:
    def padding(size: int, pair: Sequence[Flags]) -> tuple[bool, ...]:
        rows = [-size % surroundings.vocabulary_step(own) for own in pair]
        is_cut = len({surroundings.vocabulary_step(own) for own in arms}) > 1
        return *map(bool, rows), is_cut and rows[0] != rows[1]

    wanted = padding(flags.count(whole[0], "vocab-size"), whole)
    sizes = range(_LEAST_VOCABULARY, 2 * _LEAST_VOCABULARY)
    # A pass without tensor parallelism cannot pad one arm alone.
    nearest = _first(sizes, lambda size: padding(size, arms)[0] == wanted[0], "vocab-size")
    return _first(sizes, lambda size: padding(size, arms) == wanted, "vocab-size", otherwise=nearest)


def _first(sizes: Sequence[int], fits: Callable[[int], bool], name: str, otherwise: int | None = None) -> int:
    if (size := next(filter(fits, sizes), otherwise)) is None:
        raise InputError(f"No small {name} divides among the shards as the recipe's does. Add shrink=false.")
    return size


def _divides(size: int, shards: int) -> bool:
    return size % shards == 0


def _shards(own: Flags) -> int:
    return flags.count(own, SHARDS, flags.count(own, parallelism.TENSOR))


def _groups(own: Flags) -> int:
    if "group-query-attention" in own:
        return flags.count(own, "num-query-groups")
    return flags.count(own, "num-attention-heads")


def _channels(own: Flags) -> int:
    return flags.count(
        own, "kv-channels", flags.count(own, "hidden-size") // flags.count(own, "num-attention-heads")
    )


def _qkv_rows(own: Flags) -> int:
    return (flags.count(own, "num-attention-heads") + 2 * _groups(own)) * _channels(own)
