"""What a module must offer to be a log format. `known_formats.py` lists those that do."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from twinrun.analysis.readers.files import CUT_OFF, LogFile, Part
from twinrun.analysis.readers.log import PATTERN_ADVICE, Log, UnreadLinesError
from twinrun.errors import InputError


@dataclass(frozen=True, kw_only=True)
class StdoutFormat:
    """A framework's standard output, which is known by one kind of line anywhere in it."""

    mark: re.Pattern[str]
    """A line that only this framework prints."""
    hints: tuple[str, ...]
    """Such a line holds one of these, which are much quicker to look for."""
    whole_line: re.Pattern[str]
    """A file's last line is dropped as cut off unless it ends in a newline or matches this."""
    parse: Callable[[Iterable[str], str | None], Log]
    """Takes the text in blocks of whole lines, and the metric."""

    def is_in(self, text: str) -> bool:
        return any(hint in text for hint in self.hints) and bool(self.mark.search(text))

    def read(self, file: LogFile, metric: str | None) -> Log:
        def whole_lines() -> Iterator[str]:
            for block in file.blocks():
                last = block[block.rfind("\n") + 1 :]
                if last.strip() and not self.whole_line.search(last):
                    file.warnings.add(CUT_OFF)
                    block = block.removesuffix(last)
                yield block

        try:
            return self.parse(whole_lines(), metric)
        except UnreadLinesError as error:
            raise InputError(f"{file.path}: {error}. {PATTERN_ADVICE}") from None


@dataclass(frozen=True)
class LogFormat:
    """The ways in which one format is met; most have one. A function returns None for another format's log.

    `metric` is the one that the user asked for, or None for the training loss.
    """

    description: str
    """Continues "twinrun reads: " in the error about a log of no known format."""
    _: KW_ONLY
    address: Callable[[str, str | None], list[Log] | None] | None = None
    """Takes what the user typed, such as a URL, and the metric. It sets each log's name and location."""
    folder: Callable[[Path, str, str | None], list[Log] | None] | None = None
    """Takes a folder, the name to show for it, and the metric. It sets each log's name and location."""
    binary: Callable[[LogFile, str | None, str | None], list[Log] | None] | None = None
    """Takes a file that need not be text, the metric, and the NAME of `FILE#NAME` if the user gave one."""
    container: Callable[[LogFile, str], list[Part] | None] | None = None
    """Takes a text file and its first megabyte, and returns the texts in it, of any format."""
    output: StdoutFormat | None = None
    document: Callable[[LogFile, str, str | None, str | None], list[Log] | None] | None = None
    """Takes a text file, its first megabyte, the metric, and the NAME of `FILE#NAME` if the user gave one."""
