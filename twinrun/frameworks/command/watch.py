"""Copy the losses that a command prints or logs into its run folder, with the readers of `compare`."""

import contextlib
import math
import time
from pathlib import Path

from twinrun.errors import InputError
from twinrun.formats.facts import JobFacts
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import RunFolder
from twinrun.frameworks.command import logs
from twinrun.frameworks.command.logs import Losses, StepProgress
from twinrun.frameworks.protocol import Watch

# Each look reads the whole log, and the cores belong to the training.
_REST_FOR_EACH_SECOND_OF_READING = 50
_ON_THE_LENGTH = "Give it {steps}, or set `steps` to its real length"


class LogWatch(Watch):
    def __init__(
        self, run: RunSpec, stored: RunFolder, attempt: int, log: Path | None, pattern: str | None = None
    ) -> None:
        """Without `log`, the loss is looked for in what the command prints and the files that it writes."""
        self._run, self._stored, self._attempt, self._log, self._pattern = run, stored, attempt, log, pattern
        self._facts = JobFacts(stored.recording)
        self._taken_before = self._facts.steps
        # By the clock of the file system, which may not be this machine's.
        self._started_ns = stored.log(attempt).stat().st_mtime_ns
        self._logged, self._next_look = 0, 0.0

    def follow(self) -> int:
        if time.monotonic() >= self._next_look:
            # Until it holds a few steps, a log may have no reading.
            with contextlib.suppress(InputError):
                self._logged = self._copy().steps[-1]
        taken, planned = self._progress().taken, self._run.last_step
        if not taken:
            return self._logged
        # The run has overshot only if its log and its optimizer both say so.
        return self._logged if min(taken - 1, self._logged) > planned else min(taken, planned)

    def on_exit(self, *, succeeded: bool) -> str | None:
        from twinrun.analysis.readers.trackers.run_folder import as_logged

        try:
            losses = self._copy()
        except InputError as error:
            self.is_set_up_wrongly = succeeded
            return f"no loss could be read from it. {error}"
        curve, progress = losses.curve, self._progress()
        if not math.isfinite(curve.values[-1]):
            state = "diverged"
        elif losses.steps[-1] > progress.planned:
            self.knows_error_cause = self.is_set_up_wrongly = True
            return f"it trained past steps={progress.planned}. {_ON_THE_LENGTH}"
        elif not succeeded:
            return None
        elif not losses.reaches_the_end(progress):
            self.is_set_up_wrongly = True
            return _shortfall(losses, progress)
        else:
            state = "finished"
        incidents = [*losses.remarks, *(warning.removesuffix(".") for warning in curve.warnings)]
        # An attempt that resumed adds to the steps of the one before it.
        logged = sum("loss" in row for row in self._stored.metrics())
        self._stored.update(state=state, logged_steps=logged, incidents=incidents, as_logged=as_logged(curve))
        return None

    def _progress(self) -> StepProgress:
        taken = self._facts.refresh().steps
        return StepProgress(planned=self._run.last_step, taken=taken, taken_before=self._taken_before)

    def _copy(self) -> Losses:
        started = time.process_time()
        try:
            losses = self._best_reading()
        finally:
            rest = _REST_FOR_EACH_SECOND_OF_READING * (time.process_time() - started)
            self._next_look = time.monotonic() + rest
        self._stored.replace_metrics(self._attempt, (row for _, row in sorted(losses.rows.items())))
        return losses

    def _best_reading(self) -> Losses:
        """Read the first log that reaches the run's end, or else the one that comes furthest."""
        stored, progress = self._stored, self._progress()
        printed = stored.log(self._attempt)
        if self._log or self._pattern:
            return logs.read_losses(self._log or printed, self._pattern, progress)
        readings, errors = [], {}
        for place in logs.places(printed, [stored.outputs, stored.workspace], self._started_ns):
            try:
                readings.append(logs.read_losses(place, None, progress))
            except InputError as error:
                errors[place] = error
            else:
                if readings[-1].reaches_the_end(progress):
                    return readings[-1]
        if not readings:
            raise InputError(f"No file that it wrote holds one, and {errors[printed]}")
        return max(readings, key=lambda losses: losses.steps[-1])


def _shortfall(losses: Losses, progress: StepProgress) -> str:
    """Say why a command that exited with status 0 has not finished."""
    last, planned = losses.steps[-1], progress.planned
    if progress.taken and not progress.confirmed:
        return f"its optimizer took {progress.taken} steps, and steps={planned}. {_ON_THE_LENGTH}"
    if progress.confirmed == planned:
        return f"it took its {planned} steps, and logged a loss only up to step {last}"
    if losses.is_numbered and not progress.taken:
        return f"it logged {last} losses without their steps, in a run of {planned}. Have it log the step too"
    return f"it stopped at step {max(last, progress.taken)} of {planned}, with status 0. {_ON_THE_LENGTH}"
