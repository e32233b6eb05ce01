"""Collects the numbers of a log's printed lines, sorted by the kind of line that they are on."""

import itertools
import math
import re
from array import array
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.readers import bulk, names
from twinrun.analysis.readers.files import CUT_OFF
from twinrun.analysis.readers.printouts import line_layout
from twinrun.analysis.readers.printouts.line_layout import EPOCH, STEP, Field, LineLayout
from twinrun.analysis.readers.printouts.lines import PLACE, Lines, is_loss
from twinrun.errors import InputError

GRAD_NORMS = ("norm", "grad", "gn")
STEP_TIMES = ("dt", "time", "iter time", "step time", "elapsed time per iteration ms")

_RELEVANT = r"loss|step|iter|batch|epoch|\bep\b|nll|entropy|norm|trl:|tel:|\d (?:train|val) |train_runtime"
# A comment, or the format string that prints the lines, in a log that begins with its own script.
_SOURCE_CODE = re.compile(r"^ *# |:[-+ ,<>]?\d*\.\d+[feg]\}|%-?\d*\.\d+f|^ *print\w*\(")
_LONGEST_LINE = 20_000
_MOST_KINDS = 2000
_MOST_WORDINGS = 100
"""Beyond this many, the wording holds something that changes, such as a sample's name."""


@dataclass
class Unparsed:
    """Lines of one shape that speak of a loss, and on which no value of one was found."""

    example: str
    is_bar: bool
    places: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass(eq=False)
class _Kind:
    layout: LineLayout
    example: str
    columns: dict[str, "array[float]"]
    abbreviated: set[str] = field(default_factory=set)


