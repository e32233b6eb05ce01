"""`twinrun cancel`: end the jobs that an experiment submitted, and no others."""

import argparse

from twinrun.cli._experiment_dir import add_experiment_argument
from twinrun.wording import plural
from twinrun.workflows.status import cancel
from twinrun.workflows.stored import find_experiment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    cancelled = cancel(find_experiment(arguments.experiment_dir))
    if cancelled.allocation:
        print(f"Its launch will end its steps in job {cancelled.allocation}, and leave that job running.")
    elif ids := cancelled.job_ids:
        print(f"Cancelled {plural(len(ids), 'job')}: {', '.join(ids)}. Launch again to resume.")
    else:
        print("None of its jobs is in the queue.")
    return 0
