"""One name for a parameter that repeats across layers and experts."""

import itertools
import re
from collections.abc import Iterable

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)|(?<=\.weight)\d+$|(?<=\.bias)\d+$")


def pattern(name: str) -> str:
    """Return the name without its layer and expert numbers."""
    return _NUMBER.sub("*", name)


def layer_of(name: str) -> str | None:
    """Return the layer in a tensor's name, such as `decoder.layers.3`."""
    found = re.match(r"\w+\.layers\.\d+(?=\.|#|$)", name)
    return found[0] if found else None


def grouped(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names under headings such as `decoder.layers.[0-11].mlp.linear_fc1.weight`."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(pattern(name), []).append(name)
    return {_heading(members): members for members in groups.values()}


def _heading(members: list[str]) -> str:
    numbers = zip(*(map(int, _NUMBER.findall(name)) for name in members), strict=True)
    return _NUMBER.sub(lambda _: _ranges(sorted(set(next(numbers)))), members[0])


def _ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return text if len(numbers) == 1 else f"[{text}]"


def gpt_name(name: str) -> str:
    """Rename a part of a HybridModel in which each block of a GPTModel has become two layers."""
    name = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda layer: str(int(layer[0]) // 2), name)
    return name.replace("decoder.final_norm", "decoder.final_layernorm")
