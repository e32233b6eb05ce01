"""As few layers as put one of each kind on each pipeline stage, real or virtual."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from twinrun.errors import InputError
from twinrun.formats.spec import Flags
from twinrun.frameworks.megatron.arms import flags, parallelism

_LAYOUT, _PER_VIRTUAL, _VIRTUAL = (
    "pipeline-model-parallel-layout",
    "num-layers-per-virtual-pipeline-stage",
    "num-virtual-stages-per-pipeline-rank",
)
_UNEVEN = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
_ACCOUNTED = ("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split")
# For a number N in place of a list, whether the layer with this index, from 0, gets a 1.
_EVERY_NTH = {
    "moe-layer-freq": lambda index, n: index % n == 0,
    "linear-attention-freq": lambda index, n: (index + 1) % n != 0,
    "window-attn-skip-freq": lambda index, n: (index + 1) % n != 0,
    "no-rope-freq": lambda index, n: (index + 1) % n == 0,
}
_FEWEST, _MOST = 2, 64
_MOST_CHARACTERS = 100_000


def shrunken(whole: Sequence[Flags], arms: Sequence[Flags]) -> list[dict[str, Any]]:
    """New values for each arm's flags. `whole` are the arms at their full degrees."""
    kinds = [list(dict.fromkeys(_layers(own))) for own in whole]
    least = max(map(len, kinds))
    for count in range(max(least, _FEWEST), _MOST):
        stages = [_stages(full, own, count, least) for full, own in zip(whole, arms, strict=True)]
        if None not in stages:
            return [
                (own_stages or {}) | _of_kinds(full, own, own_kinds, count)
                for full, own, own_stages, own_kinds in zip(whole, arms, stages, kinds, strict=True)
            ]
    raise InputError(f"No model of up to {_MOST} layers fits both arms' pipelines. Add shrink=false.")


def layer_count(own: Flags) -> int:
    return len(_layers(own))


def _layers(own: Flags) -> list[Any]:
    """Something for each layer that is equal for layers of one kind."""
    if pattern := _pattern(own):
        return list(pattern.partition("/")[0].replace("|", ""))
    count = flags.count(own, "num-layers")
    columns = [_by_layer(name, own[name], count) for name in _EVERY_NTH if name in own]
    return list(zip(*columns, strict=True)) or [()] * count


def _by_layer(name: str, value: Any, count: int) -> list[int]:
    text = "".join(str(value).split())
    if text.isdecimal() and int(text):
        return [int(_EVERY_NTH[name](index, int(text))) for index in range(count)]
    marks = _expanded(re.sub(r"[,+]", "", text).replace("[", "(").replace("]", ")"))
    if len(marks) != count or marks.strip("01"):
        raise InputError(f"{name} must be a number, or a list of a 0 or 1 for each of the {count} layers.")
    return list(map(int, marks))


def _expanded(text: str) -> str:
    """Work out Megatron's shorthands `(ab)*3` and `a*3`."""
    innermost = re.compile(r"\(([^()*]*)\)(?:\*(\d{1,4}))?|([a-zA-Z])\*(\d{1,4})")
    while len(text) < _MOST_CHARACTERS and (found := innermost.search(text)):
        repeated = (found[1] or found[3] or "") * int(found[2] or found[4] or 1)
        text = text[: found.start()] + repeated + text[found.end() :]
    return text


def _pattern(own: Flags) -> str:
    return next((str(own[name]) for name in parallelism.PATTERNS if name in own), "")


def _chunks(full: Flags, own: Flags) -> int:
    """The shrunken pipeline's stages, with two virtual ones each if the recipe has any."""
    stages = flags.count(own, parallelism.PIPELINE)
    cuts = _expanded(str(full.get(_LAYOUT, ""))).count("|") + _pattern(full).count("|")
    has_virtual = (
        cuts >= flags.count(full, parallelism.PIPELINE)
        or flags.count(full, _VIRTUAL) > 1
        or _PER_VIRTUAL in full
    )
    return stages * 2 if has_virtual and stages > 1 else stages


def _stages(full: Flags, own: Flags, count: int, least: int) -> dict[str, Any] | None:
    """The flags that share out `count` layers as the recipe does, with `least` in every chunk."""
    chunks, stages = _chunks(full, own), flags.count(own, parallelism.PIPELINE)
    changes: dict[str, Any] = {_VIRTUAL: chunks // stages} if _VIRTUAL in own and stages > 1 else {}
    if "microbatch-group-size-per-virtual-pipeline-stage" in own:
        changes["microbatch-group-size-per-virtual-pipeline-stage"] = stages + 1
    if _LAYOUT in own:
        return _laid_out(_expanded(str(own[_LAYOUT])).replace(",", ""), chunks, count, least)
    if uneven := [name for name in _UNEVEN if name in own]:
        short = least * chunks // stages
        changes[uneven[0]] = short
        rest, others = count - short, stages - 1
        changes |= dict.fromkeys(uneven[1:], rest // others)
        return changes if rest > short * others and rest % (others * chunks // stages) == 0 else None
    extra = sum(name in own for name in _ACCOUNTED)
    each, left = divmod(count + extra, chunks)
    if left or each - bool(extra) < least:
        return None
    return changes | ({_PER_VIRTUAL: each} if _PER_VIRTUAL in own else {})


def _laid_out(layout: str, chunks: int, count: int, least: int) -> dict[str, Any] | None:
    old = layout.split("|")
    new = [""] * chunks
    # A chunk that held only the embedding, or only MTP and the loss, still does.
    filled = range("t" not in old[0], chunks - ("t" not in old[-1]))
    if not filled:
        filled = range(chunks)
    each, left = divmod(count, len(filled))
    if left or each < least:
        return None
    for index in filled:
        new[index] = "t" * each
    return {_LAYOUT: f"E{'|'.join(new)}{'m' * layout.count('m')}L"}


def _of_kinds(full: Flags, own: Flags, kinds: list[Any], count: int) -> dict[str, Any]:
    layers = list(itertools.islice(itertools.cycle(kinds), count))
    changes: dict[str, Any] = {"num-layers": count} if "num-layers" in own else {}
    if "recompute-num-layers" in own:
        changes["recompute-num-layers"] = 1
    if not (pattern := _pattern(own)):
        names = [name for name in _EVERY_NTH if name in own]
        columns = zip(names, zip(*layers, strict=True), strict=True)
        return changes | {name: f"[{','.join(map(str, column))}]" for name, column in columns}
    size = count // _chunks(full, own) if "|" in pattern else count
    main = "|".join("".join(layers[start : start + size]) for start in range(0, count, size))
    name = next(name for name in parallelism.PATTERNS if name in own)
    return changes | {name: main + "".join(pattern.partition("/")[1:])}
