"""Read the flags that say something of each layer, in Megatron's shorthands."""

import re
from typing import Any

from twinrun.errors import InputError

# For a number N in place of a list, whether the layer with this index, from 0, gets a 1.
EVERY_NTH = {
    "moe-layer-freq": lambda index, n: index % n == 0,
    "linear-attention-freq": lambda index, n: (index + 1) % n != 0,
    "window-attn-skip-freq": lambda index, n: (index + 1) % n != 0,
    "no-rope-freq": lambda index, n: (index + 1) % n == 0,
}
_MOST_CHARACTERS = 100_000


def marks_by_layer(name: str, value: Any, count: int) -> list[int]:
    """Expand a flag such as `moe-layer-freq` into a 0 or 1 for each layer."""
    text = "".join(str(value).split())
    if text.isdecimal() and int(text):
        return [int(EVERY_NTH[name](index, int(text))) for index in range(count)]
    marks = expanded(re.sub(r"[,+]", "", text).replace("[", "(").replace("]", ")"))
    if len(marks) != count or marks.strip("01"):
        raise InputError(f"{name} must be a number, or a list of a 0 or 1 for each of the {count} layers.")
    return list(map(int, marks))


def expanded(text: str) -> str:
    """Work out Megatron's shorthands `(ab)*3` and `a*3`."""
    innermost = re.compile(r"\(([^()*]*)\)(?:\*(\d{1,4}))?|([a-zA-Z])\*(\d{1,4})")
    while len(text) < _MOST_CHARACTERS and (found := innermost.search(text)):
        repeated = (found[1] or found[3] or "") * int(found[2] or found[4] or 1)
        text = text[: found.start()] + repeated + text[found.end() :]
    return text
