"""Collects the numbers of a log's printed lines, sorted by the kind of line that they are on."""

import itertools
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from twinrun.analysis.curves.run import Floats, Kind, kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.files import CUT_OFF
from twinrun.analysis.readers.printouts import line_layout
from twinrun.analysis.readers.printouts.line_layout import Field, LineLayout
from twinrun.errors import InputError
from twinrun.formats.megatron_output import strip_colours

PLACE, STEP, PLANNED, EPOCH, EPOCHS = "#place", "#step", "#planned", "#epoch", "#epochs"
GRAD_NORMS = ("norm", "grad", "gn")
STEP_TIMES = ("dt", "time", "iter time", "step time", "elapsed time per iteration ms")

_OF_INTEREST = re.compile(
    r"loss|step|iter|batch|epoch|nll|entropy|norm|trl:|tel:|\d (?:train|val) |train_runtime"
)
# A comment, or the format string that prints the lines, in a log that begins with its own script.
_SOURCE_CODE = re.compile(r"^ *# |:[-+ ,<>]?\d*\.\d+[feg]\}|%-?\d*\.\d+f|^ *print\w*\(")
_LONGEST_LINE = 20_000
_MOST_KINDS = 2000
_LEARN_AFTER = 100
_SINGLY_AT_MOST = 2**14


@dataclass(eq=False)
class Lines:
    """The lines that name the same things, in any order: the column PLACE has the order of writing."""

    layout: LineLayout
    example: str
    columns: dict[str, "array[float]"] = field(default_factory=dict)
    abbreviated: set[str] = field(default_factory=set)
    """The names whose numbers are written like `85.8G`."""

    def __getitem__(self, name: str) -> Floats:
        return np.frombuffer(self.columns[name])

    def __len__(self) -> int:
        return len(self.columns[PLACE])

    @property
    def has_step(self) -> bool:
        return STEP in self.columns

    @property
    def step_word(self) -> str | None:
        return self.layout.step.name if self.layout.step else None

    @property
    def is_dict(self) -> bool:
        """Whether they are printed dicts, as Hugging Face's are."""
        return "{'" in self.example

    def losses(self, kind: Kind | None = None) -> list[str]:
        return [
            name
            for name in self.columns
            if _is_loss(name) and kind in (None, kind_of(name)) and not names.is_side_loss(name)
        ]


def merged(kinds: Iterable[Lines], name: str) -> tuple[Floats, Floats]:
    """The places and the values of a column, in the order of writing."""
    pairs = [(lines[PLACE], lines[name]) for lines in kinds] or [(np.empty(0), np.empty(0))]
    places, values = pairs[0] if len(pairs) == 1 else map(np.concatenate, zip(*pairs, strict=True))
    if (places[1:] > places[:-1]).all():
        return places, values
    order = np.argsort(places, kind="stable")
    return places[order], values[order]


