"""One try at one run, seen from the process that supervises its ranks, here or on a cluster."""

import re
import shutil
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder, RunFolder, State
from twinrun.formats.stored_files import log_tail, write_json
from twinrun.frameworks.protocol import Watch
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan.inheritance import Inheritance
from twinrun.launch.runs.folders import has_ended, has_saved
from twinrun.launch.runs.instruments import Instrumented, instrumented
from twinrun.launch.runs.notes import IngredientsRecorder
from twinrun.launch.runs.rank_output import RankOutput
from twinrun.launch.runs.recording_watch import RecordingWatch
from twinrun.processes.programs import Call, Command
from twinrun.processes.workers import Workers
from twinrun.secrets import redacted

_DIVERGED = re.compile(r"\bnans?\b|\bno[nt][ -]?finite|\bdiverge[dn]|^OverflowError", re.IGNORECASE)
_EXCEPTION = re.compile(r"\b(\w*(?:Error|Exception)\b: .+)")


@dataclass(kw_only=True)
class Attempt:
    """Start `started` in every rank, printing to `output`. Call `follow` now and then, and `conclude`
    once all ranks have ended."""

    run: RunSpec
    stored: RunFolder
    number: int
    started: Instrumented
    output: RankOutput
    watch: Watch
    ingredients: IngredientsRecorder
    resumed_at: int | None
    stall_minutes: float | None
    has_stalled: bool = False
    _reached: int = 0
    _reached_at: float = field(default_factory=time.monotonic)

    @property
    def log(self) -> Path:
        return self.stored.log(self.number)

    def command(self) -> Command:
        """Return the program as a command, for ranks that a scheduler starts."""
        if isinstance(program := self.started.program, Call):
            write_json(self.stored.call(self.number), {**vars(program), "spec": self.run.to_json()})
        return self.started.as_command(self.run, self.stored, self.number)

    def follow(self) -> bool:
        """Keep the run folder current. Returns whether the ranks should be ended: they diverged or hang."""
        self.output.check()
        self.ingredients.catch_up()
        if (reached := self.watch.follow()) != self._reached:
            self._reached, self._reached_at = reached, time.monotonic()
        elif self.stall_minutes and time.monotonic() - self._reached_at > 60 * self.stall_minutes:
            self.has_stalled = True
        return self.has_stalled or reached > self.run.last_step or self.watch.should_stop

    def conclude(self, error: str | None) -> State:
        """Store and return the run's state. `error` is why a rank ended badly, if one did."""
        self.output.close()
        self.ingredients.finish()
        shortfall = self.watch.on_exit(succeeded=error is None)
        if has_ended(self.stored):
            if self.run.purpose in ("smoke", "record"):
                shutil.rmtree(self.stored.checkpoints, ignore_errors=True)
        elif has_saved(self.run, self.stored, self.run.pause_at):
            self.stored.update(state="paused")
            self.watch.needs_restart = False
        elif self._has_stopped_to_resume():
            self.stored.update(state="failed", error=f"it was stopped at resume_at={self.run.resume_at}")
            self.watch.needs_restart = True
        elif error and self._is_a_bad_value():
            self.stored.update(state="diverged")
        else:
            self.stored.update(state="failed", error=redacted(self._why_it_failed(error, shortfall)))
        return self.stored.manifest().state

    def _is_a_bad_value(self) -> bool:
        """Tell whether a tuning run ended on its script's own check for a NaN, before it could log one."""
        if not (self.run.is_tuning_run and self.run.takes_steps) or self.watch.knows_error_cause:
            return False
        last_words = _last_exception(self.log) or log_tail(self.log).strip().rpartition("\n")[2]
        return bool(_DIVERGED.search(last_words))

    def _has_stopped_to_resume(self) -> bool:
        step = self.run.stop_to_resume(self.resumed_at or 0)
        return step is not None and trainer_of(self.run).saved_step(self.stored.checkpoints) == step

    def _why_it_failed(self, error: str | None, shortfall: str | None) -> str:
        if self.has_stalled:
            where = f"after step {self._reached}" if self._reached else "at its start"
            return f"it hung {where}: no step came within cluster.stall_minutes={self.stall_minutes:g}"
        if error and not self.watch.knows_error_cause:
            return _last_exception(self.log) or _usage_error(self.log) or error
        return shortfall or error or f"it stopped at step {self.stored.last_step()} of {self.run.last_step}"


def begin_attempt(
    run: RunSpec,
    folder: ExperimentFolder,
    *,
    inheritance: Inheritance,
    minutes: int | None = None,
    stall_minutes: float | None = None,
    mounts: Mapping[str, str] | None = None,
    workers: Workers | None = None,
) -> Attempt:
    """Delete the checkpoints from which the run cannot resume, and open its next log.

    The caller holds the run's claim, and its folder exists. After `minutes`, the ranks save and stop.
    """
    trainer, stored = trainer_of(run), folder.run(run.id)
    trainer.prepare_attempt(run, folder, workers)
    if run.purpose == "record" and trainer.saved_step(stored.checkpoints) != run.resume_at:
        # Any other checkpoint may lie among the steps that are to be recorded.
        shutil.rmtree(stored.checkpoints, ignore_errors=True)
    for cache in trainer.files(run).caches:
        # A container can only mount what exists.
        cache.mkdir(parents=True, exist_ok=True)
    resumed_at = trainer.saved_step(stored.checkpoints)
    stop = run.stop_to_resume(resumed_at or 0)
    if resumed_at is None or run.purpose == "record":
        shutil.rmtree(stored.recording, ignore_errors=True)
    ingredients = IngredientsRecorder(run, folder, inheritance, mounts or {})
    ingredients.begin(resumes=resumed_at is not None)
    number = stored.begin_attempt()
    watch = trainer.watch(run, folder, number, workers)
    if run.purpose == "record" and not stop:
        watch = RecordingWatch(run, stored, watch)
    idle = Command([sys.executable, "-c", "pass"])
    is_already_trained = watch.is_already_trained or has_saved(run, stored, run.pause_at)
    pausing = replace(run, pause_at=min(stop, run.next_stop)) if stop else run
    program = idle if is_already_trained else trainer.program(pausing, folder, number, minutes)
    return Attempt(
        run=run,
        stored=stored,
        number=number,
        started=instrumented(program, run, stored, number, resumed_at=resumed_at),
        output=RankOutput(stored.log(number)),
        watch=watch,
        ingredients=ingredients,
        resumed_at=resumed_at,
        stall_minutes=stall_minutes,
    )


def _last_exception(log: Path) -> str | None:
    """Return the last exception in the ranks' log. A rank that only lost its peer is not the cause."""
    _, _, tracebacks = log_tail(log).partition("Traceback (most recent call last)")
    causes = [cause for cause in _EXCEPTION.findall(tracebacks) if "by peer" not in cause]
    return causes[-1].strip().removeprefix("UnfitError: ") if causes else None


def _usage_error(log: Path) -> str | None:
    """Return what argparse or click said of the command line."""
    found = re.search(r"^usage: .*?^(?:\S+ )?(error: [^\n]+)", log_tail(log), re.DOTALL | re.MULTILINE | re.I)
    return found[1] if found else None
