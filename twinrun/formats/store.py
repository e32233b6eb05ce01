"""The stored formats of runs and experiments. No other code knows their files.

OUT/runs/ID/                manifest.json, metrics-N.jsonl and attempt-N.log for each attempt, checkpoints/,
                            and ingredients.json; for a command, out/ and work/
OUT/preparations/ID/        the same, for the short runs that save and check a shared init
OUT/experiments/NAME/       experiment.json, result.json, and slurm/ for its jobs
OUT/snapshots/              copies of the code that commands and queued jobs run
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, get_args

from filelock import FileLock

from twinrun.formats.stored_files import (
    FORMAT_VERSION,
    DamagedError,
    json_object,
    read_json,
    tail,
    versioned,
    write_json,
    write_whole,
)

FINGERPRINTS = {"init": "start from the same weights", "data": "see the same data in the same order"}
"""What runs do whose fingerprints of that kind agree."""
FLOOR_FILE = "floor.json"
FOLDERS_IN_OUT = (
    "runs",
    "preparations",
    "experiments",
    "snapshots",
    "data-cache",
    "reports",
    "trials",
    "wandb",
)
_TAIL_BYTES = 4096

State = Literal["planned", "running", "paused", "finished", "diverged", "failed"]
ENDED: tuple[State, ...] = ("finished", "diverged")
"""The states of a run that has its result. One that diverged would only diverge again."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a run is, and how far it has come."""

    id: str
    arm: str
    replicate: int
    config: dict[str, Any]
    """All that decides the run's result; `id` is its hash."""
    first_step: int
    """0, unless it continues a checkpoint. Its record begins with the step after this."""
    last_step: int
    settings: dict[str, str] = field(default_factory=dict)
    """Megatron's resolved arguments."""
    versions: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the initial weights and the data order, as the run itself measured them."""
    launched_at: str = ""
    """When the launch that created it began. The runs of one launch are interleaved."""
    state: State = "planned"
    error: str | None = None
    doubted_step: int | None = None
    """A step whose NaN Megatron has yet to repeat on other GPUs."""
    incidents: list[str] = field(default_factory=list)
    """What befell the run that a reader of its verdict should know."""

    logged_steps: int | None = None
    """How many steps have a loss, where the trainer need not log each. Those may then be means."""
    as_logged: dict[str, Any] = field(default_factory=dict)
    """What the trainer's own log shows and one row a step cannot, such as a NaN that was rolled back."""

    def __post_init__(self) -> None:
        # By hand, since ranks read it too: see `read_as`.
        mappings = (self.settings, self.versions, self.fingerprints)
        kinds = {
            int: (
                self.replicate,
                self.first_step,
                self.last_step,
                self.doubted_step or 0,
                self.logged_steps or 0,
            ),
            list: (self.incidents,),
            dict: (self.config, self.as_logged, *mappings),
            str: (self.id, self.arm, self.launched_at, "" if self.error is None else self.error),
        }
        has_kinds = all(isinstance(value, kind) for kind, values in kinds.items() for value in values)
        has_text = has_kinds and all(
            isinstance(text, str) for mapping in mappings for text in mapping.values()
        )
        if not has_text or self.state not in get_args(State):
            raise TypeError("a value is not of its key's kind")


