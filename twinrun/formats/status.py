"""How far an experiment has come, and what became of it."""

from dataclasses import dataclass
from pathlib import Path

from twinrun.formats.results import Result
from twinrun.formats.spec import RunSpec


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    run: RunSpec
    state: str
    """A manifest's state, or `queued`, `interrupted` or `cancelled`."""
    step: int = 0
    attempts: int = 0
    gpu_hours: float = 0
    job_id: str = ""
    note: str = ""
    """Why it waits, or why it stopped."""
    log: str = ""
    """Where to read more about a failure."""


@dataclass(frozen=True, kw_only=True)
class Progress:
    runs: list[RunStatus]
    is_on_slurm: bool
    budget_gpu_hours: float | None
    outlook: str
    """Whether and when a verdict will come."""


@dataclass(frozen=True, kw_only=True)
class Status:
    name: str
    folder: Path
    progress: Progress
    result: Result | None
    provisional: dict[str, str]
    """Until there is a result: a sentence on each comparison."""


@dataclass(frozen=True, kw_only=True)
class Published:
    page: Path
    markdown: Path
    wandb_address: str | None


@dataclass(frozen=True, kw_only=True)
class Cancelled:
    job_ids: list[str]
    allocation: int | None
    """The user's own job, in which the launch is still to end its job steps."""
