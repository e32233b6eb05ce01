"""How far each job of an experiment has come, from the run folders and one look at SLURM's queue."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from filelock import Timeout

from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder, RunFolder
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.slurm import budget, endings, queue, stage
from twinrun.launch.slurm.records import Stop, Submission


@dataclass(frozen=True, kw_only=True)
class Row:
    run: RunSpec
    state: str
    """A manifest's state, or `queued`, `interrupted` or `cancelled`."""
    step: int = 0
    attempts: int = 0
    gpu_hours: float = 0
    job_id: str = ""
    note: str = ""
    """Why it waits, or why it stopped."""
    log: str = ""
    """Where to read more about a failure."""


@dataclass(frozen=True, kw_only=True)
class Survey:
    rows: list[Row]
    submission: Submission | None
    """None if the latest launch was local."""
    analysis_job: queue.Job | None
    stop: Stop | None


def survey(experiment: Experiment, folder: ExperimentFolder) -> Survey:
    submission = Submission.load(folder) if folder.submission.exists() else None
    if submission and submission.launched_at != experiment.launched_at:
        submission = None
    # Before the folders are read, so that a job that ends meanwhile is not taken for lost.
    queued = queue.jobs() if submission and not folder.result.exists() else []
    by_work = {job.work: job for job in queued}
    stop = Stop.load(folder) if submission else None
    rows = [
        _row(run, folder, by_work.get(queue.work_key(folder, run)), submission, stop)
        for run in _jobs(experiment, folder, submission)
    ]
    return Survey(
        rows=rows, submission=submission, analysis_job=by_work.get(queue.work_key(folder, None)), stop=stop
    )


def _jobs(
    experiment: Experiment, folder: ExperimentFolder, submission: Submission | None
) -> Sequence[RunSpec]:
    """Those of the first look, and any other that has a folder."""
    first = experiment.first_look()
    certain = {job.id for job in itertools.chain(*experiment.preparations(first), experiment.runs(first))}
    smoke_steps = submission.setup.cluster.smoke_steps if submission else 0
    return [job for job in experiment.jobs(smoke_steps) if job.id in certain or folder.run(job.id).exists()]


def _row(
    run: RunSpec,
    folder: ExperimentFolder,
    job: queue.Job | None,
    submission: Submission | None,
    stop: Stop | None,
) -> Row:
    stored = folder.run(run.id)
    if not stored.exists():
        return Row(run=run, state="planned")
    manifest, attempts = stored.manifest(), stored.attempts()
    tries = submission.runs.get(run.id) if submission else None
    state, note, log = str(manifest.state), manifest.error or "", ""
    if state in ("finished", "diverged"):
        note = ""
    elif job and job.state == "PENDING":
        waits = "" if job.reason == "None" else job.reason
        state, note = "queued", "; ".join(filter(None, [waits, note and f"last attempt: {note}"]))
    elif job or (state == "running" and _is_claimed(stored)):
        state = "running"
    elif submission and (cause := stage.cause(run, folder, submission)):
        is_cancelled = cause.startswith(endings.CANCELLED)
        resumes = stop is None and stage.is_due(run, folder, submission)
        state, note = "cancelled" if is_cancelled else "interrupted" if resumes else "failed", cause
        log = stage.log_of(run, folder, submission) if state == "failed" else ""
    elif state == "running":
        state = "interrupted"
    elif state == "failed":
        log = str(stored.log(attempts[-1]))
    return Row(
        run=run,
        state=state,
        step=stored.last_step(),
        attempts=len(attempts),
        gpu_hours=budget.used_by(stored, folder),
        job_id=job.id if job else "".join(tries.job_ids[-1:]) if tries else "",
        note=note,
        log=log,
    )


def _is_claimed(stored: RunFolder) -> bool:
    try:
        with stored.claim().acquire(blocking=False):
            return False
    except Timeout:
        return True
