"""Show how far the runs have come: live bars on a terminal, one line for each event elsewhere."""

from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from twinrun.formats.spec import RunSpec


class RunProgress:
    def __init__(self, runs: Sequence[RunSpec]) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
            refresh_per_second=2,
        )
        self._all = self._bars.add_task("runs", total=len(runs))
        self._active: dict[str, TaskID] = {}
        self._ended, self._total = 0, len(runs)

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def say(self, message: str) -> None:
        self._console.print(message)

    def reached(self, run: RunSpec, step: int) -> None:
        if run.id not in self._active:
            self._active[run.id] = self._bars.add_task(run.name, total=run.last_step)
        self._bars.update(self._active[run.id], completed=step)

    def ended(self, run: RunSpec, state: str) -> None:
        if run.id in self._active:
            self._bars.remove_task(self._active.pop(run.id))
        self._ended += 1
        self._bars.advance(self._all)
        self.say(f"[{self._ended}/{self._total}] {run.name} ({run.id}) {state}")
