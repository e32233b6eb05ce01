"""Start the few short runs that `diff` compares."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from twinrun.errors import RunFailedError, TwinrunError
from twinrun.launch import machine, sources
from twinrun.launch.ranks import Ranks
from twinrun.launch.run_spec import about
from twinrun.launch.workers import Workers
from twinrun.spec import RunSpec
from twinrun.trace import Trace

_RERUNS = 3
_RUN_SECONDS = 1800


@dataclass
class Tracer:
    """Keeps its traces in a scratch folder, until the `with` block ends."""

    workers: Workers
    steps: list[dict[str, Any]]
    not_checked: list[str] = field(default_factory=list)

    def __enter__(self) -> "Tracer":
        self._folder = Path(tempfile.mkdtemp(dir=self.workers.scratch))
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._folder)

    def baseline(self, run: RunSpec) -> tuple[Trace, dict[str, Any]]:
        return self._trace("baseline"), self._record(run, "baseline", self.steps)

    def reruns(self, run: RunSpec) -> Iterator[Trace]:
        """The baseline with other rounding. Each replaces the one before it, to save space."""
        for number in range(1, _RERUNS + 1):
            self._record(run, "rerun", self.steps, rerun=number)
            yield self._trace("rerun")

    def candidate(self, run: RunSpec) -> tuple[Trace, dict[str, Any]]:
        """Stopped and resumed before each of its last two steps: some faults need a second resume."""
        checkpoints = str(self._folder / "checkpoints")
        try:
            self._record(run, "candidate", self.steps[:-2], checkpoints=checkpoints, save=True)
            self._record(run, "candidate", self.steps[-2:-1], checkpoints=checkpoints, save=True)
            return self._trace("candidate"), self._record(
                run, "candidate", self.steps[-1:], checkpoints=checkpoints
            )
        except TwinrunError as error:
            facts = self._record(run, "unbroken", self.steps)
            self.not_checked.append(f"Saving and resuming, which failed. {error}")
            return self._trace("unbroken"), facts

    def _trace(self, name: str) -> Trace:
        return Trace(self._folder / name)

    def _record(
        self, run: RunSpec, name: str, steps: list[dict[str, Any]], **options: object
    ) -> dict[str, Any]:
        followed = None if name == "baseline" else str(self._folder / "baseline")
        arguments = {"steps": steps, "trace": str(self._folder / name), "baseline": followed, **options}
        arguments["cache"] = str(sources.cache())
        gpus = machine.gpus()[: run.processes] if run.device == "cuda" else ()
        with about(run.arm):
            try:
                facts: dict[str, Any] = Ranks(
                    self.workers, run, "twinrun.harness.probe:record", arguments, gpus=gpus
                ).results(_RUN_SECONDS)[0]
            except RunFailedError as error:
                raise RunFailedError(f"Arm {run.arm} failed: {error}") from None
        return facts
