"""The stored formats of runs and experiments. No other code knows their files.

OUT/runs/ID/                manifest.json, metrics-N.jsonl and attempt-N.log for each attempt, checkpoints/
OUT/preparations/ID/        the same, for the jobs that save and check a shared init
OUT/experiments/NAME/       experiment.json, result.json, and slurm/ for its jobs
OUT/snapshots/              copies of the code that queued jobs run
"""

import contextlib
import dataclasses
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, get_args

from filelock import FileLock

from twinrun.errors import InputError

FORMAT_VERSION = 1
_TAIL_BYTES = 4096

State = Literal["planned", "running", "finished", "diverged", "failed"]


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file whole."""
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text + "\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` stored, less its format version."""
    return _versioned(path, path.read_bytes())


def _versioned(path: Path, text: bytes) -> dict[str, Any]:
    content = _json_object(path, text)
    version = content.pop("format_version", None)
    if not isinstance(version, int):
        raise InputError(f"{path} has no format version, so twinrun did not write it.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this twinrun reads up to {FORMAT_VERSION}. "
            "Upgrade twinrun."
        )
    return content


def _json_object(path: Path, text: bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it should hold JSON objects.")
    return content


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a run is, and how far it has come."""

    id: str
    arm: str
    replicate: int
    config: dict[str, Any]
    """All that decides the run's result; `id` is its hash."""
    settings: dict[str, str] = field(default_factory=dict)
    """Megatron's resolved arguments."""
    versions: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the initial weights and the data order, as the run itself measured them."""
    launched_at: str = ""
    """When the launch that created it began. The runs of one launch are interleaved."""
    state: State = "planned"
    error: str | None = None

    def __post_init__(self) -> None:
        kinds = {
            str: (self.id, self.arm, self.launched_at, self.error or ""),
            dict: (self.config, self.settings, self.versions, self.fingerprints),
        }
        has_kinds = all(isinstance(value, kind) for kind, values in kinds.items() for value in values)
        if not has_kinds or self.state not in get_args(State):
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

    def claim(self) -> FileLock:
        """The lock to hold while writing this run. The system frees it when its holder dies."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path.with_name(f".{self.path.name}.lock"))

    def create(self, manifest: Manifest) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self._manifest_path, dataclasses.asdict(manifest))

    def manifest(self) -> Manifest:
        try:
            return Manifest(**read_json(self._manifest_path))
        except TypeError as error:
            raise InputError(f"{self._manifest_path} is damaged: {error}") from None

    def update(self, **changes: Any) -> None:
        self.create(dataclasses.replace(self.manifest(), **changes))

    def set_aside(self) -> None:
        """Keep this run under another name, so that it can be trained again."""
        self.path.rename(self.path.with_name(f"{self.path.name}.replaced-{time.time_ns()}"))

    def attempts(self) -> list[int]:
        return sorted(int(log.stem.removeprefix("attempt-")) for log in self.path.glob("attempt-[0-9]*.log"))

    def begin_attempt(self) -> int:
        attempt = max(self.attempts(), default=0) + 1
        self.log(attempt).touch()
        self.update(state="running", error=None)
        return attempt

    def log(self, attempt: int) -> Path:
        return self.path / f"attempt-{attempt:03d}.log"

    def job(self, attempt: int) -> Path:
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
            kept = file.truncate(path.stat().st_size - len(_tail(path).rpartition(b"\n")[2]))

            def record(row: Mapping[str, float]) -> None:
                finite = {key: value if math.isfinite(value) else None for key, value in row.items()}
                file.write(json.dumps(finite) + "\n")

            if not kept:
                record({"format_version": FORMAT_VERSION})
            yield record

    def metrics(self) -> list[dict[str, float]]:
        """One row a step, in order. A later attempt replaces all from the step at which it resumed.

        Keys: `step`, `loss` and, where measured, `tokens`, `samples`, `grad_norm`, `param_norm`,
        `learning_rate`, `step_seconds` and `batch_hash`. A value that was not finite is NaN.
        """
        rows: list[dict[str, float]] = []
        for path in sorted(self.path.glob("metrics-[0-9]*.jsonl")):
            attempt = _metric_rows(path)
            while attempt and rows and rows[-1]["step"] >= attempt[0]["step"]:
                rows.pop()
            rows += attempt
        return rows

    def last_step(self, attempt: int | None = None) -> int:
        """The step that an attempt, by default the latest with any, recorded last. 0 if there is none."""
        for number in reversed(self.attempts()) if attempt is None else [attempt]:
            path = self._metrics_path(number)
            if path.exists() and (lines := _tail(path).split(b"\n")[1:-1]):
                return int(_json_object(path, lines[-1])["step"])
        return 0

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

    @property
    def plan(self) -> Path:
        return self.path / "experiment.json"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def audit(self) -> Path:
        return self.path / "audit.json"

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
        """The lock to hold while submitting or cancelling. It is one for all experiments that share runs."""
        self.out.mkdir(parents=True, exist_ok=True)
        return FileLock(self.out / ".submitting.lock")

    def run(self, run_id: str) -> RunFolder:
        # The id of a job that only prepares runs begins with its purpose and a hyphen.
        return RunFolder(self.out / ("preparations" if "-" in run_id else "runs") / run_id)


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read()


def _metric_rows(path: Path) -> list[dict[str, float]]:
    # What follows the last newline is a row that a kill cut off; its step is trained again on resume.
    lines = path.read_bytes().split(b"\n")[:-1]
    if not lines:
        return []
    _versioned(path, lines[0])
    rows = [
        {key: math.nan if value is None else value for key, value in _json_object(path, line).items()}
        for line in lines[1:]
    ]
    if not all(
        "step" in row and all(isinstance(value, int | float) for value in row.values()) for row in rows
    ):
        raise InputError(f"{path} is damaged: each row should hold a step and numbers only.")
    return rows
