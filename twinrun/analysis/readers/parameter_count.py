"""The number of parameters that a trainer prints as it starts."""

import re
from pathlib import Path

from twinrun.formats.megatron_output import strip_colours
from twinrun.wording import MULTIPLIERS

_HEAD_BYTES = 1 << 20
_NUMBER = r"(?<![\w.,])(\d[\d,_]{0,20}(?:\.\d{1,6})?) ?([KMBT](?![a-z]))?"
_NOUN = r"param(?:eter)?s"
# Such as `number of parameters: 10.65M`, or `6,163,712 total parameters`.
_COUNT = re.compile(
    rf"(?<![a-z]){_NOUN}[\"']? {{0,3}}[:= ] {{0,3}}{_NUMBER}"
    rf"|{_NUMBER} {{1,9}}(?:total |trainable )?{_NOUN}\b(?! norm)",
    re.IGNORECASE,
)


def parameter_count(log: Path) -> int | None:
    """Return the first count in the log's start, or None if it prints none."""
    with log.open("rb") as file:
        found = _COUNT.search(strip_colours(file.read(_HEAD_BYTES).decode(errors="replace")))
    if not found:
        return None
    digits, suffix = (found[1], found[2]) if found[1] else (found[3], found[4])
    return round(float(re.sub(r"[,_]", "", digits)) * MULTIPLIERS.get((suffix or "").upper(), 1)) or None
