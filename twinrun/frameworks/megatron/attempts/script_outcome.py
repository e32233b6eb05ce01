"""Follow a script's attempt. A script knows nothing of run folders, and may exit with 0 too early."""

import shutil
from collections.abc import Mapping, Sequence

from twinrun.errors import TwinrunError
from twinrun.formats.spec import RunSpec, digest_of
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.megatron.arms.inputs import DATASET_FLAGS, FILE_FLAGS
from twinrun.frameworks.megatron.attempts import checkpoints, commands
from twinrun.frameworks.megatron.attempts.nan_check import NanCheck
from twinrun.frameworks.megatron.attempts.transcript import Transcript
from twinrun.frameworks.protocol import Watch
from twinrun.processes.programs import call, harness
from twinrun.processes.workers import Workers, started

_FINGERPRINT_SECONDS = 3600
# Part of the stored format: another choice or order would keep older runs from matching newer ones.
_FINGERPRINTED_FLAGS = (
    *DATASET_FLAGS,
    *FILE_FLAGS,
    "mock-data",
    "split",
    "seed",
    "seq-length",
    "dataloader-type",
)
_NAN_INCIDENTS = {
    "transient": "step {step} gave a NaN once, and none when Megatron repeated it ({place})",
    "faulty_gpu": "step {step} gave a NaN twice on one GPU, and none on another of its node ({place})",
    "same_gpu": "its NaN at step {step} came again, and there was no other GPU to try it on",
}


class ScriptWatch(Watch):
    def __init__(self, run: RunSpec, folder: ExperimentFolder, attempt: int, workers: Workers | None) -> None:
        self.run, self._folder, self.stored, self._workers = run, folder, folder.run(run.id), workers
        self._transcript = Transcript(run, self.stored, attempt) if run.takes_steps else None
        self._resumed_at = checkpoints.saved_step(self.stored.checkpoints)
        # Only its state was not stored. Started again, a script would train on past `exit-interval`.
        self.is_already_trained = run.takes_steps and self._resumed_at == run.last_step
        self.gpu_shift = int(self.stored.manifest().doubted_step is not None)

    def follow(self) -> int:
        if transcript := self._transcript:
            transcript.catch_up(is_over=False)
            self.should_stop = transcript.has_diverged or transcript.nan_check.finding == "real"
        self._prune()
        return transcript.reached if transcript else 0

    def on_exit(self, *, succeeded: bool) -> str | None:
        shortfall = self._store_state(succeeded=succeeded)
        if transcript := self._transcript:
            self.was_signalled = transcript.was_signalled
            self.knows_error_cause = transcript.nan_check.finding is not None
        self._prune()
        return shortfall

    def _prune(self) -> None:
        # What Megatron saves to repeat a NaN is good for nothing else, so the checkpoint before it stays.
        if not (self._transcript and self._transcript.nan_check.is_open):
            checkpoints.prune(self.stored.checkpoints, self.stored.last_step())

    def _store_state(self, *, succeeded: bool) -> str | None:
        if self._transcript:
            self._transcript.catch_up(is_over=True)
            if self._transcript.has_diverged:
                self.stored.update(state="diverged")
                return None
            if self._transcript.nan_check.finding:
                return self._conclude_nan(self._transcript.nan_check)
            if succeeded:
                self._transcript.record_final_skips()
                # As at each change of the batch size, and of a data phase.
                saved = checkpoints.saved_step(self.stored.checkpoints)
                is_whole = saved is not None and self._transcript.reached <= saved < self.run.last_step
                self.needs_restart = is_whole and saved != self._resumed_at
            return self._conclude_training()
        if not succeeded:
            return None
        return self._conclude_check() if self.run.purpose == "check" else self._conclude_init()

    def _conclude_nan(self, check: NanCheck) -> str | None:
        """Store a NaN as a divergence, or return why it was the GPU's fault.

        Only a NaN that the GPU did not cause is a result.
        """
        step = max(self.stored.last_step(), self.run.first_step) + 1
        if check.finding == "real" or (check.finding == "repeats" and not has_gpus(self.run)):
            self.stored.update(state="diverged", doubted_step=None)
            return None
        if check.finding == "repeats":
            if checkpoints.saved_step(self.stored.checkpoints) == step - 1:
                self.stored.update(doubted_step=step)
                self.needs_restart = True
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

    def _conclude_training(self) -> str | None:
        rows = self.stored.metrics()
        if not rows or rows[-1]["step"] < self.run.last_step:
            return None
        if [row["step"] for row in rows] != list(range(self.run.first_step + 1, self.run.last_step + 1)):
            return f"its log has not exactly the steps {self.run.first_step + 1} to {self.run.last_step}"
        data = data_fingerprint(self.run, rows)
        self.stored.update(
            state="finished", fingerprints={**self.stored.manifest().fingerprints, "data": data}
        )
        return None

    def _conclude_init(self) -> str | None:
        if checkpoints.saved_step(self.stored.checkpoints) is None:
            return "the script saved no checkpoint"
        self.stored.update(state="finished")
        return None

    def _conclude_check(self) -> str | None:
        resaved = commands.resaved(self.stored.checkpoints)
        if (step := checkpoints.saved_step(resaved)) != self.run.first_step:
            return f"the script was to load step {self.run.first_step} and save it again, and saved {step}"
        reading = call(
            harness.saved_weights.loaded_fingerprint,
            folder=str(checkpoints.of_step(resaved, step)),
            source=str(commands.starting_point(self.run, self._folder)),
            quantized=next(
                (bits for bits in ("fp4", "fp8") if f"{bits}-param-gather" in self.run.flags), None
            ),
        )
        try:
            with started(self._workers) as workers:
                fingerprint = workers.start_without_a_gpu(self.run, reading).result(_FINGERPRINT_SECONDS)
        except TwinrunError as error:
            return f"what it saved could not be read: {error}"
        self.stored.update(state="finished", fingerprints={"init": fingerprint})
        shutil.rmtree(self.stored.checkpoints)
        return None


def data_fingerprint(run: RunSpec, rows: Sequence[Mapping[str, float]]) -> str:
    """Hash the flags that decide a script's batches. The recorder's facts check the batches themselves."""
    flags = run.identity()["flags"]
    return digest_of(
        [[flags.get(name) for name in _FINGERPRINTED_FLAGS], [row.get("samples") for row in rows]]
    )


def has_gpus(run: RunSpec) -> bool:
    return run.device == "cuda"
