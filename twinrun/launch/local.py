"""Train runs on this machine, as many at a time as its cores or GPUs allow."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, Timeout

from twinrun.errors import RunFailedError
from twinrun.launch import machine, runs
from twinrun.launch.progress import RunProgress
from twinrun.launch.ranks import Ranks
from twinrun.launch.resolve import Settings
from twinrun.launch.workers import Workers
from twinrun.secrets import scrub
from twinrun.spec import RunSpec
from twinrun.store import ExperimentFolder

_POLL_SECONDS = 0.05
_WATCH_SECONDS = 0.5
_STOP_SECONDS = 2


@dataclass(frozen=True)
class _Attempt:
    run: RunSpec
    claim: BaseFileLock
    slots: list[str]
    log: Path
    ranks: Ranks


class LocalCluster:
    """Brings runs to their end. One that another launch is training is waited for."""

    def __init__(
        self, folder: ExperimentFolder, settings: Mapping[str, Settings], workers: Workers, launched_at: str
    ) -> None:
        self._folder, self._settings, self._workers, self._launched_at = (
            folder,
            settings,
            workers,
            launched_at,
        )
        self._free = {"cpu": [str(core) for core in range(machine.cores())], "cuda": list(machine.gpus())}
        self._capacity = {device: len(slots) for device, slots in self._free.items()}
        self._active: list[_Attempt] = []
        self._awaited: set[str] = set()
        self._failures: list[str] = []

    def train(self, wanted: Sequence[RunSpec], watch: Callable[[], None]) -> None:
        """`watch` is called twice a second, and stops everything by raising.

        Raises:
            RunFailedError: once all the other runs have ended, if any run failed.
        """
        pending, watched = list(wanted), time.monotonic()
        with RunProgress(wanted, self._settings) as progress, contextlib.ExitStack() as cleanup:
            cleanup.callback(self._stop)
            while pending or self._active:
                pending = [run for run in pending if not self._start(run, progress)]
                time.sleep(_POLL_SECONDS)
                for attempt in [each for each in self._active if each.ranks.have_ended()]:
                    self._end(attempt, progress)
                if time.monotonic() - watched > _WATCH_SECONDS:
                    watched = time.monotonic()
                    watch()
                    for attempt in self._active:
                        progress.reached(attempt.run, self._folder.run(attempt.run.id).last_step())
        if self._failures:
            lines = [*self._failures, "The other runs are kept. Launch again to resume what failed."]
            raise RunFailedError("\n".join(lines))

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
        if runs.has_ended(stored):
            claim.release()
            progress.ended(run, "was trained by another launch")
            return True

        runs.create(run, stored, self._settings[run.id], self._launched_at)
        attempt = stored.begin_attempt()
        slots = [free.pop(0) for _ in range(needed)]
        ranks = Ranks(
            self._workers,
            run,
            "twinrun.harness.train:train",
            {"folder": str(stored.path), "attempt": attempt},
            log=stored.log(attempt),
            gpus=slots if run.device == "cuda" else (),
        )
        self._active.append(_Attempt(run, claim, slots, stored.log(attempt), ranks))
        return True

    def _stop(self) -> None:
        for attempt in self._active:
            attempt.ranks.kill()
        for attempt in self._active:
            attempt.ranks.wait(_STOP_SECONDS)
            attempt.claim.release()

    def _end(self, attempt: _Attempt, progress: RunProgress) -> None:
        run, stored = attempt.run, self._folder.run(attempt.run.id)
        if not runs.has_ended(stored):
            machine.check_disk(stored.path)
            reason = scrub(str(attempt.ranks.error or "it stopped before its last step"))
            stored.update(state="failed", error=reason)
            self._failures.append(f"Run {run.name} failed: {reason}\nIts log is {attempt.log}")
        progress.ended(run, stored.manifest().state)
        self._active.remove(attempt)
        self._free[run.device] += attempt.slots
        attempt.claim.release()
