"""One try at one run, seen from the process that supervises its ranks, here or on a cluster."""

import re
import shutil
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from twinrun.formats.spec import Flags, RunSpec
from twinrun.formats.store import ExperimentFolder, State
from twinrun.formats.stored_files import tail, write_json
from twinrun.frameworks.megatron.arms import inputs
from twinrun.frameworks.megatron.attempts import checkpoints, commands, nudging
from twinrun.frameworks.megatron.attempts.commands import Call, Command
from twinrun.frameworks.megatron.attempts.script_outcome import ScriptOutcome
from twinrun.frameworks.megatron.attempts.transcript import Transcript
from twinrun.launch.plan import preparation
from twinrun.launch.plan.inheritance import Inheritance
from twinrun.launch.runs.folders import has_ended
from twinrun.launch.runs.ingredients import Scribe
from twinrun.launch.runs.rank_output import RankOutput
from twinrun.processes.workers import Workers
from twinrun.secrets import redacted

_LOG_TAIL_BYTES = 1 << 20
_EXCEPTION = re.compile(r"\b(\w*(?:Error|Exception)\b: .+)")


class Attempt:
    """The caller holds the run's claim, and its folder exists. Start `job` in every rank, printing to
    `output.pipe`. Call `follow` now and then, and `conclude` once all ranks have ended."""

    def __init__(
        self,
        run: RunSpec,
        folder: ExperimentFolder,
        more_flags: Flags | None = None,
        *,
        inheritance: Inheritance,
        stall_minutes: float | None = None,
        mounts: Mapping[str, str] | None = None,
        workers: Workers | None = None,
    ) -> None:
        self.run, self._folder, self.stored = run, folder, folder.run(run.id)
        self._stall_minutes = stall_minutes
        is_transcribed = run.trainer == "megatron" and run.takes_steps
        if is_transcribed and (earlier := self.stored.attempts()):
            # A supervisor that was killed may not have copied all that its ranks printed.
            Transcript(run, self.stored, earlier[-1]).catch_up(is_over=True)
        if run.takes_steps:
            self._repair_checkpoints()
        else:
            shutil.rmtree(self.stored.checkpoints, ignore_errors=True)
        nudging.prepare(run, folder, workers)
        for cache in inputs.cache_folders(run):
            # A container can only mount what exists.
            cache.mkdir(parents=True, exist_ok=True)
        self.resumed_at = checkpoints.saved_step(self.stored.checkpoints)
        self._scribe = Scribe(run, folder, inheritance, mounts or {}, resumes=self.resumed_at is not None)
        self.number = self.stored.begin_attempt()
        self.log = self.stored.log(self.number)
        self.job = commands.job(run, folder, self.number, more_flags or {})
        if is_transcribed and self.resumed_at == run.last_step:
            # Only its state was not stored. Started again, a script would train on past `exit-interval`.
            self.job = Command([sys.executable, "-c", "pass"])
        self._transcript = Transcript(run, self.stored, self.number) if is_transcribed else None
        if is_transcribed and run.purpose == "train" and self.resumed_at is None:
            checked = folder.run(preparation.check_job(run).id).manifest()
            self.stored.update(fingerprints=checked.fingerprints)
        self.outcome = ScriptOutcome(run, folder, self._transcript, workers)
        self.output = RankOutput(self.log)
        self.has_stalled = False
        self.shift = int(self.stored.manifest().doubted_step is not None)
        """By how many GPUs to move each rank, so that a NaN is tried on another."""
        self._reached, self._reached_at = 0, time.monotonic()

    def command(self) -> Command:
        """The job as a program, for ranks that a scheduler starts."""
        if isinstance(self.job, Call):
            content = {"target": self.job.target, "arguments": self.job.arguments, "spec": self.run.to_json()}
            write_json(self.stored.job(self.number), content)
        return commands.as_command(self.job, self.run, self.stored.job(self.number))

    def follow(self) -> bool:
        """Keep the run folder current. Returns whether the ranks should be ended: they diverged or hang."""
        self.output.check()
        self._scribe.catch_up()
        if self._transcript:
            self._transcript.catch_up(is_over=False)
        self._prune()
        reached = self._transcript.reached if self._transcript else self.stored.last_step(self.number)
        if reached != self._reached:
            self._reached, self._reached_at = reached, time.monotonic()
        elif self._stall_minutes and time.monotonic() - self._reached_at > 60 * self._stall_minutes:
            self.has_stalled = True
        return self.has_stalled or reached > self.run.last_step or self._has_diverged()

    @property
    def was_signalled(self) -> bool:
        """Whether the ranks saved and stopped because they were told to."""
        return self._transcript is not None and self._transcript.was_signalled

    def conclude(self, error: str | None) -> State:
        """Store and return the run's state. `error` is why a rank ended badly, if one did."""
        self.output.close()
        self._scribe.finish()
        shortfall = None
        if self.run.purpose == "preflight":
            self.stored.update(state="running" if error else "finished")
        elif self.run.trainer == "megatron":
            shortfall = self.outcome.settle(succeeded=error is None)
        self._prune()
        nudging.discard(self.run, self._folder)
        if not has_ended(self.stored):
            cause = error and not self._is_judging_a_nan() and (_last_exception(self.log) or error)
            if self.has_stalled:
                where = f"after step {self._reached}" if self._reached else "at its start"
                cause = f"it hung {where}: no step came within cluster.stall_minutes={self._stall_minutes:g}"
            reason = (
                cause
                or shortfall
                or error
                or f"it stopped at step {self.stored.last_step()} of {self.run.last_step}"
            )
            self.stored.update(state="failed", error=redacted(reason))
        elif self.run.purpose == "smoke":
            shutil.rmtree(self.stored.checkpoints, ignore_errors=True)
        return self.stored.manifest().state

    def _has_diverged(self) -> bool:
        if self._transcript is None:
            return False
        return self._transcript.has_diverged or self._transcript.nan_check.finding == "real"

    def _is_judging_a_nan(self) -> bool:
        return self._transcript is not None and self._transcript.nan_check.finding is not None

    def _prune(self) -> None:
        # What Megatron saves to repeat a NaN is good for nothing else, so the checkpoint before it stays.
        if not (self._transcript and self._transcript.nan_check.is_open):
            checkpoints.prune(self.stored.checkpoints, self.stored.last_step())

    def _repair_checkpoints(self) -> None:
        folder, recorded = self.stored.checkpoints, self.stored.unbroken_until()
        saved = checkpoints.saved_step(folder) or 0
        checkpoints.repair(folder, recorded)
        if self.stored.manifest().doubted_step not in (None, (checkpoints.saved_step(folder) or 0) + 1):
            self.stored.update(doubted_step=None)
        if saved > (resumed_at := checkpoints.saved_step(folder) or self.run.first_step):
            print(
                f"warning: {self.run.name} ({self.run.id}) had saved step {saved}, and that or the steps "
                f"before it are damaged or gone. It trains again from step {resumed_at}.",
                file=sys.stderr,
            )


def log_tail(log: Path) -> str:
    return tail(log, _LOG_TAIL_BYTES).decode(errors="replace")


def _last_exception(log: Path) -> str | None:
    """The ranks' own words. A rank that only lost its peer is not the cause."""
    _, _, tracebacks = log_tail(log).partition("Traceback (most recent call last)")
    causes = [cause for cause in _EXCEPTION.findall(tracebacks) if "by peer" not in cause]
    return causes[-1].strip().removeprefix("UnfitError: ") if causes else None