@dataclass(frozen=True)
class RunFolder:
    """One run on disk."""

    path: Path

    def exists(self) -> bool:
        return self._manifest_path.is_file()

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def outputs(self) -> Path:
        """For whatever a command writes."""
        return self.path / "out"

    @property
    def workspace(self) -> Path:
        """Holds the copy of the code in which a command runs, and afterwards what it wrote there."""
        return self.path / "work"

    def set_outputs_aside(self) -> None:
        """Keep what a command wrote under its attempt's number, so that the next attempt starts afresh."""
        for folder in (self.outputs, self.workspace):
            if folder.is_dir() and any(folder.iterdir()):
                kept = folder.with_name(f"{folder.name}-{max(self.attempts(), default=0):03d}")
                folder.rename(kept.with_name(f"{kept.name}-{time.time_ns()}") if kept.exists() else kept)

    @property
    def recording(self) -> Path:
        return self.path / "recording"

    @property
    def ingredients(self) -> Path:
        return self.path / "ingredients.json"

    def notes_prefix(self, attempt: int) -> Path:
        """Return how the ranks' files of what they read begin. Their notes then go into `ingredients`."""
        return self.path / f".notes-{attempt:03d}-"

    def notes(self) -> list[Path]:
        return sorted(self.path.glob(".notes-*"))

    def claim(self) -> FileLock:
        """Return the lock to hold while writing this run. The system frees it when its holder dies."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path.with_name(f".{self.path.name}.lock"))

    def create(self, manifest: Manifest) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self._manifest_path, dataclasses.asdict(manifest))

    def manifest(self) -> Manifest:
        try:
            return Manifest(**read_json(self._manifest_path))
        except TypeError as error:
            raise DamagedError(self._manifest_path, error) from None

    def update(self, **changes: Any) -> None:
        self.create(dataclasses.replace(self.manifest(), **changes))

    def set_aside(self) -> None:
        """Keep this run under another name, so that it can be trained again."""
        self.path.rename(self.path.with_name(f"{self.path.name}.replaced-{time.time_ns()}"))

    def attempts(self) -> list[int]:
        return self._file_numbers("attempt-", ".log")

    def begin_attempt(self) -> int:
        # Logs may have been cleaned away, and an earlier attempt's metrics must not be added to.
        attempt = max([0, *self.attempts(), *self._recorded_attempts()]) + 1
        self.log(attempt).touch()
        self.update(state="running", error=None)
        return attempt

    def log(self, attempt: int) -> Path:
        return self.path / f"attempt-{attempt:03d}.log"

    def call(self, attempt: int) -> Path:
        """Return the file that says what the ranks that a scheduler starts are to call."""
        return self.path / f"attempt-{attempt:03d}.json"

    def usage(self, attempt: int) -> Path:
        return self.path / f"attempt-{attempt:03d}.usage.json"

    def events(self, attempt: int) -> Path:
        return self.path / f"tensorboard-{attempt:03d}"

    @contextlib.contextmanager
    def recorder(self, attempt: int) -> Iterator[Callable[[Mapping[str, float]], None]]:
        """Yield a function that appends one step's metrics. A non-finite number is stored as null."""
        path = self._metrics_path(attempt)
        with path.open("a", encoding="utf-8", buffering=1) as file:
            # A row that a kill cut off would spoil the next one.
            kept = file.truncate(path.stat().st_size - len(tail(path, _TAIL_BYTES).rpartition(b"\n")[2]))

            def record(row: Mapping[str, float]) -> None:
                file.write(_metric_line(row))

            if not kept:
                record({"format_version": FORMAT_VERSION})
            yield record
        self.flush(attempt)

    def replace_metrics(self, attempt: int, rows: Iterable[Mapping[str, float]]) -> None:
        """Overwrite an attempt's metrics, for a log that is read whole each time."""
        lines = map(_metric_line, [{"format_version": FORMAT_VERSION}, *rows])
        write_whole(self._metrics_path(attempt), "".join(lines).encode())

    def forget_metrics(self) -> None:
        """Delete the metrics of a run that starts again. Its logs stay."""
        for attempt in self._recorded_attempts():
            self._metrics_path(attempt).unlink()

    def flush(self, attempt: int) -> None:
        """Make the steps recorded so far outlast a crash of the machine."""
        with self._metrics_path(attempt).open("ab") as file:
            os.fsync(file.fileno())

    def metrics(self) -> list[dict[str, float]]:
        """Return one row a step, in order. A later attempt replaces all from the step at which it resumed.

        Keys: `step`, `loss` and, where measured, `tokens`, `samples`, `grad_norm`, `param_norm`,
        `learning_rate`, `step_seconds`, `validation_loss`, `peak_memory_mb` and `batch_hash`.
        A value that was not finite is NaN.
        """
        rows: list[dict[str, float]] = []
        for number in self._recorded_attempts():
            attempt = _metric_rows(self._metrics_path(number))
            while attempt and rows and rows[-1]["step"] >= attempt[0]["step"]:
                rows.pop()
            for row in attempt:
                # An evaluation is printed after its step, and recorded as a second row for it.
                if rows and rows[-1]["step"] == row["step"]:
                    rows[-1] |= row
                else:
                    rows.append(row)
        return rows

    def unbroken_until(self) -> int:
        """Return the step up to which every step is recorded."""
        reached = self.manifest().first_step
        for row in self.metrics():
            if row["step"] != reached + 1:
                break
            reached += 1
        return reached

    def last_step(self, attempt: int | None = None) -> int:
        """Return the step that an attempt, by default the latest with any, recorded last.

        0 if there is none.
        """
        return int(self.last_row(attempt).get("step", 0))

    def last_row(self, attempt: int | None = None) -> dict[str, float]:
        """Return the row of `last_step`, or an empty one."""
        for number in reversed(self._recorded_attempts()) if attempt is None else [attempt]:
            path = self._metrics_path(number)
            if path.exists() and (lines := tail(path, _TAIL_BYTES).split(b"\n")[1:-1]):
                return _metric_row(path, lines[-1])
        return {}

    def _recorded_attempts(self) -> list[int]:
        return self._file_numbers("metrics-", ".jsonl")

    def _file_numbers(self, prefix: str, suffix: str) -> list[int]:
        numbers = (path.stem.removeprefix(prefix) for path in self.path.glob(f"{prefix}*{suffix}"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def _metrics_path(self, attempt: int) -> Path:
        return self.path / f"metrics-{attempt:03d}.jsonl"

    @property
    def _manifest_path(self) -> Path:
        return self.path / "manifest.json"


@dataclass(frozen=True)
class ExperimentFolder:
    """One experiment on disk. Its runs lie beside those of every other experiment in the same `out`."""

    path: Path

    @classmethod
    def under(cls, out: Path, name: str) -> Self:
        return cls(out / "experiments" / name)

    @property
    def out(self) -> Path:
        return self.path.parent.parent

    @property
    def data_cache(self) -> Path:
        return self.out / "data-cache"

    def cache_mark(self, file: str, digest: str) -> Path:
        """Return the empty file that exists if a run here missed this file, and then made it as it is."""
        return self.data_cache / "made-by-runs" / hashlib.sha256(os.fsencode(f"{digest} {file}")).hexdigest()

    @property
    def plan(self) -> Path:
        return self.path / "experiment.json"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def diff(self) -> Path:
        """The result of an experiment that only records."""
        return self.path / "diff.json"

    @property
    def audit(self) -> Path:
        return self.path / "audit.json"

    def floor(self, digest: str) -> Path:
        """Return the copy of a floor that a launch declared."""
        return self.path / f"floor-{digest}.json"

    @property
    def snapshots(self) -> Path:
        return self.out / "snapshots"

    @property
    def submission(self) -> Path:
        return self.path / "slurm" / "submission.json"

    @property
    def arm_settings(self) -> Path:
        return self.path / "slurm" / "settings.json"

    @property
    def stop(self) -> Path:
        return self.path / "slurm" / "stop.json"

    @property
    def job_logs(self) -> Path:
        return self.path / "slurm" / "jobs"

    def submitting(self) -> FileLock:
        """Return the lock to hold while submitting or cancelling.

        It is one for all experiments that share runs.
        """
        self.out.mkdir(parents=True, exist_ok=True)
        return FileLock(self.out / ".submitting.lock")

    def run(self, run_id: str) -> RunFolder:
        # A preparation's id begins with its purpose and a hyphen.
        return RunFolder(self.out / ("preparations" if "-" in run_id else "runs") / run_id)


def count_recordings(out: Path) -> int:
    """Count the folders of `diff`'s runs."""
    return sum(1 for _ in (out / "preparations").glob("record-*"))


def floor_file(named: Path) -> Path:
    """Return the file of a named floor. A history of `twinrun track` stands for the floor that it keeps."""
    return named / FLOOR_FILE if named.is_dir() else named


def _metric_line(row: Mapping[str, float]) -> str:
    return json.dumps({key: value if math.isfinite(value) else None for key, value in row.items()}) + "\n"


def _metric_rows(path: Path) -> list[dict[str, float]]:
    # What follows the last newline is a row that a kill cut off; its step is trained again on resume.
    lines = path.read_bytes().split(b"\n")[:-1]
    if lines:
        versioned(path, lines[0])
    return [_metric_row(path, line) for line in lines[1:]]


def _metric_row(path: Path, line: bytes) -> dict[str, float]:
    row = {key: math.nan if value is None else value for key, value in json_object(path, line).items()}
    if not isinstance(row.get("step"), int) or not all(
        isinstance(value, int | float) for value in row.values()
    ):
        raise DamagedError(path, "each row should hold a step and numbers only")
    return row
