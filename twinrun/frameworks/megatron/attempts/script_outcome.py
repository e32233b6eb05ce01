"""What came of a script's attempt. A script knows nothing of run folders, and may exit with 0 too early."""

import contextlib
import shutil

from twinrun.errors import TwinrunError
from twinrun.formats.spec import RunSpec, digest_of
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.megatron.arms.inputs import DATASET_FLAGS, FILE_FLAGS
from twinrun.frameworks.megatron.attempts import checkpoints, commands
from twinrun.frameworks.megatron.attempts.nan_check import NanCheck
from twinrun.frameworks.megatron.attempts.transcript import Transcript
from twinrun.processes.workers import Workers

_FINGERPRINT_SECONDS = 3600
_ORDER_FLAGS = (*DATASET_FLAGS, *FILE_FLAGS, "mock-data", "split", "seed", "seq-length", "dataloader-type")
_NAN_INCIDENTS = {
    "transient": "step {step} gave a NaN once, and none when Megatron repeated it ({place})",
    "faulty_gpu": "step {step} gave a NaN twice on one GPU, and none on another of its node ({place})",
    "same_gpu": "its NaN at step {step} came again, and there was no other GPU to try it on",
}


class ScriptOutcome:
    def __init__(
        self, run: RunSpec, folder: ExperimentFolder, transcript: Transcript | None, workers: Workers | None
    ) -> None:
        """Before the ranks start. Only a job that takes steps has a transcript."""
        self.run, self._folder, self.stored = run, folder, folder.run(run.id)
        self._transcript, self._workers = transcript, workers
        self._resumed_at = checkpoints.saved_step(self.stored.checkpoints)
        self.goes_on = False
        """Whether Megatron saved and stopped in order to be started again."""
        self.has_faulty_gpu = False

    def settle(self, *, succeeded: bool) -> str | None:
        """Store the run's state if it has ended. Otherwise return why not, where more is known of that."""
        if self._transcript:
            self._transcript.catch_up(is_over=True)
            if self._transcript.has_diverged:
                self.stored.update(state="diverged")
                return None
            if self._transcript.nan_check.finding:
                return self._settle_nan(self._transcript.nan_check)
            if succeeded:
                self._transcript.record_final_skips()
                # As at each change of the batch size, and of a data phase.
                saved = checkpoints.saved_step(self.stored.checkpoints)
                is_whole = saved is not None and self._transcript.reached <= saved < self.run.last_step
                self.goes_on = is_whole and saved != self._resumed_at
            return self._settle_training()
        if not succeeded:
            return None
        return self._settle_check() if self.run.purpose == "check" else self._settle_init()

    def _settle_nan(self, check: NanCheck) -> str | None:
        """Only a NaN that the GPU did not cause is a result."""
        step = max(self.stored.last_step(), self.run.first_step) + 1
        if check.finding == "real" or (check.finding == "repeats" and not has_gpus(self.run)):
            self.stored.update(state="diverged", doubted_step=None)
            return None
        if check.finding == "repeats":
            if checkpoints.saved_step(self.stored.checkpoints) == step - 1:
                self.stored.update(doubted_step=step)
                self.goes_on = True
            return f"its NaN at step {step} is yet to be tried on another GPU"
        incident = _NAN_INCIDENTS[str(check.finding)].format(step=step, place=check.place)
        self.stored.update(doubted_step=None, incidents=[*self.stored.manifest().incidents, incident])
        if check.finding == "same_gpu":
            self.stored.update(state="diverged")
        elif check.finding == "faulty_gpu":
            self.has_faulty_gpu = True
            checkpoints.repair(self.stored.checkpoints, step - 2)
            return f"{incident}. Leave that GPU's node out, as with +cluster.sbatch.exclude=NODE"
        return incident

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
        resaved = commands.resaved(self.stored.checkpoints)
        if (step := checkpoints.saved_step(resaved)) != self.run.first_step:
            return f"the script was to load step {self.run.first_step} and save it again, and saved {step}"
        saved = {
            "folder": str(checkpoints.of_step(resaved, step)),
            "source": str(commands.starting_point(self.run, self._folder)),
            "quantized": next(
                (bits for bits in ("fp4", "fp8") if f"{bits}-param-gather" in self.run.flags), None
            ),
        }
        try:
            with contextlib.nullcontext(self._workers) if self._workers else Workers() as workers:
                task = workers.start_without_a_gpu(
                    self.run, "twinrun.harness.saved_weights:loaded_fingerprint", saved
                )
                fingerprint = task.result(_FINGERPRINT_SECONDS)
        except TwinrunError as error:
            return f"what it saved could not be read: {error}"
        self.stored.update(state="finished", fingerprints={"init": fingerprint})
        shutil.rmtree(self.stored.checkpoints)
        return None


def has_gpus(run: RunSpec) -> bool:
    return run.device == "cuda"