class Collector:
    def __init__(self, metric: str | None) -> None:
        self.warnings: set[str] = set()
        self.unparsed: dict[str, Unparsed] = {}
        self._kinds: dict[tuple[object, ...], _Kind] = {}
        self._wordings: set[str] = set()
        self._metric = metric
        self._relevant = re.compile("|".join([_RELEVANT, *map(re.escape, names.hints(metric))]))
        self._count = 0
        self._known: dict[LineLayout, tuple[_Kind, dict[str, Field]] | None] = {}
        self._examples: dict[LineLayout, str] = {}
        self._singly = Counter[LineLayout]()
        self._usual: tuple[LineLayout, re.Pattern[str]] | None = None

    def read(self, block: str) -> None:
        whole, newline, last = line_layout.as_shown(block).rpartition("\n")
        for piece in bulk.pieces(whole + newline, lambda: self._usual is not None):
            self._read_whole_lines(piece)
        if self._is_cut_off(last):
            self.warnings.add(CUT_OFF)
        else:
            self._read_singly(last)

    def kinds(self) -> list[Lines]:
        found = []
        for kind in self._kinds.values():
            columns = {name: np.frombuffer(column) for name, column in kind.columns.items()}
            step = kind.layout.counters.get(STEP)
            lines = Lines(kind.layout, kind.example, columns, kind.abbreviated, step.name if step else None)
            is_in_order = (lines[PLACE][1:] > lines[PLACE][:-1]).all()
            found.append(lines if is_in_order else lines.take(lines[PLACE].argsort()))
        return found

    def _read_whole_lines(self, text: str) -> None:
        if self._usual is None:
            self._read_singly(text)
        else:
            layout, pattern = self._usual
            around, numbers = bulk.split(pattern, text)
            # What each piece of other text adds to the count of lines, so that the order is kept.
            added, first = np.zeros(len(around)), self._count
            for index in np.flatnonzero(np.array(list(map(len, around)))).tolist() if any(around) else ():
                before = self._count
                self._count += index
                self._read_singly(around[index])
                self._count -= index
                added[index] = self._count - before
            self._take(layout, numbers, first + np.cumsum(added[:-1] + 1))
            self._count += len(around) - 1
        for layout, count in self._singly.most_common(1):
            if count > max(bulk.LEARN_AFTER, text.count("\n") // 2 if self._usual else 0):
                self._usual = layout, self._pattern(layout)
        if self._usual:
            self._singly.clear()

    def _take(self, layout: LineLayout, numbers: list[Floats], places: Floats) -> None:
        known = self._known[layout]
        assert known is not None
        kind, kept = known
        kind.columns[PLACE].frombytes(places.tobytes())
        captured = dict(zip(sorted({number.at for number in kept.values()}), numbers, strict=True))
        for name, number in kept.items():
            kind.columns[name].frombytes((captured[number.at] * number.scale).tobytes())

    def _pattern(self, layout: LineLayout) -> re.Pattern[str]:
        """Make a pattern that matches whole lines like the example, and captures the kept numbers."""
        known = self._known[layout]
        assert known is not None
        captured = {number.at for number in known[1].values()}
        step = layout.counters.get(STEP)
        texts, numbers = line_layout.split(self._examples[layout])
        pattern = "^"
        for at, text in enumerate(texts):
            pattern += re.sub(r"(?:\\ )+", " ++", re.escape(text.rstrip(" "))) + " *+"
            if at == len(numbers):
                break
            if step and at == step.at and numbers[at].isdecimal():
                pattern += "([0-9]++)"
            elif at in captured:
                pattern += r"(-?+[0-9]++\.?+[0-9]*+(?:[eE][-+][0-9]++)?+|nan|inf)"
            elif numbers[at][-1].isdigit():
                pattern += f"[-+.0-9{re.sub('[^,:eET]', '', numbers[at])}]++"
            else:
                pattern += r"\w++"
        return re.compile(pattern + "\n", re.MULTILINE)

    def _read_singly(self, text: str) -> None:
        for line in text.split("\n"):
            lowered = line.lower()
            if not self._relevant.search(lowered) or _SOURCE_CODE.search(line[:_LONGEST_LINE]):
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
                self._known = {old: known for old, known in self._known.items() if self._is_usual(old)}
                self._examples = {old: self._examples[old] for old in self._known}
            self._known[layout], self._examples[layout] = self._kind_of_line(layout, line), line
        is_unparsed = not layout.wording and bool(numbers) and _names_an_unread_loss(line, layout)
        if known := self._known[layout]:
            kind, kept = known
            self._count += 1
            self._singly[layout] += not is_unparsed
            kind.columns[PLACE].append(self._count)
            for name, number in kept.items():
                if STEP in kept and is_loss(name):
                    _refuse_comma(
                        numbers[number.at], texts[number.at + 1], number.at + 1 < len(numbers), line
                    )
                kind.columns[name].append(line_layout.number(numbers[number.at]) * number.scale)
        if is_unparsed and (
            (shape := line_layout.shape_of(texts)) in self.unparsed or len(self.unparsed) < _MOST_KINDS
        ):
            self.unparsed.setdefault(shape, Unparsed(line.strip(), bool(layout.bar))).places.append(
                self._count + 0.5
            )

    def _is_usual(self, layout: LineLayout) -> bool:
        return layout in self._singly or (self._usual is not None and layout is self._usual[0])

    def _kind_of_line(self, layout: LineLayout, line: str) -> tuple[_Kind, dict[str, Field]] | None:
        """Return the kind of line that this is, and the numbers to keep of it."""
        kept = {number.name: number for number in layout.fields if self._is_kept(number.name)}
        step, epoch = layout.counters.get(STEP), layout.counters.get(EPOCH)
        if not (kept or step or epoch):
            return None
        # What stands before the step and is not kept is a logger's prefix, which varies.
        named = [number.name for number in layout.fields if step and number.at > step.at]
        if not any(map(is_loss, kept)):  # Or any prose with `Step 1` would be a kind.
            named = names.plain(epoch.name).split()[-2:] if epoch else []
        units = [
            number.unit
            for name, number in kept.items()
            if number.scale == 1 and names.plain(name) in STEP_TIMES
        ]
        if len(self._wordings) < _MOST_WORDINGS and not layout.bar:
            self._wordings.add(layout.wording)
        wording = layout.wording if layout.wording in self._wordings else None
        kept |= layout.counters
        key = (step and step.name, layout.bar, wording, *kept, *named, *units)
        if key not in self._kinds:
            if len(self._kinds) >= _MOST_KINDS:
                raise InputError(f"it has more than the limit of {_MOST_KINDS:,} kinds of line")
            self._kinds[key] = _Kind(layout, line.strip(), {name: array("d") for name in (PLACE, *kept)})
        self._kinds[key].abbreviated |= {name for name, number in kept.items() if number.scale > 1}
        return self._kinds[key], kept

    def _is_kept(self, name: str) -> bool:
        return (
            names.is_wanted(name, self._metric)
            or is_loss(name)
            or names.plain(name) in (*GRAD_NORMS, *STEP_TIMES, "train runtime")
        )

    def _is_cut_off(self, last: str) -> bool:
        """Tell whether a last line is only the start of a usual one. Whole logs may lack a newline too."""
        if len(last) > _LONGEST_LINE:
            return False
        texts, numbers = line_layout.split(last)
        if not numbers:
            return False
        shape = line_layout.shape_of(texts)
        verdicts = []
        for example in self._examples.values():
            whole_texts, whole_numbers = line_layout.split(example)
            if (whole := line_layout.shape_of(whole_texts)) == shape:
                decimals = _decimals(numbers[-1]) < min(_decimals(whole_numbers[-1]), 6)
                verdicts.append(not texts[-1] and decimals)
                if not verdicts[-1]:
                    return False
            elif whole.startswith(shape):
                verdicts.append(True)
        return any(verdicts)


def _names_an_unread_loss(line: str, layout: LineLayout) -> bool:
    """Tell whether the word stands in the line outside the name of a number, such as `loss scale`."""
    return line.lower().count("loss") > sum("loss" in number.name.lower() for number in layout.fields)


def _decimals(text: str) -> float:
    return len(text.partition(".")[2]) if text[-1] in "0123456789." else math.inf


def _refuse_comma(number: str, after: str, more_numbers: bool, line: str) -> None:
    if "." not in number and ("," in number or (after == "," and more_numbers)):
        raise InputError(f"the loss seems to have a decimal comma in {line.strip()[:200]!r}")
