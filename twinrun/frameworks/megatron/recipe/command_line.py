"""Find the training script in a command's words, and sort the words after it into flags."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from twinrun.frameworks.megatron.recipe.unknowns import UNKNOWN, split

CALLERS_EXTRAS = re.compile(
    r"\$[@*]|\$(\w+_)?(extra|additional|other|more)_\w*(args?|opts|options|flags)", re.I
)
"""Where a script lets its caller add to a recipe that is whole without."""

_NAMED_AS_FLAGS = re.compile(r"^\$[@*]|(args|opts|options|flags|params)\b", re.I)
_SWITCH = re.compile(
    r"(no|use|disable|enable|overlap|untie)-.*|bf16|fp16|swiglu|sequence-parallel|finetune|mock-data"
)
_TAKES_A_PATH = re.compile(r"save|load|.*-(path|file|dir|model)")
_TAKES_SEVERAL = re.compile(r".*(data-path|-paths|-modules|-sizes|-ranks)|rampup-batch-size|spec")
_MEGATRON_FLAGS = {"--micro-batch-size", "--global-batch-size", "--num-layers", "--hidden-size"}


@dataclass
class Arguments:
    leading: list[str] = field(default_factory=list)
    """The words before the first flag."""
    flags: dict[str, list[str]] = field(default_factory=dict)
    """As in Megatron, the last of a repeated flag wins."""
    unread: list[str] = field(default_factory=list)
    """Unknown words that stand where flags do."""


@dataclass(frozen=True)
class TrainingCall:
    script: str | None
    """The Python file that it trains with. None for a file that holds only flags."""
    words: list[str]
    """That script's arguments."""
    exported: Mapping[str, str | None]
    """None for a variable that is unset on purpose."""


def sort_arguments(words: Iterable[str]) -> Arguments:
    """Group a command's words into flags with their values, leading words and unreadable ones."""
    found = Arguments()
    name, values = None, found.leading
    # Flags in doubt are one word, with a blank in front, even where the script quotes their variable.
    for word in (part for given in words for part in (split(given) if given.startswith(" --") else [given])):
        whole = UNKNOWN.fullmatch(word)
        if word.startswith("--") and not UNKNOWN.search(word.partition("=")[0]):
            name, equals, value = word[2:].partition("=")
            values = found.flags[name] = [value] if equals else []
        elif word.startswith("--") or (whole and not _is_value(whole[1], name, values)):
            found.unread.append(word)
        else:
            values.append(word)
    return found


def _is_value(unknown_name: str, flag: str | None, earlier: list[str]) -> bool:
    """Tell whether a shell variable of unknown value is the flag's value, rather than more flags."""
    if flag is None or _SWITCH.fullmatch(flag):
        return False
    if _NAMED_AS_FLAGS.search(unknown_name):
        return not earlier and bool(_TAKES_A_PATH.fullmatch(flag))
    return not earlier or bool(_TAKES_SEVERAL.fullmatch(flag))


def script_index(words: Sequence[str]) -> int | None:
    """Find the training script among the words.

    A launcher may be a Python file too, so one that is named for pre-training comes first.
    """
    scripts = [
        index
        for index, word in enumerate(words)
        if word.endswith(".py") and not word.startswith("-") and " --" not in UNKNOWN.sub("", word)
    ]
    named = (index for index in scripts if words[index].rpartition("/")[2].startswith("pretrain"))
    return next(named, next(iter(scripts), None))


def training_call(words: Sequence[str], exported: Mapping[str, str | None]) -> TrainingCall | None:
    """Return the script, arguments and variables of a command, or None if it gives no script a flag."""
    index = script_index(words)
    if index is None or not any(word.startswith(("--", "\0")) for word in words[index + 1 :]):
        return None
    return TrainingCall(words[index], list(words[index + 1 :]), {**exported, **variables_in(words[:index])})


def variables_in(launcher: Sequence[str]) -> dict[str, str | None]:
    """Return the variables that `env A=1`, `env -u A`, `mpirun -x A=1` and `srun --export=A=1` set."""
    found: dict[str, str | None] = {}
    for before, word in zip(["", *launcher], launcher, strict=False):
        is_list = word.startswith("--export=") or before == "--export"
        for part in word.removeprefix("--export=").split(",") if is_list else [word]:
            if setting := re.fullmatch(r"([A-Z_][A-Z\d_]*)=(.*)", part, re.DOTALL):
                found[setting[1]] = setting[2]
        if before == "-u" and re.fullmatch(r"[A-Z_][A-Z\d_]*", word):
            found[word] = None
    return found


def has_flags(words: Iterable[str]) -> bool:
    return any(part.startswith("--") for word in words for part in split(word))


def has_megatron_flags(words: Iterable[str]) -> bool:
    return any(word.partition("=")[0] in _MEGATRON_FLAGS for word in words)
