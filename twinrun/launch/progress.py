"""Tell how far the runs of a phase have come: a log line as each ends, and steps for whoever draws them."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from twinrun.formats.spec import RunSpec
from twinrun.launch.plan.phases import title
from twinrun.wording import plural

_log = logging.getLogger(__name__)


class Display(Protocol):
    def reached(self, run: RunSpec, step: int) -> None: ...

    def ended(self, run: RunSpec) -> None: ...


OpenDisplay = Callable[[Sequence[RunSpec]], contextlib.AbstractContextManager[Display]]


@dataclass
class PhaseProgress:
    total: int
    display: Display | None
    count: int = 0

    def reached(self, run: RunSpec, step: int) -> None:
        if self.display:
            self.display.reached(run, step)

    def ended(self, run: RunSpec, state: str) -> None:
        if self.display:
            self.display.ended(run)
        self.count += 1
        _log.info(f"[{self.count}/{self.total}] {run.name} ({run.id}) {state}")


@contextlib.contextmanager
def following(runs: Sequence[RunSpec], open_display: OpenDisplay | None) -> Iterator[PhaseProgress]:
    _log.info(f"{title(runs)}: {plural(len(runs), 'run')}.")
    with open_display(runs) if open_display else contextlib.nullcontext() as display:
        yield PhaseProgress(len(runs), display)
