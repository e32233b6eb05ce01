"""Finds which framework printed a text log, and feeds its reader whole lines."""

from collections.abc import Iterator
from types import ModuleType

from twinrun.analysis.readers import megatron, mlperf, nemo, torchtitan
from twinrun.analysis.readers.files import CUT_OFF, LogFile
from twinrun.analysis.readers.log import Log

# Each has MARK (a line that only it prints), HINTS (parts of MARK that are quicker to look for),
# WHOLE_LINE (a line that was not cut off) and read().
# MLPerf comes before NeMo because a log with both has more digits in the former.
_READERS = (megatron, torchtitan, mlperf, nemo)


def find_reader(text: str) -> ModuleType | None:
    return next(
        (
            reader
            for reader in _READERS
            if any(hint in text for hint in reader.HINTS) and reader.MARK.search(text)
        ),
        None,
    )


def read(file: LogFile, reader: ModuleType, metric: str | None) -> Log:
    def whole_lines() -> Iterator[str]:
        for block in file.blocks():
            last = block[block.rfind("\n") + 1 :]
            if last.strip() and not reader.WHOLE_LINE.search(last):
                file.warnings.add(CUT_OFF)
                block = block.removesuffix(last)
            yield block

    return reader.read(whole_lines(), metric)
