"""Start the few short runs that `diff` compares."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinrun.errors import RunFailedError, TwinrunError, about_arm
from twinrun.formats.spec import RunSpec
from twinrun.formats.trace import Trace
from twinrun.frameworks.megatron.arms import sources
from twinrun.processes import machine
from twinrun.processes.programs import call_in_ranks, harness
from twinrun.processes.ranks import Ranks
from twinrun.processes.workers import Workers

Steps = list[dict[str, Any]]

_RERUNS = [[1], [2, 3]]
_RUN_SECONDS = 1800


@dataclass
class Tracer:
    """Keeps its traces in a scratch folder, until the `with` block ends."""

    workers: Workers
    steps: Steps
    fused_names: bool
    resume_failure: str | None = None

    def __enter__(self) -> "Tracer":
        self._folder = Path(tempfile.mkdtemp(dir=self.workers.scratch))
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._folder)

    def baseline(self, run: RunSpec) -> tuple[Trace, dict[str, Any]]:
        return self._trace("baseline"), self._record(run, "baseline", self.steps)

    def reruns(self, run: RunSpec) -> Iterator[Trace]:
        """Yield traces of the baseline with other rounding. The first often suffices, so it runs alone."""
        is_light = run.device == "cpu" and run.processes == 1
        for numbers in _RERUNS if is_light else [[number] for together in _RERUNS for number in together]:
            started = [self._start(run, f"rerun-{number}", self.steps, rerun=number) for number in numbers]
            for ranks in started:
                _facts(run, ranks)
            for number in numbers:
                yield (trace := self._trace(f"rerun-{number}"))
                shutil.rmtree(trace.folder)

    def candidate(self, run: RunSpec) -> tuple[Trace, dict[str, Any]]:
        """Record the candidate, resumed before each of its last two steps: some faults need two resumes."""
        checkpoints = str(self._folder / "checkpoints")
        try:
            self._record(run, "candidate", self.steps[:-2], checkpoints=checkpoints, save=True)
            self._record(run, "candidate", self.steps[-2:-1], checkpoints=checkpoints, save=True)
            return self._trace("candidate"), self._record(
                run, "candidate", self.steps[-1:], checkpoints=checkpoints
            )
        except TwinrunError as error:
            facts = self._record(run, "unbroken", self.steps)
            self.resume_failure = str(error)
            return self._trace("unbroken"), facts

    def _trace(self, name: str) -> Trace:
        return Trace(self._folder / name)

    def _record(self, run: RunSpec, name: str, steps: Steps, **options: object) -> dict[str, Any]:
        return _facts(run, self._start(run, name, steps, **options))

    def _start(self, run: RunSpec, name: str, steps: Steps, **options: Any) -> Ranks:
        arguments: dict[str, Any] = {
            "steps": steps,
            "trace": str(self._folder / name),
            "baseline": None if name == "baseline" else str(self._folder / "baseline"),
            "cache": str(sources.cache()),
            "fused_names": self.fused_names,
        }
        gpus = machine.gpus()[: run.processes] if run.device == "cuda" else ()
        return Ranks(
            self.workers, run, call_in_ranks(harness.megatron.probe.record, **arguments, **options), gpus=gpus
        )


def _facts(run: RunSpec, ranks: Ranks) -> dict[str, Any]:
    with about_arm(run.arm):
        try:
            facts: dict[str, Any] = ranks.results(_RUN_SECONDS)[0]
        except RunFailedError as error:
            raise RunFailedError(f"Arm {run.arm} failed: {error}") from None
    return facts
