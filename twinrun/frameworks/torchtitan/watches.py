"""Follow torchtitan's ranks. They record their own steps, so what is left is to say how they ended."""

import math
import re

from twinrun.formats.spec import RunSpec, digest_of
from twinrun.formats.store import RunFolder
from twinrun.formats.stored_files import log_tail
from twinrun.frameworks.protocol import Watch
from twinrun.frameworks.torchtitan import checkpoints

_NOT_FINITE = re.compile(r"RuntimeError: Loss is not finite \(global_avg_loss=\S+\) at step (\d+)")


class TrainingWatch(Watch):
    def __init__(self, run: RunSpec, stored: RunFolder, attempt: int) -> None:
        self._run, self._stored, self._attempt = run, stored, attempt
        self.is_already_trained = stored.unbroken_until() >= run.last_step

    def follow(self) -> int:
        return self._stored.last_step(self._attempt)

    def on_exit(self, *, succeeded: bool) -> str | None:
        stored, log = self._stored, log_tail(self._stored.log(self._attempt))
        if diverged := _NOT_FINITE.search(log):
            # torchtitan raises before it logs that step.
            with stored.recorder(self._attempt) as record:
                record({"step": int(diverged[1]), "loss": math.nan})
            stored.update(state="diverged")
        elif succeeded and stored.unbroken_until() >= self._run.last_step:
            data = digest_of([row["batch_hash"] for row in stored.metrics()])
            stored.update(state="finished", fingerprints={**stored.manifest().fingerprints, "data": data})
        elif "Ran out of data" in log:
            return f"it ran out of data after step {stored.last_step()} of {self._run.last_step}"
        elif succeeded and not self.follow():
            return "it ended without an error, and logged no loss"
        return None


class SeedWatch(Watch):
    """For the preparation that saves the seed checkpoint."""

    def __init__(self, stored: RunFolder) -> None:
        self._stored = stored

    def follow(self) -> int:
        return 0

    def on_exit(self, *, succeeded: bool) -> str | None:
        if succeeded and checkpoints.saved_step(self._stored.checkpoints) is None:
            return "it ended without an error, and saved no seed checkpoint"
        if succeeded:
            self._stored.update(state="finished")
        return None
