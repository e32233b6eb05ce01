"""Copy the losses that a command prints or logs into its run folder, with the readers of `compare`."""

import contextlib
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import RunFolder
from twinrun.frameworks.protocol import Watch

if TYPE_CHECKING:
    from twinrun.analysis.curves.run import Run

# Each look reads the whole log, and the cores belong to the training.
_REST_FOR_EACH_SECOND_OF_READING = 50


class LogWatch(Watch):
    def __init__(
        self, run: RunSpec, stored: RunFolder, attempt: int, log: Path, pattern: str | None = None
    ) -> None:
        """`log` is a file or a folder, in any format that twinrun reads."""
        self._run, self._stored, self._attempt, self._log, self._pattern = run, stored, attempt, log, pattern
        self._reached, self._next_look = 0, 0.0

    def follow(self) -> int:
        if time.monotonic() >= self._next_look:
            # Until it holds a few steps, a log may have no reading.
            with contextlib.suppress(InputError):
                self._reached = int(self._copy().steps[-1])
        return self._reached

    def on_exit(self, *, succeeded: bool) -> str | None:
        from twinrun.analysis.readers.trackers.run_folder import as_logged

        try:
            curve = self._copy()
        except InputError as error:
            return f"no loss could be read from it. {error}"
        last, planned = int(curve.steps[-1]), self._run.last_step
        interval = int(max(curve.steps[1:] - curve.steps[:-1], default=1))
        if not math.isfinite(curve.values[-1]):
            state = "diverged"
        elif last > planned:
            self.knows_error_cause = True
            return f"it trained past steps={planned}. Give it {{steps}}, or set `steps` to its real length"
        # A loop that counts from 0 logs its last step up to one whole interval before the end.
        elif not succeeded or last + interval < planned:
            return None
        else:
            state = "finished"
        incidents = [each.removesuffix(".") for each in curve.warnings]
        self._stored.update(
            state=state, logged_steps=curve.steps.size, incidents=incidents, as_logged=as_logged(curve)
        )
        return None

    def _copy(self) -> "Run":
        # Imported here, so that planning does not wait for the readers.
        from twinrun.analysis.readers import read

        started = time.process_time()
        try:
            curves = read(self._log, pattern=self._pattern)
            if len(curves) != 1:
                raise InputError(f"{self._log} holds {len(curves)} runs. Have one rank log, to one place.")
            rows = _rows(curves[0])
            with contextlib.suppress(InputError):
                (validation,) = read(self._log, "validation loss", pattern=self._pattern)
                for step, value in zip(validation.steps, validation.values, strict=True):
                    rows.setdefault(int(step), {"step": int(step)})["validation_loss"] = float(value)
        finally:
            rest = _REST_FOR_EACH_SECOND_OF_READING * (time.process_time() - started)
            self._next_look = time.monotonic() + rest
        self._stored.replace_metrics(self._attempt, (rows[step] for step in sorted(rows)))
        return curves[0]


def _rows(curve: "Run") -> dict[int, dict[str, float]]:
    if curve.kind != "training_loss" or any(step != int(step) for step in curve.steps):
        raise InputError(f"It must log a training loss at whole steps, and logs {curve.metric!r} at others.")
    beside = {
        "tokens": curve.tokens,
        "samples": curve.samples,
        "step_seconds": curve.step_seconds,
        **curve.guards,
    }
    columns = {name: values for name, values in beside.items() if values is not None}
    return {
        int(step): {
            "step": int(step),
            "loss": float(curve.values[index]),
            # NaN stands for a step at which it was not logged.
            **{
                name: float(values[index])
                for name, values in columns.items()
                if not math.isnan(values[index])
            },
        }
        for index, step in enumerate(curve.steps)
    }
