"""What the numbers on one printed line are: which is the step, and what the others are called."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from twinrun.analysis.curves.run import kind_of
from twinrun.analysis.readers import names

_DECIMAL = r"[-+]?+(?:(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++|\.(?![\w.]))?+|\.\d++)(?:e[-+]?\d++)?+"
_CLOCK = r"\d{4}-\d\d-\d\d(?:T[\d:.]++)?+|\d++(?::\d\d(?!\d))++(?:[.,]\d++)?+"
# A digit in a word, as in `top1` or `lr(1e-3):`, belongs to the name; `step10` is the exception.
_TOKEN = re.compile(
    r"(?:(?<![\w.])(?!(?:(?<=\w\()|(?<=\de-))[\de.-]++\)[:=])|(?<=step)(?=\d)|(?<=iter)(?=\d)|(?<=epoch)(?=\d))"
    rf"({_CLOCK}|{_DECIMAL}|[-+]?(?:nan|inf(?:inity)?)(?:(?=ms\b)|(?!\w)))",
    re.IGNORECASE,
)
_BAR = re.compile(r"\|[ #\d\u2588-\u258f]*+\|(?= *\d+/)|\[[=>.]{5,}+\]|[\u2501\u2578\u257a]++")
_WRAPPER = re.compile(r"\b(?:np\.float\d+|tensor|Array)\(\[?$")
_UNIT = re.compile(
    r"(?:%|[A-Za-z][\w/]*+| (?:%|m?s|secs?|seconds|[KMGT]i?B|[a-z]+/s(?:ec)?|s/it|ms/\w+)"
    r"(?![\w/])(?! ?[:=]))?"
)
_NAME = re.compile(r"(?:[^\W\d][\w./@%-]*+(?: ?\([^():=]{1,30}\))?+(?: (?=\w)|$))++$")
_NAME_END = " \t:\uff1a=\"'[(#>"
_SCALES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
_EVALUATION = rf"(?<![\w./-])({names.HELD_OUT}|dev)(?![\w/-]|\.\w)"
_CONTEXT = re.compile(rf"{_EVALUATION}|(?<![\w./-])train(?:ing)?(?![\w./-])", re.IGNORECASE)
_PHASE = re.compile(
    rf"(?:(?:{'|'.join(names.PHASES)})\W{{1,4}}|[(\[](?=\w+[)\]])){_EVALUATION}", re.IGNORECASE
)
# Of several counters on a line, the one that comes first here is the step.
_COUNTERS = tuple(
    re.compile(rf"(?:^| )({words})(?: (?:num|no|idx|id|count|max steps|total))?$")
    for words in (
        "global ?steps?|gstep",
        "steps?|updates?|upd|stp",
        "iters?|iterations?|itr|it",
        "batch|batches",
        "^s",
    )
)
_NO_COUNTER = re.compile(
    r"\b(max|min|total|warm ?up|per|every|micro|mini|accum\w*|decay|save|logging|skipped|nan|best|"
    r"ms|sec|time|tokens?|remaining|size|of) (\w+ )?\w+$"
)
_LLM_C = {"trl": "train loss", "tel": "val loss"}
_LONGEST_NAME = 80


@dataclass(frozen=True)
class Field:
    name: str
    at: int
    """Which of the line's numbers it is."""
    unit: str = ""

    @property
    def scale(self) -> float:
        return _SCALES.get(self.unit, 1.0)


@dataclass(frozen=True, eq=False)
class LineLayout:
    """Shared by all lines that differ only in their numbers and their padding."""

    fields: tuple[Field, ...]
    step: Field | None = None
    planned: Field | None = None
    epoch: Field | None = None
    epochs: Field | None = None
    repeats_steps: bool = False
    """Whether one step gets several lines, as from a progress bar or a count of micro-batches."""
    later_records: tuple[int, ...] = ()
    """The numbers at which further records begin on the same line."""


def split(line: str) -> tuple[tuple[str, ...], list[str]]:
    """The texts around a line's numbers, and the numbers."""
    parts = _TOKEN.split(_BAR.sub("||", line) if "/" in line else line)
    return tuple(parts[::2]), parts[1::2]


def number(text: str) -> float:
    """Raises ValueError for a date or a time of day."""
    return float(text.replace(",", ""))


def fields_of(line: str) -> dict[str, float]:
    texts, numbers = split(line)
    return {each.name: number(numbers[each.at]) * each.scale for each in layout_of(texts, numbers).fields}


def layout_of(texts: Sequence[str], numbers: Sequence[str]) -> LineLayout:
    return _layout(re.sub(r"  +", "  ", "\n".join(texts)), "".join(map(_number_type, numbers)))


def _number_type(text: str) -> str:
    """`w` for a whole number, `c` for a clock or a date, else `f`."""
    if text.isdecimal() or text.removesuffix(".0").removesuffix(".").replace(",", "").isdecimal():
        return "w"
    return "c" if ":" in text or (text.count("-") == 2 and "e" not in text.lower()) else "f"


