"""The program of SLURM's analysis job. It follows each phase's jobs, however they ended."""

import logging
import sys
from pathlib import Path

from rich.console import Console

from twinrun.errors import TwinrunError
from twinrun.formats.results import Result
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.plan.recordings import only_records
from twinrun.launch.slurm import queue
from twinrun.launch.slurm.records import Stop
from twinrun.launch.slurm.runners import QueueRunner, storing_errors
from twinrun.messages import showing_messages
from twinrun.report.launch import print_outcome
from twinrun.workflows.publish import publish
from twinrun.workflows.recorded_diff import advance_recordings
from twinrun.workflows.training import advance


def carry_on(experiment_dir: str) -> None:
    """Submit the next phase, or publish the result. No command is there to show it, so the job's log does."""
    folder = ExperimentFolder(Path(experiment_dir))

    def unless_stopped() -> Result | None:
        with folder.submitting():
            if Stop.load(folder):
                return None
            runner = QueueRunner(Experiment.load(folder), folder, carry_on)
            if not only_records(runner.experiment):
                return advance(runner)
            # The command that asked for the diff is waiting, and shows it.
            advance_recordings(runner)
            return None

    with showing_messages():
        try:
            with storing_errors(folder):
                result = queue.with_retries(unless_stopped)
            if result:
                print_outcome(Console(), result, folder.result, lambda: publish(folder, result))
        except TwinrunError as error:
            logging.getLogger(__name__).error(f"error: {error}")
            sys.exit(error.exit_status)
