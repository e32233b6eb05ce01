"""One run folder as one W&B run."""

import contextlib

import wandb
from filelock import Timeout

from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ENDED, RunFolder
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.wandb import client
from twinrun.launch.wandb.outbox import Outbox, group_name, run_name

_OF_A_VALIDATION = ("step", "samples", "tokens", "validation_loss")


def x_axis(stored: RunFolder) -> str:
    """Return the key that a run's curves are drawn over. A command need not log its tokens."""
    rows = stored.metrics()
    logged = (axis for axis in ("tokens", "samples") if not rows or any(axis in row for row in rows))
    return next(logged, "steps")


class RunHistory:
    """Call `catch_up` whenever the folder may have grown, and `close` at the end."""

    def __init__(self, experiment: Experiment, spec: RunSpec, stored: RunFolder, outbox: Outbox) -> None:
        self._experiment, self._spec, self._stored, self._outbox = experiment, spec, stored, outbox
        self._claim = contextlib.ExitStack()
        self._run: wandb.Run | None = None
        self._next_step = 0
        self._sent_without_validation: set[float] = set()
        self._seen: tuple[int, int, str] | None = None

    def catch_up(self) -> None:
        if not self._stored.exists() or self._seen == (now := self._progress()):
            return
        attempt, step, state = now
        if self._seen and attempt != self._seen[0] and self._outbox.target.mode == "offline":
            # The new attempt replaces the steps since its checkpoint, and offline files can follow suit.
            self.close()
        if not step and state != "diverged":
            return
        if not (run := self._run or self._open()):
            return
        self._seen = now
        rows = self._stored.metrics()
        # A step's validation loss may follow it, and W&B takes nothing more for a step that it has.
        validates = "eval-interval" in self._spec.flags or any("validation_loss" in row for row in rows)
        for row in rows[:-1] if validates and state == "running" else rows:
            if row["step"] >= self._next_step:
                self._send(run, row)
        if state in ENDED:
            # Those that came later still take W&B steps after the last, and are placed by the x axis alone.
            for row in rows:
                if "validation_loss" in row and row["step"] in self._sent_without_validation:
                    self._send(run, {key: value for key, value in row.items() if key in _OF_A_VALIDATION})
        if state != "running":
            self.close()

    def _send(self, run: wandb.Run, row: dict[str, float]) -> None:
        step = max(int(row["step"]), self._next_step)
        values = {key: value for key, value in row.items() if key not in ("step", "batch_hash")}
        run.log({**values, "steps": row["step"]}, step=step, commit=True)
        self._next_step = step + 1
        if "validation_loss" in row:
            self._sent_without_validation.discard(row["step"])
        else:
            self._sent_without_validation.add(row["step"])

    def close(self) -> None:
        if self._run is None or self._seen is None:
            return
        run, self._run, state = self._run, None, self._seen[2]
        url = None if run.offline else run.url
        run.summary["state"] = state
        client.close_run(run, failed=state not in ("finished", "paused"))
        if state in ENDED and self._seen == self._progress():
            self._outbox.note_sent(run_name(self._stored), url)
        self._claim.close()

    def _progress(self) -> tuple[int, int, str]:
        # The state first: if it says finished, the rows that are read after it are all there.
        state, stored = self._stored.manifest().state, self._stored
        latest = next((number for number in reversed(stored.attempts()) if stored.last_step(number)), 0)
        return latest, stored.last_step(latest), state

    def _open(self) -> wandb.Run | None:
        """Open the W&B run. None while another process is sending it."""
        spec, manifest, name = self._spec, self._stored.manifest(), run_name(self._stored)
        try:
            self._claim.enter_context(self._outbox.claim(name))
        except Timeout:
            return None
        comparisons = [
            comparison.name
            for comparison in self._experiment.comparisons
            if spec.id in (run.id for runs in comparison.replicate_sets() for run in runs)
        ]
        self._run = client.open_run(
            self._outbox,
            name,
            name=spec.name,
            group=group_name(spec),
            kind="tuning" if spec.is_tuning_run else "train",
            tags=list(dict.fromkeys([self._experiment.name, *comparisons])),
            config={**manifest.config, "arm": spec.arm, "run_id": spec.id, "versions": manifest.versions},
        )
        self._run.define_metric("*", step_metric=x_axis(self._stored))
        self._sent_without_validation.clear()
        self._next_step = self._run.step
        return self._run
