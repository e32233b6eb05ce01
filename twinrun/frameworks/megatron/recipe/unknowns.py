"""Mark the parts of a shell word whose value only running the script would tell."""

import re

UNKNOWN = re.compile("\0([^\0]*)\0")
"""Stands for such a part, and holds its name."""
OTHER_SOURCES = (
    "You can also put `twinrun init --name NAME --out DIR --` in front of the training command, so that your "
    "shell expands it, or give a log of the job with --from-log."
)

_WORD = re.compile(r"(?:\0[^\0]*\0|[^ \t\n])+")
_LONGEST_NAME = 200


def unknown(name: str) -> str:
    """Return the marker for an unknown value of this name."""
    return "\0" + " ".join(name.replace("\0", "").split())[:_LONGEST_NAME] + "\0"


def unknown_flags(name: str) -> str:
    """Return a marker that stands for any flags, and is never taken for the previous flag's value."""
    return f"--{unknown(name)}"


def split(text: str) -> list[str]:
    """Split at blanks, but not at those in the name of an unknown part."""
    return _WORD.findall(text)
