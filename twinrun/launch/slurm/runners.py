"""SLURM trains runs as jobs of their own, or inside an allocation that the user holds."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

from twinrun.errors import TwinrunError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan import phases
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.progress import OpenDisplay
from twinrun.launch.protocol import Runner
from twinrun.launch.slurm import allocation, budget, submitting
from twinrun.launch.slurm.records import Stop, Submission
from twinrun.secrets import scrub
from twinrun.wording import plural


class _BudgetedRunner(Runner):
    def __init__(self, experiment: Experiment, folder: ExperimentFolder) -> None:
        super().__init__(experiment, folder)
        self._setup = Submission.load(folder).setup

    def first(self, needed: list[RunSpec]) -> list[RunSpec]:
        return (
            phases.smoke_phase(needed, self.experiment, self.folder, self._setup.cluster.smoke_steps)
            or needed
        )

    def refusal(self, needed: Sequence[RunSpec]) -> str | None:
        estimate = budget.estimate(needed, self.experiment, self.folder, self._setup)
        return budget.refusal(estimate, budget.used(self.experiment, self.folder, self._setup), self._setup)


class QueueRunner(_BudgetedRunner):
    """Submits a phase, and behind it an analysis job that calls `carry_on`. Hold `folder.submitting()`."""

    def __init__(
        self, experiment: Experiment, folder: ExperimentFolder, carry_on: Callable[[str], None]
    ) -> None:
        super().__init__(experiment, folder)
        self._carry_on = carry_on

    def train(self, needed: Sequence[RunSpec]) -> bool:
        submitted, awaited = submitting.submit(needed, self.experiment, self.folder, self._carry_on)
        already = f", {awaited} in the queue already" if awaited else ""
        title = phases.title(needed)
        logging.getLogger(__name__).info(f"{title}: {plural(submitted, 'job')} submitted{already}.")
        return False


class AllocationRunner(_BudgetedRunner):
    def __init__(
        self, experiment: Experiment, folder: ExperimentFolder, open_display: OpenDisplay | None
    ) -> None:
        super().__init__(experiment, folder)
        self._open_display = open_display

    def train(self, needed: Sequence[RunSpec]) -> bool:
        allocation.train(needed, self.experiment, self.folder, self._open_display)
        return True


@contextlib.contextmanager
def storing_errors(folder: ExperimentFolder) -> Iterator[None]:
    """Store why the experiment cannot go on, for whoever comes back to it."""
    try:
        yield
    except TwinrunError as error:
        Stop(scrub(str(error)), error.exit_status).save(folder)
        raise
