"""What carries a SLURM experiment on: look, then submit the next stage or publish the result."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from twinrun.cli._plan_view import STAGES
from twinrun.cli._publish import publish
from twinrun.errors import InputError, TwinrunError
from twinrun.formats.results import Result
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan import phases
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.slurm import budget, queue, stage
from twinrun.launch.slurm.records import Setup, Stop, Submission
from twinrun.secrets import scrub
from twinrun.wording import plural
from twinrun.workflows import verdict


def analyse(experiment_dir: str) -> None:
    """The analysis job. It follows each stage's jobs, however they ended."""
    folder = ExperimentFolder(Path(experiment_dir))

    def carry_on() -> Result | None:
        with folder.submitting():
            return None if Stop.load(folder) else advance(Experiment.load(folder), folder)

    try:
        with noting_errors(folder):
            result = queue.patiently(carry_on)
        if result is not None:
            publish(Experiment.load(folder), folder, result, Console())
    except TwinrunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


@contextlib.contextmanager
def noting_errors(folder: ExperimentFolder) -> Iterator[None]:
    """Store why the experiment cannot go on, for whoever comes back to it."""
    try:
        yield
    except TwinrunError as error:
        Stop(scrub(str(error)), error.exit_status).save(folder)
        raise


def advance(experiment: Experiment, folder: ExperimentFolder) -> Result | None:
    """Return the result, or submit what it still needs. The caller holds the submission lock."""
    look = look_within_budget(experiment, folder, Submission.load(folder).setup)
    if look.result is None:
        submitted, awaited = stage.submit(look.needed, experiment, folder, analyse)
        already = f", {awaited} in the queue already" if awaited else ""
        print(
            f"{STAGES[look.needed[0].purpose]}: {plural(submitted, 'job')} submitted{already}.",
            file=sys.stderr,
        )
    else:
        look.result.save(folder.result)
    return look.result


def look_within_budget(experiment: Experiment, folder: ExperimentFolder, setup: Setup) -> verdict.Judgement:
    """As `judge`, with smoke runs before the runs, and no run beyond the budget."""
    look = verdict.judge(experiment, folder)
    if look.result is not None:
        return look
    needed = phases.smoke_stage(look.needed, experiment, folder, setup.cluster.smoke_steps) or look.needed
    estimate = budget.estimate(needed, experiment, folder, setup)
    if (refusal := budget.refusal(estimate, budget.used(experiment, folder, setup), setup)) is None:
        return verdict.Judgement(needed)
    if phases.next_stage(experiment, folder, experiment.first_look()):
        raise InputError(f"{refusal} Raise the budget and launch again: what has been trained is kept.")
    return verdict.judge(experiment, folder, no_more_runs=f"No more runs were added: {refusal}")