class Collector:
    def __init__(self, metric: str | None) -> None:
        self.kinds: dict[tuple[object, ...], Lines] = {}
        self.warnings: set[str] = set()
        self._metric = metric
        self._count = 0
        self._known: dict[LineLayout, tuple[Lines, dict[str, Field]] | None] = {}
        self._examples: dict[LineLayout, str] = {}
        self._singly = Counter[LineLayout]()
        self._usual: tuple[LineLayout, re.Pattern[str]] | None = None

    def read(self, block: str) -> None:
        whole, newline, last = strip_colours(block).rpartition("\n")
        text, start = whole + newline, 0
        while start < len(text):
            # Small pieces until the usual line is known.
            end = len(text) if self._usual else text.find("\n", start + _SINGLY_AT_MOST) + 1 or len(text)
            self._read_whole_lines(text[start:end])
            start = end
        if self._is_cut_off(last):
            self.warnings.add(CUT_OFF)
        else:
            self._read_singly(last)

    def _read_whole_lines(self, text: str) -> None:
        if self._usual is None:
            self._read_singly(text)
        else:
            layout, pattern = self._usual
            parts, width = pattern.split(text), pattern.groups + 1
            around = parts[::width]
            # What each piece of other text adds to the count of lines, so that the order is kept.
            added, first = np.zeros(len(around)), self._count
            for index in np.flatnonzero(np.array(list(map(len, around)))).tolist() if any(around) else ():
                before = self._count
                self._count += index
                self._read_singly(around[index])
                self._count -= index
                added[index] = self._count - before
            self._take(layout, parts, width, first + np.cumsum(added[:-1] + 1))
            self._count += len(around) - 1
        for layout, count in self._singly.most_common(1):
            if count > (max(_LEARN_AFTER, text.count("\n") // 2) if self._usual else _LEARN_AFTER):
                self._usual = layout, self._pattern(layout)
                self._singly.clear()
        if self._usual:
            self._singly.clear()

    def _take(self, layout: LineLayout, parts: list[str], width: int, places: Floats) -> None:
        known = self._known[layout]
        assert known is not None
        lines, kept = known
        lines.columns[PLACE].frombytes(places.tobytes())
        captured = sorted({each.at for each in kept.values()})
        for name, each in kept.items():
            cells = parts[1 + captured.index(each.at) :: width]
            if cells and cells.count(cells[0]) == len(cells):
                values = np.full(len(cells), float(cells[0]))
            else:
                values = np.fromiter(map(float, cells), np.float64, len(cells))
            lines.columns[name].frombytes((values * each.scale).tobytes())

    def _pattern(self, layout: LineLayout) -> re.Pattern[str]:
        """Matches whole lines like the example, many at a time, and captures the numbers that are kept."""
        known = self._known[layout]
        assert known is not None
        captured = {each.at for each in known[1].values()}
        texts, numbers = line_layout.split(self._examples[layout])
        pattern = "^"
        for at, text in enumerate(texts):
            pattern += re.sub(r"(?:\\ )+", " ++", re.escape(text if at == len(numbers) else text.rstrip(" ")))
            if at == len(numbers):
                break
            pattern += " *+"
            if layout.step and at == layout.step.at and numbers[at].isdecimal():
                pattern += "([0-9]++)"
            elif at in captured:
                pattern += r"(-?+[0-9]++\.?+[0-9]*+(?:[eE][-+][0-9]++)?+|nan|inf)"
            else:
                pattern += (
                    f"[-+.0-9{re.sub('[^,:eET]', '', numbers[at])}]++"
                    if numbers[at][-1].isdigit()
                    else r"\w++"
                )
        return re.compile(pattern + "\n", re.MULTILINE)

    def _read_singly(self, text: str) -> None:
        for line in text.split("\n"):
            lowered = line.lower()
            if not _OF_INTEREST.search(lowered) or _SOURCE_CODE.search(line[:_LONGEST_LINE]):
                continue
            if len(line) <= _LONGEST_LINE:
                self._read_line(line)
            elif "loss" in lowered:
                self.warnings.add(f"Lines of more than {_LONGEST_LINE:,} characters were left out.")

    def _read_line(self, line: str) -> None:
        texts, numbers = line_layout.split(line)
        layout = line_layout.layout_of(texts, numbers)
        if layout.later_records:  # Ranks that print at once can share a line.
            pieces = [text + number for text, number in zip(texts, [*numbers, ""], strict=True)]
            for start, end in itertools.pairwise([0, *layout.later_records, None]):
                self._read_line("".join(pieces[start:end]))
            return
        if layout not in self._known:
            if len(self._known) > 10 * _MOST_KINDS:
                self._known = {each: known for each, known in self._known.items() if self._is_usual(each)}
                self._examples = {each: self._examples[each] for each in self._known}
            self._known[layout], self._examples[layout] = self._kind_of_line(layout, line), line
        if known := self._known[layout]:
            lines, kept = known
            self._count += 1
            self._singly[layout] += 1
            lines.columns[PLACE].append(self._count)
            for name, each in kept.items():
                if layout.step and _is_loss(name):
                    _refuse_comma(numbers[each.at], texts[each.at + 1], each.at + 1 < len(numbers), line)
                lines.columns[name].append(line_layout.number(numbers[each.at]) * each.scale)

    def _is_usual(self, layout: LineLayout) -> bool:
        return layout in self._singly or (self._usual is not None and layout is self._usual[0])

    def _kind_of_line(self, layout: LineLayout, line: str) -> tuple[Lines, dict[str, Field]] | None:
        """The kind of line that this is, and the numbers to keep of it."""
        kept = {each.name: each for each in layout.fields if self._is_kept(each.name)}
        roles = {STEP: layout.step, PLANNED: layout.planned, EPOCH: layout.epoch, EPOCHS: layout.epochs}
        if not (kept or layout.step or layout.epoch):
            return None
        kept |= {role: each for role, each in roles.items() if each}
        # What stands before the step and is not kept is a logger's prefix, which varies.
        named = [each.name for each in layout.fields if layout.step and each.at > layout.step.at]
        named = named if any(map(_is_loss, kept)) else []  # Or any prose with `Step 1` would be a kind.
        units = [
            each.unit for each in kept.values() if each.scale == 1 and names.plain(each.name) in STEP_TIMES
        ]
        key = (layout.step and layout.step.name, *kept, *named, *units)
        if key not in self.kinds:
            if len(self.kinds) >= _MOST_KINDS:
                raise InputError(f"it has more than the limit of {_MOST_KINDS:,} kinds of line")
            self.kinds[key] = Lines(layout, line.strip(), {name: array("d") for name in (PLACE, *kept)})
        self.kinds[key].abbreviated |= {name for name, each in kept.items() if each.scale > 1}
        return self.kinds[key], kept

    def _is_kept(self, name: str) -> bool:
        return (
            names.is_wanted(name, self._metric)
            or _is_loss(name)
            or names.plain(name) in (*GRAD_NORMS, *STEP_TIMES, "train runtime")
        )

    def _is_cut_off(self, last: str) -> bool:
        """Many whole logs lack a final newline too, so ask whether the line is the start of a usual one."""
        if len(last) > _LONGEST_LINE:
            return False
        texts, numbers = line_layout.split(last)
        if not numbers:
            return False
        shape = _shape(texts)
        verdicts = []
        for example in self._examples.values():
            whole_texts, whole_numbers = line_layout.split(example)
            if _shape(whole_texts) == shape:
                decimals = _decimals(numbers[-1]) < min(_decimals(whole_numbers[-1]), 6)
                verdicts.append(not texts[-1] and decimals)
                if not verdicts[-1]:
                    return False
            elif _shape(whole_texts).startswith(shape):
                verdicts.append(True)
        return any(verdicts)


def _shape(texts: Sequence[str]) -> str:
    return "\n".join(texts).replace(" ", "")


def _decimals(text: str) -> float:
    return len(text.partition(".")[2]) if text[-1] in "0123456789." else math.inf


def _is_loss(name: str) -> bool:
    return kind_of(name) != "other"


def _refuse_comma(number: str, after: str, more_numbers: bool, line: str) -> None:
    if "." not in number and ("," in number or (after == "," and more_numbers)):
        raise InputError(f"the loss seems to have a decimal comma in {line.strip()[:200]!r}")
