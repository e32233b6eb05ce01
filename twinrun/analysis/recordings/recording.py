"""One recording, with all its ranks, or else an error that says what it lacks."""

import collections
import functools
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from twinrun.analysis.recordings.assembly import Assembly, Sketch, UncoveredError
from twinrun.errors import InputError
from twinrun.formats.facts import Batch, JobFacts, total
from twinrun.formats.recording import (
    OUTPUT_SIZE,
    Header,
    Input,
    Kind,
    Output,
    RecordedStep,
    Table,
    Targets,
    Tokens,
    index_files,
    read_index,
    read_sketches,
)
from twinrun.wording import plural

_MOST_RANKS_NAMED = 8
_SECTIONS_KEPT = 8
# Ranks may hold unlike tensors under one name here, such as the pieces of a frozen layer cut by hand.
_MAY_BE_UNPLACED: tuple[Kind, ...] = ("state", "buffers", "unstepped", "frozen")


@dataclass(frozen=True)
class Activation:
    """The sketch of what a module computed for a step's trained tokens, on all ranks."""

    of: Output
    call: int
    """Tells apart the calls of one module."""
    values: np.ndarray
    gradient: np.ndarray | None


class Recording:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = index_files(folder)
        if not self._files:
            raise InputError(f"{folder} is not a recording. Give a folder that `twinrun record` wrote.")
        self._lines: list[list[RecordedStep]] = []
        self._tables: list[list[Table]] = []
        self._assemblies: dict[tuple[tuple[int, int], ...], Assembly] = {}
        self.sketches = functools.lru_cache(_SECTIONS_KEPT)(self._sketches)
        headers = [self._read_rank(file) for file in self._files]
        self.header = headers[0]
        self._check_ranks(headers)
        self.facts = JobFacts(folder)
        self.steps = self._recorded_steps()
        """Their numbers. One after the warm-up may follow those that were asked for."""
        lines = [line for lines in self._lines for line in lines]
        self.bits = min(line.bits for line in lines)
        self.nudged_bits = min(line.nudged_bits for line in lines)
        self.optimizers = {name for line in lines for name in line.optimizers}
        self.degrees = {"the number of ranks": self.header.ranks, **lines[0].degrees}
        self.unplaced = next((line.unplaced for line in lines if line.unplaced), None)
        """Why the gradients and the optimizer's state are missing, and perhaps the weights."""

    @property
    def asked_steps(self) -> range:
        return range(self.header.start, self.header.start + self.header.steps)

    def iteration(self, step: int) -> int:
        return next(line.iteration or step for line in self._lines[0] if line.step == step)

    def batch(self, step: int) -> Batch | None:
        return self.facts.batches.get(self.facts.iterations.get(step + self.facts.resumed_at, 0))

    def rows(self, step: int) -> dict[str, Input]:
        """Return the fingerprints of the rows that all ranks were given."""
        inputs: dict[str, Input] = {}
        for line in (line for lines in self._lines for line in lines if line.step == step):
            for name, tensor in line.batch.items():
                inputs.setdefault(name, Input(tensor.length, tensor.is_exact, [])).fingerprints.extend(
                    tensor.fingerprints
                )
        return inputs

    def tokens(self, step: int) -> Tokens | None:
        parts = [line.tokens for _, line in self._readers(step) if line.tokens]
        if (inputs := total([part.inputs for part in parts])) is None:
            return None
        targets = [part.targets for part in parts if part.targets]
        is_known = targets and len(targets) == sum(part.inputs[1] > 0 for part in parts)
        return Tokens(inputs, _added(targets) if is_known else None)

    def activations(self, step: int) -> list[Activation]:
        """Return those that all the ranks have, in the order in which they were computed."""
        ranks = [self._activations(rank, line) for rank, line in self._readers(step)]
        found = []
        for key, first in ranks[0].items() if ranks else ():
            parts = [by_key[key] for by_key in ranks if key in by_key]
            if len(parts) == len(ranks):
                gradients = [part.gradient for part in parts if part.gradient is not None]
                gradient = np.sum(gradients, 0) if len(gradients) == len(parts) else None
                found.append(
                    Activation(first.of, first.call, np.sum([part.values for part in parts], 0), gradient)
                )
        return found

    def is_cut(self) -> bool:
        """Tell whether any rank holds less than the whole model."""
        tables = [tables[0] for tables in self._tables if tables]
        places = (place for table in tables for place in table.places)
        is_sharded = any(place.boxes != ((0, place.matrix[0], 0, place.matrix[1]),) for place in places)
        return is_sharded or not tables or any(table.names != tables[0].names for table in tables)

    def _readers(self, step: int) -> list[tuple[int, RecordedStep]]:
        """Return one rank's line for each part of the batch. No rank of a pipeline sees all of one."""
        firsts = [next(line for line in lines if line.step == step) for lines in self._lines]
        if not all(line.tokens for line in firsts):
            return []
        # The ranks that share a model are given the same rows.
        parts = {
            (line.tokens and line.tokens.inputs, repr(line.batch)): rank for rank, line in enumerate(firsts)
        }
        return [(rank, firsts[rank]) for rank in parts.values()]

    def _activations(self, rank: int, line: RecordedStep) -> dict[object, Activation]:
        if not line.output_sketches:
            return {}
        count = sum(1 + output.has_gradient for output in line.outputs)
        stored = read_sketches(self._files[rank], line.output_sketches, count, OUTPUT_SIZE**2)
        rows = iter(stored.astype(np.float64))
        calls: collections.Counter[object] = collections.Counter()
        found: dict[object, Activation] = {}
        for output in line.outputs:
            calls[output.module, output.role] += 1
            call = calls[output.module, output.role]
            found[output.module, output.role, output.width, call] = Activation(
                output, call, next(rows), next(rows) if output.has_gradient else None
            )
        return found

    def _sketches(self, step: int, kind: Kind) -> dict[str, Sketch]:
        if self.unplaced and kind != "weights":
            return self._moved_until_the_next(step) if kind == "update" else {}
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
                if kind in _MAY_BE_UNPLACED or self.unplaced:
                    return {}
                raise InputError(f"{self.folder} cannot be compared: {error}.") from None
            self._assemblies[tables] = assembly

        def read(number: int, rows: int) -> np.ndarray:
            rank, section = stored[number]
            return read_sketches(self._files[rank], section, rows, self.header.size)

        return self._assemblies[tables].sketches(read)

    def _moved_until_the_next(self, step: int) -> dict[str, Sketch]:
        """Stand in for the updates of master weights that cannot be placed."""
        before, after = self.sketches(step, "weights"), self.sketches(step + 1, "weights")
        return {
            name: replace(new, numbers=new.numbers - old.numbers, summary=new.summary - old.summary, spread=0)
            for name, new in after.items()
            if (old := before.get(name))
        }

    def _read_rank(self, file: Path) -> Header:
        header, lines = read_index(file)
        self._lines.append(lines)
        self._tables.append([table for line in lines for table in line.tables])
        for table in self._tables[-1]:
            table.names[:] = map(sys.intern, table.names)
        return header

    def _check_ranks(self, headers: list[Header]) -> None:
        kinds = {(header.ranks, header.size, header.start, header.steps, header.nudge) for header in headers}
        present, ranks = {header.rank for header in headers}, self.header.ranks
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

    def _recorded_steps(self) -> list[int]:
        numbers = [{line.step for line in lines} for lines in self._lines]
        counts = [sum(step in self.asked_steps for step in steps) for steps in numbers]
        if not max(counts) and self.facts.batches:
            raise InputError(f"{self.folder} holds no recorded step: {self._why_no_step()}")
        steps = sorted(set.intersection(*numbers))
        if min(counts) < max(counts) or not steps:
            raise InputError(
                f"{self.folder} is incomplete: rank {counts.index(min(counts))} ended after "
                f"{plural(min(counts), 'step')}, of {self.header.steps}. Record again."
            )
        return steps

    def _why_no_step(self) -> str:
        if not self.header.steps:
            return "only the facts of each step were asked for. Record with --steps."
        if not self.facts.steps:
            skipped = plural(len(self.facts.batches), "step")
            return (
                f"the gradients overflowed in all {skipped}. Train for longer, or lower the first loss scale."
            )
        return f"the job ended after {plural(self.facts.steps, 'step')}. Give a lower --start."


def _added(parts: list[Targets]) -> Targets:
    ahead = {
        distance: total([part.labels_ahead.get(distance) for part in parts]) or (0, 0)
        for distance in parts[0].labels_ahead
    }
    return Targets(
        digest=total([part.digest for part in parts]) or (0, 0),
        signs=np.sum([part.signs for part in parts], 0).tolist(),
        weighted_signs=np.sum([part.weighted_signs for part in parts], 0).tolist(),
        total_weight=sum(part.total_weight for part in parts),
        least_weight=min(part.least_weight for part in parts),
        greatest_weight=max(part.greatest_weight for part in parts),
        labels_ahead=ahead,
    )
