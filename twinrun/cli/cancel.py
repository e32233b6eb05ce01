"""`twinrun cancel`: end the jobs that an experiment submitted, and no others."""

import argparse

from twinrun.cli._experiment_dir import add_experiment_argument, find_experiment
from twinrun.errors import InputError, RunFailedError
from twinrun.launch.slurm import queue
from twinrun.launch.slurm.records import Stop, Submission
from twinrun.wording import plural


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    folder = find_experiment(arguments.experiment_dir)
    if not folder.submission.exists():
        raise InputError(f"{folder.path} was not launched on SLURM. Ctrl-C ends a local launch.")
    with folder.submitting():
        own = [job.id for job in queue.jobs() if job.owner == queue.owner_key(folder)]
        is_over = folder.result.exists() or folder.stop.exists()
        if not is_over:
            # First, so that no job of it submits or requeues another.
            Stop("It was cancelled. Launch again to resume.", RunFailedError.exit_status).save(folder)
        queue.cancel(own)
    if (job_id := Submission.load(folder).setup.cluster.job_id) and not is_over:
        print(f"Its launch will end its steps in job {job_id}, and leave that job running.")
    elif own:
        print(f"Cancelled {plural(len(own), 'job')}: {', '.join(own)}. Launch again to resume.")
    else:
        print("None of its jobs is in the queue.")
    return 0
