"""What the numbers on one printed line are: which of them count, and what the others are called."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from twinrun.analysis.curves.run import kind_of
from twinrun.analysis.readers import names

# The counters that a line can have, each with its total. No metric's name begins with `#`.
STEP, PLANNED = "#step", "#planned"
EPOCH, EPOCHS = "#epoch", "#epochs"
ITERATION, ITERATIONS = "#iteration", "#iterations"
"""A second counter beside the step, such as a count of micro-batches."""
BAR, SHARE = "bar", "share"
"""What a step without a name is called: a progress bar's own counter, and a count such as `[10/1000]`."""

BarStyle = Literal["tqdm", "keras"]

_DECIMAL = r"[-+]?+(?:(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++|\.(?![\w.]))?+|\.\d++)(?:e[-+]?\d++)?+"
_CLOCK = r"\d{4}-\d\d-\d\d(?:T[\d:.]++)?+|\d++(?::\d\d(?!\d))++(?:[.,]\d++)?+"
# A digit in a word, as in `top1` or `lr(1e-3):`, belongs to the name; `step10` is the exception.
_TOKEN = re.compile(
    r"(?:(?<![\w.])(?!(?:(?<=\w\()|(?<=\de-))[\de.-]++\)[:=])|(?<=step)(?=\d)|(?<=iter)(?=\d)|(?<=epoch)(?=\d))"
    rf"({_CLOCK}|{_DECIMAL}|[-+]?(?:nan|inf(?:inity)?)(?:(?=ms\b)|(?!\w)))",
    re.IGNORECASE,
)
_WHOLE_IN_EXPONENT = re.compile(r"\d(?:\.(\d+))?e\+?(\d\d?)", re.IGNORECASE)

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*+[A-Za-z]")
_BACKSPACES = re.compile("\x08+")
_TQDM_FILL = re.compile(r"%\|[^|\n]{0,400}+\|(?= *\d)")
# Each pattern follows a character in it, which is much quicker to look for.
_OTHER_FILLS = (
    ("\u2588", re.compile(r"\|[ \u2588-\u258f]*+\|(?= *\d+/)")),
    ("]", re.compile(r"\[[=>.]{5,}+\](?= - )")),
    ("\u2501", re.compile(r"[\u2501\u2578\u257a]++")),
)
# tqdm ends its line with `[elapsed<remaining, rate, postfix]`, and no newline.
_AFTER_A_BAR = re.compile(r"( \[\d\d?:[\d:]++[<,](?:[^\[\]\n]|\[[^\[\]\n]*+\])*+\])(?=[^\s,])")

_WRAPPER = re.compile(r"\b(?:np\.float\d+|tensor|Array|tf\.Tensor)\(\[?$")
_UNIT = re.compile(
    r"(?:%|[A-Za-z][\w/]*+| (?:%|m?s|secs?|seconds|[KMGT]i?B|[a-z]+/s(?:ec)?|s/it|ms/\w+)"
    r"(?![\w/])(?! ?[:=]))?"
)
_NAME = re.compile(r"(?:[^\W\d][\w./@%-]*+(?: ?\([^():=]{1,30}\))?+(?: (?=\w)|$))++$")
_NAME_END = " \t:\uff1a=\"'[(#>"
_SCALES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
_EVALUATION = rf"(?<![\w./-])({names.HELD_OUT}|dev|sanity)(?![\w/-]|\.\w)"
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
        "(?:mini ?)?batch|batches",
        "^s",
    )
)
_EPOCH = re.compile(rf"(?:^| )(?:epoch|ep|epo)(?: (?:train|{names.HELD_OUT}|num|no|idx|id))?$")
_NO_COUNTER = re.compile(
    r"\b(max|min|total|warm ?up|per|every|micro|mini(?! batch$)|accum\w*|decay|save|logging|skipped|nan|best|"
    r"ms|sec|time|tokens?|remaining|size|of(?! epoch$)) (\w+ )?\w+$"
)
# As in `Loss after epoch 3: 0.5` and `Loss (mean over 100 steps): 0.5`, up to the first number.
_NUMBER_IN_A_LABEL = re.compile(
    r"(.*loss\w*) +\(?(?:avg |average |mean )?(?:(at|after|for|in|on|@)|per|over|last|of)"
    r"((?: [\w-]+)*)[ #]*$",
    re.IGNORECASE,
)
_END_OF_A_LABEL = re.compile(r" *([A-Za-z]*) *\)? *(?:[:=]|\bis:?) *")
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
    """One layout is shared by all lines that differ only in their numbers and their padding."""

    fields: tuple[Field, ...] = ()
    counters: Mapping[str, Field] = dataclasses.field(default_factory=dict)
    """Under STEP, EPOCH and the like."""
    bar: BarStyle | None = None
    """Keras draws a bar once for each new value. Bars in tqdm's style keep showing the last one."""
    wording: str = ""
    """The text from the first counter to the first loss, with `#` for numbers and without spaces."""
    later_records: tuple[int, ...] = ()
    """The numbers at which further records begin on the same line."""