@lru_cache(maxsize=2048)
def _layout(skeleton: str, types: str) -> LineLayout:
    texts = skeleton.split("\n")
    named, contexts = _named_numbers(texts)
    named = [each for each in named if types[each.at] != "c"]
    totals = {
        each.at - 1: each
        for each in named
        if each.at and types[each.at] == "w" and re.fullmatch(r"[kKM]? *(/|of) *", texts[each.at])
    }
    named = [each for each in named if each.at - 1 not in totals]
    epoch = next((each for each in named if re.search(r"(^| )(epoch|ep)$", names.plain(each.name))), None)
    counters = sorted(
        (found, each.at, each)
        for each in named
        if (types[each.at] == "w" or each.scale > 1) and (found := _counter(each.name))
    )
    step = Field(counters[0][0][1], counters[0][1], counters[0][2].unit) if counters else None
    steps = [at for found, at, _ in counters if found == counters[0][0]]
    losses = [each.at for each in named if kind_of(each.name) != "other"]
    if len(steps) > 1 and losses and steps[0] < losses[0] < steps[1] < losses[-1]:
        return LineLayout((), later_records=tuple(steps[1:]))
    in_bar = "||" in skeleton or "it/s" in skeleton or "s/it" in skeleton
    if step is None:
        step, named = _unnamed_step(texts, types, named, [at for at in totals if not epoch or at != epoch.at])
    is_evaluation = bool(_PHASE.search(skeleton))
    fields: dict[str, Field] = {}
    for each in named:
        name = _LLM_C.get(each.name, each.name)
        if step and each.at == step.at + 1 and not name and texts[each.at].strip() in (":", "=", "is"):
            name = _name_before(re.split(r"(?i) (?:at|after|for|@) \S+$", texts[step.at].strip())[0])[1]
        if not name or each is epoch or (step and each.at == step.at):
            continue
        if (is_evaluation or contexts[each.at]) and not re.search(f"(?i){names.HELD_OUT}|train", name):
            name = f"{contexts[each.at] or 'validation'} {name}"
        fields.setdefault(name, Field(name, each.at, each.unit))
    planned = totals.get(step.at) if step else None
    planned = planned or next((f for f in named if names.plain(f.name) in names.PLANNED_STEPS), None)
    return LineLayout(
        tuple(fields.values()),
        step,
        planned,
        epoch,
        totals.get(epoch.at) if epoch else None,
        repeats_steps=in_bar or len(counters) > 1,
    )


def _named_numbers(texts: Sequence[str]) -> tuple[list[Field], list[str]]:
    """Each number with its name, and the word such as `eval` under which it stands."""
    units = ["", *(found[0] if (found := _UNIT.match(text)) else "" for text in texts[1:])]
    named, contexts, context = [], [], ""
    for at, text in enumerate(texts[:-1]):
        lead, name = _name_before(text[len(units[at]) :])
        unit = units[at + 1].strip()
        for found in _CONTEXT.finditer(f"{lead} {name.replace('_', ' ')}" if _counter(name) else lead):
            context = (found[1] or "").lower()
        if not name and re.search(r"[|,]\s*$|^\s*$", text):
            # llm.c and others put the name last: `| 41.2% bf16 MFU | 152000 tok/s`.
            after = re.match(r"%? ?([A-Za-z][\w/ ]*?) *(?:[|,\]]|$(?<! ))", texts[at + 1])
            name = after[1] if after else ""
        named.append(Field(name, at, unit))
        contexts.append(context)
    return named, contexts


def _name_before(text: str) -> tuple[str, str]:
    """Split the text before a number into what leads up to its name, and the name."""
    text = _WRAPPER.sub("", text).rstrip(_NAME_END)
    found = _NAME.search(text[-_LONGEST_NAME:])
    return (text[: -len(found[0])], found[0]) if found else (text, "")


def _counter(name: str) -> tuple[int, str] | None:
    """The rank and the word of a name that counts steps."""
    plain = names.plain(name)
    if plain.endswith("step max steps") or not _NO_COUNTER.search(plain):
        for rank, pattern in enumerate(_COUNTERS):
            if found := pattern.search(plain):
                return rank, found[1]
    return None


def _unnamed_step(
    texts: Sequence[str], types: str, named: list[Field], shares: Sequence[int]
) -> tuple[Field | None, list[Field]]:
    if types == "wf" and not texts[0].strip() and texts[1].strip() in ("train", "val"):  # build-nanogpt
        return Field("step", 0), [Field(f"{texts[1].strip()} loss", 1)]
    for at in range(1, len(types) - 1):
        if texts[at] == "|" and texts[at + 1].startswith("|Loss"):  # torchtune: `epoch|step|Loss: 1.5`
            return Field("step", at), named
    # Hugging Face's dicts share a line with a progress bar only now and then.
    if not any("{'" in text for text in texts):
        # The share nearest the loss, since ranks and dates are written alike, and come first.
        first_loss = next((each.at for each in named if kind_of(each.name) != "other"), 0)
        for at in sorted(shares, key=lambda at: (at > first_loss, abs(at - first_loss))):
            is_date = (types[at + 2 : at + 3] == "c" and texts[at + 2] == " ") or "/" in (
                texts[at],
                texts[at + 2],
            )
            name = next((each.name for each in named if each.at == at), "")
            if (
                types[at] == "w"
                and (not name or texts[at].rstrip().endswith("["))
                and "rank" not in name.lower()
                and not is_date
            ):
                return Field("count", at), named
    return None, named
