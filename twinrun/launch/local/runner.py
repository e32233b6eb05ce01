"""Train runs on this machine, as many at a time as its cores or GPUs allow."""

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from filelock import BaseFileLock, Timeout

from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan import matching
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.progress import PhaseProgress, following
from twinrun.launch.protocol import Runner, Start
from twinrun.launch.runs import folders
from twinrun.launch.runs.attempt import Attempt, begin_attempt
from twinrun.launch.wandb.sync import syncing
from twinrun.processes import machine
from twinrun.processes.ranks import Ranks

_POLL_SECONDS = 0.05
_WATCH_SECONDS = 0.5
_STOP_SECONDS = 2


@dataclass
class _RunningAttempt:
    attempt: Attempt
    claim: BaseFileLock
    slots: list[str]
    ranks: Ranks
    match: matching.LiveCheck


class LocalRunner(Runner):
    """The local runner trains runs to their end, and waits for any that another launch is training."""

    def __init__(
        self, experiment: Experiment, folder: ExperimentFolder, start: Start, stall_minutes: float | None
    ) -> None:
        super().__init__(experiment, folder)
        self._settings, self._workers, self._open_display = start.settings, start.workers, start.open_display
        self._stall_minutes = stall_minutes
        self._free = {"cpu": [str(core) for core in range(machine.cores())], "cuda": list(machine.gpus())}
        self._capacity = {device: len(slots) for device, slots in self._free.items()}
        self._active: list[_RunningAttempt] = []
        self._awaited: set[str] = set()

    def train(self, needed: Sequence[RunSpec]) -> bool:
        """Train the runs. If one fails, the others end first. Arms that do not match stop at once."""
        pending, watched = list(needed), time.monotonic()
        with (
            syncing(self.experiment, self.folder, needed),
            following(needed, self._open_display) as progress,
            contextlib.ExitStack() as cleanup,
        ):
            cleanup.callback(self._stop)
            while pending or self._active:
                pending = [run for run in pending if not self._start(run, progress)]
                time.sleep(_POLL_SECONDS)
                for active in [running for running in self._active if running.ranks.have_ended()]:
                    self._end(active, progress)
                    pending[:0] = [active.attempt.run] * active.attempt.watch.needs_restart
                    if active.attempt.watch.is_set_up_wrongly:
                        pending.clear()
                if time.monotonic() - watched > _WATCH_SECONDS:
                    watched = time.monotonic()
                    for active in self._active:
                        self._follow(active, progress)
        folders.raise_failures(needed, self.folder)
        return True

    def _start(self, run: RunSpec, progress: PhaseProgress) -> bool:
        """Start the run if it can start now. Returns whether it has been dealt with."""
        # A run with more ranks than there are cores takes them all.
        free, needed = self._free[run.device], min(run.processes, self._capacity[run.device])
        if needed > len(free):
            return False
        stored = self.folder.run(run.id)
        claim = stored.claim()
        try:
            claim.acquire(blocking=False)
        except Timeout:
            if run.id not in self._awaited:
                self._awaited.add(run.id)
                logging.getLogger(__name__).info(
                    f"Another launch is training {run.name} ({run.id}); waiting for it."
                )
            return False
        if folders.has_arrived(run, stored):
            claim.release()
            progress.ended(run, "was trained by another launch")
            return True

        folders.create(run, stored, self._settings.get(run.id, {}), self.experiment.launched_at)
        attempt = begin_attempt(
            run,
            self.folder,
            inheritance=self.experiment.inheritance,
            stall_minutes=self._stall_minutes,
            workers=self._workers,
        )
        slots = [free.pop(0) for _ in range(needed)]
        ranks = Ranks(
            self._workers,
            run,
            attempt.started.program,
            logs=[attempt.output.new_pipe() for _ in range(run.processes)],
            gpus=slots if run.device == "cuda" else (),
            env=attempt.started.variables,
            shift=attempt.watch.gpu_shift,
        )
        self._active.append(
            _RunningAttempt(
                attempt, claim, slots, ranks, matching.LiveCheck(run, self.experiment, self.folder)
            )
        )
        return True

    def _follow(self, active: _RunningAttempt, progress: PhaseProgress) -> None:
        if active.attempt.follow():
            active.ranks.kill()
        progress.reached(active.attempt.run, active.attempt.stored.last_step())
        active.match.poll()

    def _stop(self) -> None:
        for active in self._active:
            active.ranks.kill()
        for active in self._active:
            active.ranks.wait(_STOP_SECONDS)
            active.attempt.output.close()
            active.claim.release()

    def _end(self, active: _RunningAttempt, progress: PhaseProgress) -> None:
        attempt, error = active.attempt, active.ranks.error
        if error:
            machine.check_disk(attempt.stored.path)
        state = attempt.conclude(None if error is None else str(error))
        if not attempt.watch.needs_restart:
            progress.ended(attempt.run, state)
        self._active.remove(active)
        self._free[attempt.run.device] += active.slots
        active.claim.release()
        matching.check_run(attempt.run, self.experiment, self.folder)
