"""Find the log of a command, and place its losses at the steps that its optimizer took."""

import collections
import contextlib
import itertools
import math
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from twinrun.errors import InputError

if TYPE_CHECKING:
    from twinrun.analysis.curves.run import Run

Rows = dict[int, dict[str, float]]

_TABLES = (".csv", ".tsv", ".jsonl", ".json", ".log", ".txt")
_MOST_TRIED = 20
# The share of a run that may follow its last loss, unless its optimizer is seen to have got there.
_MOST_UNLOGGED = 0.2
# A loss scaler leaves out a few steps, which the recorder cannot see.
_FEWEST_TAKEN = 0.95


@dataclass(frozen=True, kw_only=True)
class StepProgress:
    """How far a run was to go, and how far its optimizer has come."""

    planned: int
    taken: int
    """0 where no optimizer of PyTorch's was seen."""
    taken_before: int = 0
    """By earlier attempts, from which this one resumed."""

    @property
    def confirmed(self) -> int:
        """The planned steps that were taken. 0 after more, since `steps` then counts something else."""
        # A loop may run from 0 up to and including its last step.
        return min(self.taken, self.planned) if self.taken <= self.planned + 1 else 0


@dataclass(frozen=True)
class Losses:
    """What one log holds, by the optimizer's steps."""

    place: Path
    curve: "Run"
    rows: Rows
    is_numbered: bool
    """Whether the log names no steps."""
    remarks: list[str]

    @property
    def steps(self) -> list[int]:
        return [step for step, row in sorted(self.rows.items()) if "loss" in row]

    def reaches_the_end(self, progress: StepProgress) -> bool:
        """Say whether the run went on to its last step, and no loss that was due is missing."""
        steps, planned = self.steps, progress.planned
        gaps = [later - earlier for earlier, later in itertools.pairwise(steps)] or [steps[0] or 1]
        # A loop that counts from 0 logs its last step up to one whole interval before the end.
        if (unlogged := planned - steps[-1]) > min(statistics.median_high(gaps), max(gaps[-2:])):
            return False
        if progress.confirmed == planned or unlogged <= 1:
            return True
        has_stopped_short = steps[-1] <= progress.confirmed < _FEWEST_TAKEN * planned
        return not has_stopped_short and unlogged <= _MOST_UNLOGGED * planned


def places(printed: Path, folders: Sequence[Path], since_ns: int) -> Iterator[Path]:
    """Yield where a command may have logged. A trainer's files come first, since it prints fewer digits."""
    files = sorted(_written_files(folders, since_ns))
    states = [file.parent for file in files if file.name == "trainer_state.json"]
    likely = [
        *(folder.parent if folder.name.startswith("checkpoint-") else folder for folder in states),
        *(file.parent for file in files if ".tfevents." in file.name),
        *(file for file in files if file.name == "metrics.csv"),
    ]
    others = [file for file in files if file.suffix in _TABLES and file.name != "trainer_state.json"]
    yield from list(dict.fromkeys([*likely, printed, *others]))[: len(likely) + _MOST_TRIED]


def read_losses(place: Path, pattern: str | None, progress: StepProgress) -> Losses:
    """Read a file or a folder, in any format that twinrun reads."""
    # Imported here, so that planning does not wait for the readers.
    from twinrun.analysis.readers.locations import read_logs
    from twinrun.analysis.readers.runs.curve import build_run

    logs = read_logs([str(place)], None, pattern)
    if len(logs) != 1:
        raise InputError(f"{place} holds {len(logs)} runs. Have one rank log, to one place.")
    curve, is_numbered = build_run(logs[0], None), logs[0].is_numbered
    if curve.kind != "training_loss":
        raise InputError(f"It must log a training loss, and logs {curve.metric!r}.")
    offset, scale, remarks = _step_scale(curve, is_numbered, progress)

    def step_of(position: float) -> int:
        return math.ceil(round(offset + scale * position, 6))

    points = collections.defaultdict(list)
    for index, position in enumerate(curve.steps):
        points[step_of(position)].append(index)
    rows = {step: _row(curve, step, indices) for step, indices in points.items()}
    with contextlib.suppress(InputError, ValueError):
        (log,) = read_logs([str(place)], "validation loss", pattern)
        validation = build_run(log, "validation loss")
        for position, value in zip(validation.steps, validation.values, strict=True):
            step = step_of(position)
            rows.setdefault(step, {"step": step})["validation_loss"] = float(value)
    return Losses(place, curve, rows, is_numbered, remarks)


def _step_scale(curve: "Run", is_numbered: bool, progress: StepProgress) -> tuple[float, float, list[str]]:
    """Return the offset and the factor that turn a log's positions into steps, and what to say of them."""
    first, last = float(curve.steps[0]), float(curve.steps[-1])
    before, taken = progress.taken_before, progress.confirmed
    if is_numbered and taken - before >= last:
        interval = (taken - before) // last
        return before, interval, []
    # A loop that accumulates gradients may count its micro-batches.
    counts_more = taken == progress.planned and last >= 1.5 * taken
    if taken and (curve.axis != "step" or counts_more):
        # What is counted from 0 is logged once it is over.
        start = 1 if first == 0 else 0
        scale = 1 / round((last + start) / taken) if curve.axis == "step" else taken / (last + start)
        counted = "micro-batches" if curve.axis == "step" else curve.axis
        return (
            start * scale,
            scale,
            [f"Its log counts {counted}, which were turned into the optimizer's steps"],
        )
    if any(step != int(step) for step in curve.steps):
        raise InputError(f"It must log its loss at whole steps, and logs {curve.metric!r} at others.")
    return 0, 1, []


def _row(curve: "Run", step: int, indices: list[int]) -> dict[str, float]:
    """Make one step's row of metrics from the points of the log that fall on it."""
    beside = {"tokens": curve.tokens, "samples": curve.samples, "step_seconds": curve.step_seconds}
    row = {"step": step, "loss": float(curve.values[indices].mean())}
    for name, values in (beside | dict(curve.guards)).items():
        # NaN stands for a step at which it was not logged.
        if values is not None and not math.isnan(value := float(values[indices[-1]])):
            row[name] = value
    return row


def _written_files(folders: Sequence[Path], since_ns: int) -> Iterator[Path]:
    """Yield the files that the run wrote. Its folder also holds copies of the user's older logs."""
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            # No link is followed, since that would mark its file as one that the run used.
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from _written_files([Path(entry)], since_ns)
                elif entry.is_file(follow_symlinks=False) and entry.stat().st_mtime_ns >= since_ns:
                    yield Path(entry)
