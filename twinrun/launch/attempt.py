"""One try at one run, seen from the process that supervises its ranks, here or on a cluster."""

import contextlib
import dataclasses
import re
import shutil
import sys
from pathlib import Path

from twinrun.errors import TwinrunError
from twinrun.launch import checkpoints, jobs, nudging, preparation
from twinrun.launch.inputs import DATASET_FLAGS, FILE_FLAGS
from twinrun.launch.jobs import Call, Command
from twinrun.launch.runs import has_ended
from twinrun.launch.transcript import Transcript
from twinrun.launch.workers import Workers
from twinrun.secrets import scrub
from twinrun.spec import Flags, RunSpec, digest_of
from twinrun.store import ExperimentFolder, State
from twinrun.stored_files import tail, write_json

_FINGERPRINT_SECONDS = 3600
_LOG_TAIL_BYTES = 1 << 20
_EXCEPTION = re.compile(r"\b(\w*(?:Error|Exception)\b: .+)")
_ORDER_FLAGS = (*DATASET_FLAGS, *FILE_FLAGS, "mock-data", "split", "seed", "seq-length", "dataloader-type")


class Attempt:
    """The caller holds the run's claim, and its folder exists. Start `job` in every rank, call `follow` now
    and then, and call `conclude` once all ranks have ended."""

    def __init__(
        self,
        run: RunSpec,
        folder: ExperimentFolder,
        more_flags: Flags | None = None,
        *,
        workers: Workers | None = None,
    ) -> None:
        self.run, self._folder, self.stored = run, folder, folder.run(run.id)
        self._workers = workers
        is_transcribed = run.trainer == "megatron" and run.takes_steps
        if is_transcribed and (earlier := self.stored.attempts()):
            # A supervisor that was killed may not have copied all that its ranks printed.
            Transcript(run, self.stored, earlier[-1]).catch_up(is_over=True)
        if run.takes_steps:
            self._repair_checkpoints()
        else:
            shutil.rmtree(self.stored.checkpoints, ignore_errors=True)
        nudging.prepare(run, folder, workers)
        self.number = self.stored.begin_attempt()
        self.log = self.stored.log(self.number)
        self.job = jobs.job(run, folder, self.number, more_flags or {})
        if is_transcribed and checkpoints.saved_step(self.stored.checkpoints) == run.last_step:
            # Only its state was not stored. Started again, a script would train on past `exit-interval`.
            self.job = Command([sys.executable, "-c", "pass"])
        self._transcript = Transcript(run, self.stored, self.number) if is_transcribed else None
        if is_transcribed and run.purpose == "train":
            checked = folder.run(preparation.check_job(run).id).manifest()
            self.stored.update(fingerprints=checked.fingerprints)

    def command(self) -> Command:
        """The job as a program, for ranks that a scheduler starts."""
        if isinstance(self.job, Call):
            content = {"target": self.job.target, "arguments": self.job.arguments, "spec": self.run.to_json()}
            write_json(self.stored.job(self.number), content)
        return jobs.as_command(self.job, self.run, self.stored.job(self.number))

    def follow(self) -> bool:
        """Keep the run folder current. Returns whether the run has diverged, so its ranks should end."""
        if self._transcript:
            self._transcript.catch_up(is_over=False)
        checkpoints.prune(self.stored.checkpoints, self.stored.last_step())
        return self._transcript is not None and self._transcript.has_diverged

    def conclude(self, error: str | None) -> State:
        """Store and return the run's state. `error` is why a rank ended badly, if one did."""
        shortfall = self._settle(succeeded=error is None) if self.run.trainer == "megatron" else None
        checkpoints.prune(self.stored.checkpoints, self.stored.last_step())
        nudging.discard(self.run, self._folder)
        if not has_ended(self.stored):
            cause = error and (_last_exception(self.log) or error)
            reason = (
                cause or shortfall or f"it stopped at step {self.stored.last_step()} of {self.run.last_step}"
            )
            self.stored.update(state="failed", error=scrub(reason))
        elif self.run.purpose == "smoke":
            shutil.rmtree(self.stored.checkpoints, ignore_errors=True)
        return self.stored.manifest().state

    def _repair_checkpoints(self) -> None:
        folder, recorded = self.stored.checkpoints, self.stored.unbroken_until()
        saved = checkpoints.saved_step(folder) or 0
        checkpoints.repair(folder, recorded)
        if saved > (resumed_at := checkpoints.saved_step(folder) or self.run.first_step):
            print(
                f"warning: {self.run.name} ({self.run.id}) had saved step {saved}, and has lost that "
                f"checkpoint or some steps before it. It trains again from step {resumed_at}.",
                file=sys.stderr,
            )

    def _settle(self, *, succeeded: bool) -> str | None:
        """A script knows nothing of run folders, and its exit status of 0 does not mean that it finished."""
        if self._transcript:
            self._transcript.catch_up(is_over=True)
            if self._transcript.has_diverged:
                self.stored.update(state="diverged")
                return None
            return self._settle_training()
        if not succeeded:
            return None
        return self._settle_check() if self.run.purpose == "check" else self._settle_init()

    def _settle_training(self) -> str | None:
        rows = self.stored.metrics()
        if not rows or rows[-1]["step"] < self.run.last_step:
            return None
        if [row["step"] for row in rows] != list(range(self.run.first_step + 1, self.run.last_step + 1)):
            return f"its log has not exactly the steps {self.run.first_step + 1} to {self.run.last_step}"
        flags = self.run.identity()["flags"]
        data = digest_of([[flags.get(name) for name in _ORDER_FLAGS], [row.get("samples") for row in rows]])
        self.stored.update(
            state="finished", fingerprints={**self.stored.manifest().fingerprints, "data": data}
        )
        return None

    def _settle_init(self) -> str | None:
        if checkpoints.saved_step(self.stored.checkpoints) is None:
            return "the script saved no checkpoint"
        self.stored.update(state="finished")
        return None

    def _settle_check(self) -> str | None:
        resaved = jobs.resaved(self.stored.checkpoints)
        if (step := checkpoints.saved_step(resaved)) != self.run.first_step:
            return f"the script was to load step {self.run.first_step} and save it again, and saved {step}"
        on_cpu = dataclasses.replace(self.run, device="cpu")
        saved = {"folder": str(checkpoints.of_step(resaved, step))}
        try:
            with contextlib.nullcontext(self._workers) if self._workers else Workers() as workers:
                task = workers.start(on_cpu, "twinrun.harness.saved_tensors:fingerprint", saved)
                fingerprint = task.result(_FINGERPRINT_SECONDS)
        except TwinrunError as error:
            return f"what it saved could not be read: {error}"
        self.stored.update(state="finished", fingerprints={"init": fingerprint})
        shutil.rmtree(self.stored.checkpoints)
        return None


def log_tail(log: Path) -> str:
    return tail(log, _LOG_TAIL_BYTES).decode(errors="replace")


def _last_exception(log: Path) -> str | None:
    """The ranks' own words. A rank that only lost its peer is not the cause."""
    _, _, tracebacks = log_tail(log).partition("Traceback (most recent call last)")
    causes = [cause for cause in _EXCEPTION.findall(tracebacks) if "by peer" not in cause]
    return causes[-1].strip() if causes else None
