"""A live bar for each run that is training, where standard error is a terminal."""

from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from twinrun.formats.spec import RunSpec


class Bars:
    def __init__(self, runs: Sequence[RunSpec]) -> None:
        console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=2,
        )
        self._all = self._bars.add_task("runs", total=len(runs))
        self._active: dict[str, TaskID] = {}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def reached(self, run: RunSpec, step: int) -> None:
        if run.id not in self._active:
            self._active[run.id] = self._bars.add_task(run.name, total=run.next_stop)
        self._bars.update(self._active[run.id], completed=step)

    def ended(self, run: RunSpec) -> None:
        if run.id in self._active:
            self._bars.remove_task(self._active.pop(run.id))
        self._bars.advance(self._all)