def as_shown(text: str) -> str:
    """Remove terminal codes, draw all progress bars alike, and give each state of a bar a line of its own."""
    text = _ESCAPE.sub("", text) if "\x1b" in text else text
    text = _BACKSPACES.sub("\n", text) if "\x08" in text else text
    has_percent = "%" in text and "%|" in text
    text = _TQDM_FILL.sub("%|#|", text) if has_percent else text
    for hint, fill in _OTHER_FILLS:
        text = fill.sub("|#|", text) if hint in text else text
    has_bar = has_percent or ("]" in text and ("it/s" in text or "s/it" in text))
    return _AFTER_A_BAR.sub("\\1\n", text) if has_bar else text


def split(line: str) -> tuple[tuple[str, ...], list[str]]:
    """Return the texts around a line's numbers, and the numbers."""
    parts = _TOKEN.split(line)
    return tuple(parts[::2]), parts[1::2]


def number(text: str) -> float:
    """Parse one of a line's numbers. A date or a time of day raises ValueError."""
    return float(text.replace(",", ""))


def fields_of(line: str) -> dict[str, float]:
    texts, numbers = split(line)
    return {field.name: number(numbers[field.at]) * field.scale for field in layout_of(texts, numbers).fields}


def layout_of(texts: Sequence[str], numbers: Sequence[str]) -> LineLayout:
    return _layout(re.sub(r"  +", "  ", "\n".join(texts).strip(" ")), "".join(map(_number_type, numbers)))


def shape_of(texts: Sequence[str]) -> str:
    """Join the texts around a line's numbers, so that lines can be compared whatever their padding."""
    return "#".join(texts).replace(" ", "")


def _number_type(text: str) -> str:
    """Return `w` for a whole number, `c` for a clock or a date, and else `f`."""
    if text.isdecimal() or text.removesuffix(".0").removesuffix(".").replace(",", "").isdecimal():
        return "w"
    if "e" in text or "E" in text:
        found = _WHOLE_IN_EXPONENT.fullmatch(text)
        return "w" if found and len(found[1] or "") <= int(found[2]) else "f"
    return "c" if ":" in text or text.count("-") == 2 else "f"


@lru_cache(maxsize=2048)
def _layout(skeleton: str, types: str) -> LineLayout:
    line = _Line(skeleton.split("\n"), types)
    if later_records := line.later_records():
        return LineLayout(later_records=later_records)
    counters = line.counters()
    is_evaluation = bool(_PHASE.search(skeleton))
    counting = {field.at for role, field in counters.items() if role in (STEP, EPOCH)}
    fields: dict[str, Field] = {}
    for field in line.named:
        name, context = _LLM_C.get(field.name, field.name), line.contexts[field.at]
        if not name or field.at in counting:
            continue
        if (is_evaluation or context) and not re.search(f"(?i){names.HELD_OUT}|train", name):
            name = f"{context or 'validation'} {name}"
        fields.setdefault(name, Field(name, field.at, field.unit))
    wording = ""
    if line.losses:
        first = min([line.losses[0], *counting])
        words = line.texts[first : line.losses[0] + 1]
        # What stands before the first counter's name is a logger's prefix, which varies.
        words[0] = _name_before(words[0])[1] if first in counting else words[0][-_LONGEST_NAME:]
        wording = shape_of(words).removesuffix("tensor(")
    return LineLayout(tuple(fields.values()), counters, line.bar, wording)


