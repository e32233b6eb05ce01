"""How far each run of an experiment has come, from the run folders and one look at SLURM's queue."""

import itertools
from collections.abc import Sequence

from filelock import Timeout

from twinrun.formats.spec import RunSpec
from twinrun.formats.status import Progress, RunStatus
from twinrun.formats.store import ENDED, ExperimentFolder, RunFolder
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.slurm import budget, endings, queue, submitting
from twinrun.launch.slurm.records import Stop, Submission


def survey(experiment: Experiment, folder: ExperimentFolder) -> Progress:
    submission = Submission.load(folder) if folder.submission.exists() else None
    if submission and submission.launched_at != experiment.launched_at:
        submission = None
    # Before the folders are read, so that a job that ends meanwhile is not taken for lost.
    queued = queue.jobs() if submission and not folder.result.exists() else []
    by_work = {job.work: job for job in queued}
    stop = Stop.load(folder) if submission else None
    rows = [
        _row(run, folder, by_work.get(queue.work_key(folder, run)), submission, stop)
        for run in _runs_to_list(experiment, folder, submission)
    ]
    return Progress(
        runs=rows,
        is_on_slurm=submission is not None,
        budget_gpu_hours=submission.setup.budget.gpu_hours if submission else None,
        outlook=_outlook(rows, submission, by_work.get(queue.work_key(folder, None)), stop),
    )


def _outlook(
    rows: Sequence[RunStatus], submission: Submission | None, analysis: queue.Job | None, stop: Stop | None
) -> str:
    if stop:
        return f"The experiment has stopped. {stop.message}"
    if analysis:
        doing = "waits for the runs" if analysis.state == "PENDING" else "is running"
        return f"Its analysis job, {analysis.id}, {doing}."
    is_submitted = submission and not submission.setup.cluster.job_id
    if not is_submitted and any(row.state == "running" for row in rows):
        return "It comes when the runs of a declared look have ended."
    return "Nothing is under way that would give one. Launch again to resume."


def _runs_to_list(
    experiment: Experiment, folder: ExperimentFolder, submission: Submission | None
) -> Sequence[RunSpec]:
    """Return the runs of the first look, and any other that has a folder."""
    first = experiment.first_look()
    certain = {run.id for run in itertools.chain(*experiment.preparations(first), experiment.fewest_runs())}
    smoke_steps = submission.setup.cluster.smoke_steps if submission else 0
    planned = experiment.runs_and_preparations(smoke_steps)
    return [run for run in planned if run.id in certain or folder.run(run.id).exists()]


def _row(
    run: RunSpec,
    folder: ExperimentFolder,
    job: queue.Job | None,
    submission: Submission | None,
    stop: Stop | None,
) -> RunStatus:
    stored = folder.run(run.id)
    if not stored.exists():
        return RunStatus(run=run, state="planned")
    manifest, attempts = stored.manifest(), stored.attempts()
    tries = submission.runs.get(run.id) if submission else None
    state, note, log = str(manifest.state), manifest.error or "", ""
    if state in ENDED:
        note = ""
    elif job and job.state == "PENDING":
        waits = "" if job.reason == "None" else job.reason
        state, note = "queued", "; ".join(filter(None, [waits, note and f"last attempt: {note}"]))
    elif job or (state == "running" and _is_claimed(stored)):
        state = "running"
    elif submission and (cause := submitting.cause(run, folder, submission)):
        is_cancelled = cause.startswith(endings.CANCELLED)
        resumes = stop is None and submitting.is_due(run, folder, submission)
        state, note = "cancelled" if is_cancelled else "interrupted" if resumes else "failed", cause
        log = submitting.log_of(run, folder, submission) if state == "failed" else ""
    elif state == "running":
        state = "interrupted"
    elif state == "failed":
        log = str(stored.log(attempts[-1]))
    return RunStatus(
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
