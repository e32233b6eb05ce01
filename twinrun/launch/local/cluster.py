"""Train runs on this machine, as many at a time as its cores or GPUs allow."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from filelock import BaseFileLock, Timeout

from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.megatron.attempts.commands import Call
from twinrun.launch.plan import matching
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.plan.resolve import Settings
from twinrun.launch.progress import RunProgress
from twinrun.launch.runs import folders
from twinrun.launch.runs.attempt import Attempt
from twinrun.processes import machine
from twinrun.processes.ranks import Ranks
from twinrun.processes.workers import Workers

_POLL_SECONDS = 0.05
_WATCH_SECONDS = 0.5
_STOP_SECONDS = 2


@dataclass
class _Active:
    attempt: Attempt
    claim: BaseFileLock
    slots: list[str]
    ranks: Ranks
    is_matched: bool = False


class LocalCluster:
    """Brings runs to their end. One that another launch is training is waited for."""

    def __init__(
        self,
        experiment: Experiment,
        folder: ExperimentFolder,
        settings: Mapping[str, Settings],
        workers: Workers,
        stall_minutes: float | None = None,
    ) -> None:
        self._stall_minutes = stall_minutes
        self._experiment, self._folder, self._settings, self._workers = experiment, folder, settings, workers
        self._free = {"cpu": [str(core) for core in range(machine.cores())], "cuda": list(machine.gpus())}
        self._capacity = {device: len(slots) for device, slots in self._free.items()}
        self._active: list[_Active] = []
        self._awaited: set[str] = set()

    def train(self, wanted: Sequence[RunSpec]) -> None:
        """If a run fails, the others still end before that is raised. Arms that do not match stop at once."""
        pending, watched = list(wanted), time.monotonic()
        with RunProgress(wanted) as progress, contextlib.ExitStack() as cleanup:
            cleanup.callback(self._stop)
            while pending or self._active:
                pending = [run for run in pending if not self._start(run, progress)]
                time.sleep(_POLL_SECONDS)
                for active in [each for each in self._active if each.ranks.have_ended()]:
                    self._end(active, progress)
                    pending[:0] = [active.attempt.run] * active.attempt.outcome.goes_on
                if time.monotonic() - watched > _WATCH_SECONDS:
                    watched = time.monotonic()
                    for active in self._active:
                        self._follow(active, progress)
        folders.raise_failures(wanted, self._folder)

    def _start(self, run: RunSpec, progress: RunProgress) -> bool:
        """Start the run if it can start now. Returns whether it has been dealt with."""
        # A run with more ranks than there are cores takes them all.
        free, needed = self._free[run.device], min(run.processes, self._capacity[run.device])
        if needed > len(free):
            return False
        stored = self._folder.run(run.id)
        claim = stored.claim()
        try:
            claim.acquire(blocking=False)
        except Timeout:
            if run.id not in self._awaited:
                self._awaited.add(run.id)
                progress.say(f"Another launch is training {run.name} ({run.id}); waiting for it.")
            return False
        if folders.has_ended(stored):
            claim.release()
            progress.ended(run, "was trained by another launch")
            return True

        folders.create(run, stored, self._settings.get(run.id, {}), self._experiment.launched_at)
        attempt = Attempt(
            run,
            self._folder,
            inheritance=self._experiment.inheritance,
            stall_minutes=self._stall_minutes,
            workers=self._workers,
        )
        slots = [free.pop(0) for _ in range(needed)]
        job = attempt.job
        target, arguments = (job.target, job.arguments) if isinstance(job, Call) else (job, {})
        gpus = slots if run.device == "cuda" else ()
        ranks = Ranks(
            self._workers,
            run,
            target,
            arguments,
            log=attempt.output.pipe,
            gpus=gpus,
            env=job.env,
            shift=attempt.shift,
        )
        self._active.append(_Active(attempt, claim, slots, ranks))
        return True

    def _follow(self, active: _Active, progress: RunProgress) -> None:
        if active.attempt.follow():
            active.ranks.kill()
        progress.reached(active.attempt.run, step := active.attempt.stored.last_step())
        if step and not active.is_matched:
            active.is_matched = True
            matching.check_run(active.attempt.run, self._experiment, self._folder)

    def _stop(self) -> None:
        for active in self._active:
            active.ranks.kill()
        for active in self._active:
            active.ranks.wait(_STOP_SECONDS)
            active.attempt.output.close()
            active.claim.release()

    def _end(self, active: _Active, progress: RunProgress) -> None:
        attempt, error = active.attempt, active.ranks.error
        if error:
            machine.check_disk(attempt.stored.path)
        state = attempt.conclude(None if error is None else str(error))
        if not attempt.outcome.goes_on:
            progress.ended(attempt.run, state)
        self._active.remove(active)
        self._free[attempt.run.device] += active.slots
        active.claim.release()
        matching.check_run(attempt.run, self._experiment, self._folder)
