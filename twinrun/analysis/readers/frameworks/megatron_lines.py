"""Matches many of Megatron's iteration lines at a time, for speed. Odd lines are parsed one by one."""

import math
import re
from collections.abc import Collection

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.readers import bulk
from twinrun.formats.megatron_output import ITERATION, Iteration, field_name

SCALE = "loss scale"
_NANS = "number of nan iterations"
_COUNTERS = ("number of skipped iterations", _NANS)
_NUMBER = r"([ 0-9.E+-]++)"


def is_plain_nan(line: Iteration, target: str) -> bool:
    """Tell whether a line that counts as NaN does so whatever the line before it was."""
    if line.fields.get(_NANS) or not math.isfinite(line.fields.get(target, 0)):
        return True
    no_overflow = line.fields.get(SCALE, 1) == 1 or math.isnan(line.fields.get("grad norm", 0))
    return target not in line.fields and not line.skipped and no_overflow


class LinePattern:
    """The lines that are laid out like one example, and are either all sound or, like it, all NaN.

    A sound line has a finite value and no skipped step.
    """

    def __init__(self, example: str, target: str, beside: Collection[str], *, is_nan: bool) -> None:
        start = ITERATION.search(example)
        assert start is not None
        self.fields: list[str] = []
        self.is_nan = is_nan
        # A line with another total of steps must not match.
        pattern = ITERATION.pattern.replace(r"/ *\d+ \|", re.escape(start[0][start[0].index("/") :]))
        for text in example[start.end() :].split("|")[:-1]:
            printed, colon, value = text.rpartition(":")
            name = field_name(printed.strip())
            pattern += re.escape(printed + colon) if name == target else _label(printed + colon)
            if name in (target, SCALE, *beside) and name not in self.fields:
                self.fields.append(name)
                if is_nan and (name == SCALE or re.search("(?i)nan|inf", value)):
                    pattern += rf" *+({re.escape(value.strip().partition('/')[0])})(?: |/[^|]*+)\|"
                else:
                    pattern += _NUMBER + (r"/[^|]*+\|" if "/" in value else r"\|")
            elif name in _COUNTERS:
                pattern += re.escape(value if is_nan else re.sub(r"\d+", "0", value)) + r"\|"
            else:
                pattern += r"[^|]*+\|"
        # The rest of the line, and the next one's prefix, are left to be looked through.
        self._pattern = re.compile(pattern + r"(?:(?=\n)|(?![^|\n]*+\|))")

    def split(self, block: str) -> tuple[list[str], Floats, dict[str, Floats]]:
        """Return the text around the matches, their steps, and their fields."""
        around, (steps, *columns) = bulk.split(self._pattern, block)
        return around, steps, dict(zip(self.fields, columns, strict=True))


def _label(text: str) -> str:
    """Make a pattern for a field's name. For speed, it checks only the length and the last letters."""
    skipped = len(text) - 4
    return f"(?s:.{{{skipped}}}+){re.escape(text[skipped:])}" if skipped > 8 else re.escape(text)