class _Line:
    """Names the numbers of a line. `texts[at]` stands before number `at`, whose type is `types[at]`."""

    def __init__(self, texts: list[str], types: str) -> None:
        self.texts, self.types = texts, types
        self.totals = {
            at - 1: Field("total", at)
            for at in range(1, len(types))
            if types[at - 1] != "c" and re.fullmatch(r"(?:[kKM]|it)? *(/|of) *", texts[at])
            if types[at] == "w" or (types[at] == "f" and texts[at + 1][:1] in _SCALES)
        }
        self.bar: BarStyle | None = None
        self._bar_counter: int | None = None
        self._bar_title: int | None = None
        of_the_bar = self._find_bar()
        self._all, self.contexts = self._name_numbers()
        self.totals = {
            at: dataclasses.replace(total, unit=self._all[total.at].unit) for at, total in self.totals.items()
        }
        unnamed = {*of_the_bar, *(total.at for total in self.totals.values())}
        self.named = [field for field in self._all if types[field.at] != "c" and field.at not in unnamed]
        self.losses = [
            field.at for field in self.named if kind_of(_LLM_C.get(field.name, field.name)) != "other"
        ]
        self._steps = sorted(
            (found[0], field.at, Field(found[1], field.at, field.unit))
            for field in self.named
            if (types[field.at] == "w" or field.scale > 1) and field.unit not in ("ms", "s")
            if (found := _counter(field.name))
        )

    def _find_bar(self) -> range:
        """Note the line's progress bar, and return the numbers that only draw it."""
        texts, types = self.texts, self.types
        for at in range(len(types) - 1):
            counter = at - 1 if at - 1 in self.totals else at
            has_times = types[at + 1] == "c" and re.fullmatch(r"[A-Za-z]*(?:/\?)? \[", texts[at + 1])
            if (has_times and texts[at + 2][:1] in ("<", ",")) or (counter < at and "|#|" in texts[counter]):
                percent = counter > 0 and texts[counter].startswith("%")
                self.bar, self._bar_counter, self._bar_title = "tqdm", counter, counter - percent
                end = at + 1
                while types[end : end + 1] == "c":
                    end += 1
                is_rate = end < len(types) and re.match(r"[A-Za-z]*/\w", texts[end + 1])
                return range(counter - percent, end + bool(is_rate))
            # Keras prints `50/50 [====] - 1s - loss: 1.5`, or the same without the bar.
            is_timed = counter == 0 and texts[at + 1] == " - " and texts[at + 2].startswith("s - ")
            if counter < at and (is_timed or re.fullmatch(r" +\|#\|(?: - ETA:| -)? +", texts[at + 1])):
                self.bar, self._bar_counter = "keras", counter
                return range(counter, at + 2)
        return range(0)

    def _name_numbers(self) -> tuple[list[Field], list[str]]:
        """Return each number with its name, and the word such as `eval` under which each stands."""
        texts = self.texts
        units = ["", *(found[0] if (found := _UNIT.match(text)) else "" for text in texts[1:])]
        named, contexts, context, label = [], [], "", dict[int, str]()
        for at, text in enumerate(texts[:-1]):
            lead, name = _name_before(text[len(units[at]) :])
            value = at + 1 + (at in self.totals)
            if at in label:
                name = label[at]
            elif (
                self.types[at] == "w"
                and value < len(self.types)
                and (inside := _NUMBER_IN_A_LABEL.match(text[-2 * _LONGEST_NAME :]))
                and (end := _END_OF_A_LABEL.fullmatch(texts[value]))
            ):
                lead, label[value] = _name_before(inside[1])
                name = (inside[3].strip() or end[1]) if inside[2] else ""
            # `Validation: 3/9` and `eval step 3` say what the line is about, and `val acc 0.5` does not.
            counts = self.types[at] == "w" and (_counter(name) or _is_epoch(name) or _CONTEXT.fullmatch(name))
            is_title = counts or at == self._bar_title
            for found in _CONTEXT.finditer(f"{lead} {name.replace('_', ' ')}" if is_title else lead):
                context = "validation" if (word := (found[1] or "").lower()) == "sanity" else word
            if not name and re.search(r"[|,]\s*$|^\s*$", text):
                # llm.c and others put the name last: `| 41.2% bf16 MFU | 152000 tok/s`.
                after = re.match(r"%? ?([A-Za-z][\w/ ]*?) *(?:[|,\]]|$(?<! ))", texts[at + 1])
                name = after[1] if after else ""
            named.append(Field(name, at, units[at + 1].strip()))
            contexts.append(context)
        if self.types == "wf" and not texts[0] and texts[1].strip() in ("train", "val"):  # build-nanogpt
            named = [Field("step", 0), Field(f"{texts[1].strip()} loss", 1)]
        return named, contexts

    def later_records(self) -> tuple[int, ...]:
        steps = [at for _, at, field in self._steps if field.name == self._steps[0][2].name]
        if len(steps) > 1 and self.losses and steps[0] < self.losses[0] < steps[1] < self.losses[-1]:
            return tuple(steps[1:])
        return ()

    def counters(self) -> dict[str, Field]:
        epoch = next((field for field in self.named if self._counts_epochs(field)), None)
        others = [field for _, _, field in self._steps] + self._unnamed_counters(epoch)
        step = others.pop(0) if others else None
        title = "" if self._bar_title is None else names.plain(self._all[self._bar_title].name)
        if self._bar_counter is not None and not epoch and re.search(r"(^| )epochs?$", title):
            epoch = Field("epoch", self._bar_counter)
            if step and step.at == epoch.at:
                step = epoch if self.losses else None
        epoch = epoch or (step and self._unnamed_epoch(step))
        iteration = next((field for field in others if not (epoch and field.at == epoch.at)), None)
        counters = {}
        for role, total, field in (
            (STEP, PLANNED, step),
            (EPOCH, EPOCHS, epoch),
            (ITERATION, ITERATIONS, iteration),
        ):
            if field:
                counters[role] = field
                if field.at in self.totals:
                    counters[total] = self.totals[field.at]
        if stated := next(
            (field for field in self.named if names.plain(field.name) in names.PLANNED_STEPS), None
        ):
            counters.setdefault(PLANNED, stated)
        return counters

    def _counts_epochs(self, field: Field) -> bool:
        return _is_epoch(field.name) or (field.at in self.totals and names.plain(field.name) == "epochs")

    def _unnamed_counters(self, epoch: Field | None) -> list[Field]:
        """Return the numbers that count without a name, the likeliest step first."""
        texts, types = self.texts, self.types
        found = []
        for at in range(1, len(types) - 1):
            is_pair = types[at - 1 : at + 1] == "ww" and self.losses[:1] == [at + 1]
            if texts[at] == "|" and texts[at + 1].startswith("|Loss"):  # torchtune: `epoch|step|Loss: 1.5`
                found.append(Field("step", at))
            elif (
                is_pair
                and texts[at - 1].endswith("[")
                and texts[at].strip() == ","
                and texts[at + 1][0] == "]"
            ):
                found.append(Field(SHARE, at))  # `[epoch, batch] loss: 1.5`
        # The share nearest the loss, since ranks and dates are written alike, and come first.
        first_loss = next(iter(self.losses), 0)
        for at in sorted(self.totals, key=lambda at: (at > first_loss, abs(at - first_loss))):
            name = self._all[at].name
            is_date = (types[at + 2 : at + 3] == "c" and texts[at + 2] == " ") or "/" in (
                texts[at],
                texts[at + 2],
            )
            is_title = not name or texts[at].rstrip().endswith("[") or _CONTEXT.fullmatch(name)
            is_other = (
                at == self._bar_counter or is_date or "rank" in name.lower() or (epoch and at == epoch.at)
            )
            is_score = re.fullmatch(r"% *\(", texts[at])  # `Acc: 10.0% (128/1280)`
            is_before_a_dict = "{'" in "".join(texts[: first_loss + 1])  # Trainer's bar, only now and then.
            if types[at] == "w" and is_title and not (is_other or is_score or is_before_a_dict):
                found.append(Field(SHARE, at))
        if (counter := self._bar_counter) is not None:
            place = sum(field.name == "step" for field in found) if counter in self.totals else len(found)
            found.insert(place, Field(BAR, counter, self._all[counter].unit))
        return found

    def _unnamed_epoch(self, step: Field) -> Field | None:
        """Find the epoch in `[3][10/50]`, `[3/9][10/50]`, `Train: 3 [10/50]`, `[3, 10]` or before a bar."""
        start = self._bar_title if step.name == BAR and self._bar_title is not None else step.at
        at = start - 1 - (start - 2 in self.totals)
        if step.name not in (BAR, SHARE) or at < 0 or self.types[at] != "w":
            return None
        name, between = self._all[at].name, self.texts[start].strip()
        if step.name == BAR:
            is_next_to_it = at in self.totals and not re.search(r"\w", between)
        else:
            is_next_to_it = between.replace(" ", "") in ("][", ",") or (between == "[" and bool(name))
        is_title = not name or _CONTEXT.fullmatch(name) or _counter(name)
        return Field("epoch", at) if is_next_to_it and is_title else None


def _name_before(text: str) -> tuple[str, str]:
    """Split the text before a number into what leads up to its name, and the name."""
    text = _WRAPPER.sub("", text).rstrip(_NAME_END)
    found = _NAME.search(text[-_LONGEST_NAME:])
    return (text[: -len(found[0])], found[0]) if found else (text, "")


def _can_count(name: str) -> bool:
    """Tell a counter from a setting such as `max_steps`, and from a metric such as `train_loss_step`."""
    last_word = name.rpartition(" ")[2]
    is_metric = kind_of(last_word) != "other" or names.is_other_metric(last_word)
    return not is_metric and not _NO_COUNTER.search(names.plain(name))


def _is_epoch(name: str) -> bool:
    return bool(_EPOCH.search(names.plain(name))) and _can_count(name)


def _counter(name: str) -> tuple[int, str] | None:
    """Return the rank and the word of a name that counts steps."""
    plain = names.plain(name)
    if plain.endswith("step max steps") or _can_count(name):
        for rank, pattern in enumerate(_COUNTERS):
            if found := pattern.search(plain):
                return rank, found[1]
    return None
