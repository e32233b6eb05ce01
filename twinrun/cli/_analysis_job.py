"""What carries a SLURM experiment on: look, then submit the next stage or publish the result."""

import sys
from pathlib import Path
from typing import Any

from rich.console import Console

from twinrun.analysis.wording import plural
from twinrun.cli import _verdict
from twinrun.cli._last_look import last_look
from twinrun.cli._plan_view import STAGES
from twinrun.cli._publish import publish
from twinrun.errors import InputError, TwinrunError
from twinrun.launch import stages
from twinrun.launch.experiment import Experiment
from twinrun.launch.slurm import budget, stage
from twinrun.launch.slurm.records import Setup, Stop, Submission
from twinrun.store import ExperimentFolder


def analyse(experiment_dir: str) -> None:
    """The analysis job. It follows each stage's jobs, however they ended."""
    folder = ExperimentFolder(Path(experiment_dir))
    try:
        with folder.submitting():
            if Stop.load(folder):
                return
            experiment = Experiment.load(folder)
            result = advance(experiment, folder)
        if result is not None:
            publish(experiment, folder, result, Console())
    except TwinrunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


def advance(experiment: Experiment, folder: ExperimentFolder) -> dict[str, Any] | None:
    """Return the result, or submit what it still needs. The caller holds the submission lock."""
    try:
        look = look_within_budget(experiment, folder, Submission.load(folder).setup)
        if look.result is None:
            submitted, awaited = stage.submit(look.needed, experiment, folder, analyse)
            already = f", {awaited} in the queue already" if awaited else ""
            print(
                f"{STAGES[look.needed[0].purpose]}: {plural(submitted, 'job')} submitted{already}.",
                file=sys.stderr,
            )
        return look.result
    except TwinrunError as error:
        Stop(str(error), error.exit_status).save(folder)
        raise


def look_within_budget(experiment: Experiment, folder: ExperimentFolder, setup: Setup) -> _verdict.Look:
    """As `look`, with smoke runs before the runs, and no run beyond the budget."""
    look = _verdict.look(experiment, folder)
    if look.result is not None:
        return look
    needed = stages.smoke_stage(look.needed, experiment, folder, setup.cluster.smoke_steps) or look.needed
    estimate = budget.estimate(needed, experiment, folder, setup)
    if (refusal := budget.refusal(estimate, budget.used(experiment, folder, setup), setup)) is None:
        return _verdict.Look(needed)
    if stages.next_stage(experiment, folder, experiment.first_look()):
        raise InputError(f"{refusal} Raise the budget and launch again: what has been trained is kept.")
    return _verdict.Look([], last_look(experiment, folder, f"No more runs were added: {refusal}"))
