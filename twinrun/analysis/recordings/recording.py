"""One recording, with all its ranks, or else an error that says what it lacks."""

import sys
from pathlib import Path

import numpy as np

from twinrun.analysis.recordings.assembly import Assembly, Sketch, UncoveredError
from twinrun.errors import InputError
from twinrun.formats.recording import (
    Header,
    Input,
    Kind,
    RecordedStep,
    Table,
    index_files,
    read_index,
    read_sketches,
)
from twinrun.wording import plural

_MOST_RANKS_NAMED = 8


class Recording:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = index_files(folder)
        if not self._files:
            raise InputError(f"{folder} is not a recording. Give a folder that `twinrun record` wrote.")
        self._lines: list[list[RecordedStep]] = []
        self._tables: list[list[Table]] = []
        self._assemblies: dict[tuple[tuple[int, int], ...], Assembly] = {}
        headers = [self._read_rank(file) for file in self._files]
        self.header = headers[0]
        self._check_ranks(headers)
        self.steps = self._count_steps()
        lines = [line for own in self._lines for line in own]
        self.bits = min(line.bits for line in lines)
        self.nudged_bits = min(line.nudged_bits for line in lines)
        self.optimizers = {name for line in lines for name in line.optimizers}
        self.degrees = {"the number of ranks": self.header.ranks, **lines[0].degrees}

    def sketches(self, step: int, kind: Kind) -> dict[str, Sketch]:
        stored = [
            (rank, line.sections[kind])
            for rank, lines in enumerate(self._lines)
            for line in lines
            if line.step == step and kind in line.sections
        ]
        tables = tuple((rank, section.table) for rank, section in stored)
        if tables not in self._assemblies:
            try:
                assembly = Assembly([self._tables[rank][table] for rank, table in tables], self.header.size)
            except UncoveredError as error:
                raise InputError(f"{self.folder} cannot be compared: {error}.") from None
            self._assemblies[tables] = assembly

        def read(number: int, rows: int) -> np.ndarray:
            rank, section = stored[number]
            return read_sketches(self._files[rank], section, rows, self.header.size)

        return self._assemblies[tables].sketches(read)

    def batch(self, step: int) -> dict[str, Input]:
        """Of all ranks together."""
        inputs: dict[str, Input] = {}
        for line in (line for lines in self._lines for line in lines if line.step == step):
            for name, own in line.batch.items():
                inputs.setdefault(name, Input(own.length, own.is_exact, [])).fingerprints.extend(
                    own.fingerprints
                )
        return inputs

    def _read_rank(self, file: Path) -> Header:
        header, lines = read_index(file)
        self._lines.append(lines)
        self._tables.append([table for line in lines for table in line.tables])
        for table in self._tables[-1]:
            table.names[:] = map(sys.intern, table.names)
        return header

    def _check_ranks(self, headers: list[Header]) -> None:
        kinds = {(each.ranks, each.size, each.steps, each.nudge) for each in headers}
        present, ranks = {each.rank for each in headers}, self.header.ranks
        if len(kinds) > 1 or len(present) < len(headers) or max(present) >= ranks:
            raise InputError(f"{self.folder} holds ranks of several recordings. Record into an empty folder.")
        if len(present) < ranks:
            missing = [
                rank for rank in range(min(ranks, len(present) + _MOST_RANKS_NAMED)) if rank not in present
            ]
            named = ", ".join(map(str, missing)) + (", ..." if len(missing) < ranks - len(present) else "")
            raise InputError(
                f"{self.folder} lacks rank {named} of {ranks}. Every node has to see that folder, and every "
                "rank has to get the recorder's variables and step an optimizer."
            )

    def _count_steps(self) -> int:
        counts = [max((line.step for line in lines), default=0) for lines in self._lines]
        if min(counts) < max(*counts, 1):
            raise InputError(
                f"{self.folder} is incomplete: rank {counts.index(min(counts))} ended after "
                f"{plural(min(counts), 'step')}, of {self.header.steps}. Record again."
            )
        return counts[0]
