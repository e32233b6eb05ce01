"""Stop a command after a step, and start it again with its resuming words.

The command saves its own checkpoint, somewhere under `{out}`. twinrun only notes where it stopped it.
"""

import dataclasses
from pathlib import Path

from twinrun.formats.facts import JobFacts
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import RunFolder
from twinrun.formats.stored_files import read_as, write_json
from twinrun.frameworks.protocol import Watch

_FILE = "stopped.json"


@dataclasses.dataclass(frozen=True)
class Stopped:
    step: int
    attempt: int


def stopped(checkpoints: Path) -> Stopped | None:
    return read_as(Stopped, checkpoints / _FILE) if (checkpoints / _FILE).exists() else None


def can_resume(stored: RunFolder) -> bool:
    """Tell whether the last attempt was the stopped one. A later one has changed what that left."""
    if (stop := stopped(stored.checkpoints)) and stop.attempt != max(stored.attempts(), default=0):
        (stored.checkpoints / _FILE).unlink()
    return stopped(stored.checkpoints) is not None


class StoppingWatch(Watch):
    """Follows the attempt that the recorder ends at `run.resume_at`."""

    def __init__(self, run: RunSpec, stored: RunFolder, attempt: int, of_log: Watch) -> None:
        self._step, self._stored, self._attempt, self._of_log = run.resume_at or 0, stored, attempt, of_log

    def follow(self) -> int:
        reached = self._of_log.follow()
        self.should_stop = reached > self._step + 1 and not JobFacts(self._stored.recording).steps
        return reached

    def on_exit(self, *, succeeded: bool) -> str | None:
        # This keeps the losses so far, in case the resumed job logs only its own.
        self._of_log.on_exit(succeeded=False)
        taken = JobFacts(self._stored.recording).steps
        if succeeded and taken == self._step:
            self._stored.checkpoints.mkdir(exist_ok=True)
            write_json(self._stored.checkpoints / _FILE, dataclasses.asdict(Stopped(taken, self._attempt)))
            return None
        self.knows_error_cause = self.should_stop
        if taken:
            return f"it ended after step {taken}, and was to be stopped after step {self._step}"
        return "resume_at needs a job that steps an optimizer of torch.optim, by which twinrun stops it"
