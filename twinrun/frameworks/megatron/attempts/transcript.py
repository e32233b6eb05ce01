"""Copy a script's iteration lines from an attempt's log into the run's metrics."""

import contextlib
import math
from pathlib import Path
from typing import Any

from twinrun.errors import InputError
from twinrun.formats.event_files import EventFile
from twinrun.formats.megatron_output import (
    LOSS,
    Iteration,
    parse_evaluation,
    parse_iteration,
    parse_peak_memory,
)
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import RunFolder
from twinrun.frameworks.megatron.attempts.nan_check import NanCheck


class Transcript:
    """Follows one attempt's log. A new one for the same attempt adds only the steps that are missing."""

    def __init__(self, run: RunSpec, stored: RunFolder, attempt: int) -> None:
        self._run, self._stored, self._attempt = run, stored, attempt
        self._offset = 0
        self._seen: list[Iteration] = []
        self._evaluations: dict[float, dict[str, float]] = {}
        self._peak_memory = 0.0
        self._count = 0
        self._recorded = stored.last_step(attempt)
        self.reached = 0
        """The last step that was printed."""
        self.has_diverged = False
        self.nan_check = NanCheck(is_second_rerun=stored.manifest().doubted_step is not None)
        self.was_signalled = False
        skips = run.flags.get("iterations-to-skip", [])
        self._skips = {int(step) for step in (skips if isinstance(skips, list) else [skips])}

    def catch_up(self, *, is_over: bool) -> None:
        with self._stored.log(self._attempt).open("rb") as log:
            log.seek(self._offset)
            for raw in log:
                if not raw.endswith(b"\n"):
                    break
                self._offset += len(raw)
                line = raw.decode(errors="replace")
                self.nan_check.read(line)
                self.was_signalled |= "exiting program after receiving SIGTERM" in line
                if (iteration := parse_iteration(line)) and not iteration.cut_off:
                    self._seen.append(iteration)
                    self.reached = iteration.step
                elif evaluation := parse_evaluation(line):
                    self._evaluations[evaluation["step"]] = evaluation
                self._peak_memory = max(self._peak_memory, parse_peak_memory(line))
        # The second line needs the event file, which Megatron writes in the background.
        if (self._seen or self._evaluations) and (is_over or self._count + len(self._seen) > 2):
            self._record()

    def _record(self) -> None:
        with self._stored.recorder(self._attempt) as record:

            def add_evaluation() -> None:
                if evaluation := self._evaluations.pop(self._recorded, None):
                    record(evaluation)

            add_evaluation()
            for iteration in self._seen:
                self._count += 1
                row = self._row(iteration)
                for step in self._skipped_before(iteration.step):
                    record({"step": step})
                    self._recorded = step
                # Megatron passes its `exit-interval` by if it skips that very step.
                if iteration.step > self._run.last_step:
                    continue
                self.has_diverged |= not math.isfinite(row.get("loss", 0))
                if iteration.step > self._recorded:
                    record(row)
                    self._recorded = iteration.step
                    add_evaluation()
        self._seen.clear()
        self._evaluations.clear()

    def record_final_skips(self) -> None:
        """Record the skipped steps at the end of a run whose ranks ended well."""
        for step in self._skipped_before(self._run.last_step + 1):
            with self._stored.recorder(self._attempt) as record:
                record({"step": step})

    def _skipped_before(self, step: int) -> range:
        """Return the skipped steps just before this one.

        Megatron prints nothing for `iterations-to-skip`. Each gets a row without a loss.
        """
        first = step = min(step, self._run.last_step + 1)
        while first - 1 in self._skips and first - 1 > max(self._recorded, self._run.first_step):
            first -= 1
        return range(first, step)

    def _row(self, iteration: Iteration) -> dict[str, float]:
        row = iteration.metrics()
        if "samples" in row and "seq-length" in self._run.flags:
            row.setdefault("tokens", row["samples"] * int(str(self._run.flags["seq-length"])))
        # Megatron reports it after its first steps, and a CPU has none.
        if self._peak_memory:
            row["peak_memory_mb"] = self._peak_memory
        # Before 0.21, an attempt's second line is the mean of its first two steps. Without the event file
        # there is no telling whether this one is, so the step then gets no loss rather than a wrong one.
        if self._count == 2 and math.isfinite(row.get("loss", math.nan)):
            del row["loss"]
            row.pop("step_seconds", None)
            row.update(_logged_loss(self._stored.events(self._attempt), iteration.step))
        return row


def _logged_loss(events: Path, step: int) -> dict[str, float]:
    found: list[float] = []

    def take(value: Any, at: int) -> bool:
        if value.tag == LOSS and at == step:
            found.append(value.simple_value)
        return value.tag == LOSS and not found

    for path in sorted(events.glob("events.out.tfevents.*")):
        # A kill can damage the file. The step then gets no loss, and the run goes on.
        with path.open("rb") as stream, contextlib.suppress(InputError):
            EventFile(path, stream).read(take)
    # Rounded as Megatron prints it, so that a resumed curve equals an unbroken one.
    return {"loss": float(f"{found[0]:.6E}")} if found else {}
