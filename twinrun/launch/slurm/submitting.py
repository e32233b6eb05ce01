"""Submit the jobs that can start now, and an analysis job behind them. The caller holds the lock."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from twinrun.errors import InputError, RunFailedError
from twinrun.formats.spec import RunSpec, Settings
from twinrun.formats.store import ExperimentFolder, RunFolder
from twinrun.formats.stored_files import log_tail
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.runs import folders
from twinrun.launch.slurm import endings, queue
from twinrun.launch.slurm.batch import BatchJob, job_log
from twinrun.launch.slurm.records import ArmSettings, Setup, Submission, Tries, Usage
from twinrun.launch.slurm.shape import shape_of
from twinrun.launch.slurm.supervisor import supervise
from twinrun.secrets import scrub


def begin(
    experiment: Experiment,
    folder: ExperimentFolder,
    setup: Setup,
    settings: Mapping[str, Settings],
    queued: Sequence[queue.Job],
) -> None:
    """Store what the jobs of a new launch need. It takes over the jobs that are still in the queue."""
    earlier = Submission.load(folder).runs if folder.submission.exists() else {}
    alive = {job.id for job in queued if job.state != "COMPLETING"}
    kept = {run_id: tries for run_id, tries in earlier.items() if alive.intersection(tries.job_ids[-1:])}
    folder.job_logs.mkdir(parents=True, exist_ok=True)
    ArmSettings({runs[0].id: settings[runs[0].id] for runs in experiment.replicate_sets()}).save(folder)
    Submission(setup=setup, launched_at=experiment.launched_at, runs=kept).save(folder)
    folder.stop.unlink(missing_ok=True)


def prepare(
    runs: Sequence[RunSpec], experiment: Experiment, folder: ExperimentFolder, submission: Submission
) -> None:
    """Give each run its folder, and note how many attempts it had before this launch."""
    arms = ArmSettings.load(folder).arms
    settings = {
        run.id: {**arms[arm[0].id], **run.seed_setting} for arm in experiment.replicate_sets() for run in arm
    }
    for run in runs:
        stored = folder.run(run.id)
        if not stored.exists():
            with stored.claim():
                folders.create(run, stored, settings.get(run.id, {}), experiment.launched_at)
        tries = submission.open_tries(run, stored) or Tries(earlier_attempts=len(stored.attempts()))
        submission.runs[run.id] = dataclasses.replace(tries, pause_at=run.pause_at)


def submit(
    needed: Sequence[RunSpec],
    experiment: Experiment,
    folder: ExperimentFolder,
    carry_on: Callable[[str], None],
) -> tuple[int, int]:
    """Submit the jobs that are due. Return their number, and that of needed jobs already queued.

    Raises:
        TwinrunError: SLURM refused a job, and none was left queued; or all that is needed has failed.
    """
    submission, queued = Submission.load(folder), queue.jobs()
    by_work = {job.work: job for job in queued}
    awaited = {run.id: by_work[key] for run in needed if (key := queue.work_key(folder, run)) in by_work}
    due = [run for run in needed if run.id not in awaited and is_due(run, folder, submission)]
    # One that ended since the caller looked is for the next analysis job to find.
    if not due and not awaited and not any(folders.has_arrived(run, folder.run(run.id)) for run in needed):
        raise _failure(needed, folder, submission)
    prepare(due, experiment, folder, submission)

    ours = [job for job in queued if job.owner == queue.owner_key(folder)]
    analyses = [job.id for job in ours if job.work == queue.work_key(folder, None) and job.state == "PENDING"]
    setup, held = submission.setup, list[str]()
    ahead = [job.id for job in awaited.values()]
    at_once = runs_at_once(needed, setup)
    try:
        for run in due:
            batch = BatchJob(
                run, folder, setup, after=_jobs_to_wait_for([*ahead, *held], len(ahead), at_once)
            )
            held.append(batch.hold(supervise, str(folder.path), run.to_json(), dataclasses.asdict(setup)))
            submission.runs[run.id].job_ids.append(held[-1])
        held.append(BatchJob(None, folder, setup, after=[*ahead, *held]).hold(carry_on, str(folder.path)))
        submission.analysis_job_id = held[-1]
        submission.save(folder)
        queue.cancel(analyses)
        # A launch that was killed here left its jobs held.
        left = [job.id for job in awaited.values() if job.reason == "JobHeldUser"]
        queue.release([*left, *held])
    except BaseException:
        queue.cancel(held)
        raise
    return len(due), len(awaited)


def runs_at_once(runs: Sequence[RunSpec], setup: Setup) -> int:
    """Count the runs that may train at the same time under `budget.max_nodes`."""
    if setup.budget.max_nodes is None:
        return len(runs)
    return setup.budget.max_nodes // max(shape_of(run, setup.cluster).nodes for run in runs)


def cause(run: RunSpec, folder: ExperimentFolder, submission: Submission) -> str | None:
    """Explain why a run is unfinished although its job has left the queue."""
    stored = folder.run(run.id)
    if (tries := submission.open_tries(run, stored)) is None or not tries.job_ids:
        return None
    log, manifest = job_log(folder, tries.job_ids[-1]), stored.manifest()
    if not log.exists():
        return f"{endings.CANCELLED} in the queue, or could not write to {log.parent}"
    if ending := endings.why_job_ended(log):
        advice = " before another checkpoint. Raise cluster.save_minutes" if _is_stuck(ending, stored) else ""
        return f"{ending}{advice}"
    if len(stored.attempts()) == tries.earlier_attempts:
        last_line = log_tail(log).strip().rpartition("\n")[2]
        return f"its job ended before the ranks started: {scrub(last_line)}"
    return manifest.error or "its job was killed"


def log_of(run: RunSpec, folder: ExperimentFolder, submission: Submission) -> str:
    stored, tries = folder.run(run.id), submission.runs[run.id]
    has_started = len(stored.attempts()) > tries.earlier_attempts
    return str(stored.log(stored.attempts()[-1]) if has_started else job_log(folder, tries.job_ids[-1]))


def _jobs_to_wait_for(earlier: Sequence[str], taken_over: int, at_once: int) -> Sequence[str]:
    """Return the jobs whose nodes the next job takes: the one `at_once` places before it."""
    place = len(earlier) - at_once
    # Jobs that were in the queue already may end in any order.
    return () if place < 0 else earlier[:taken_over] if place < taken_over else [earlier[place]]


def is_due(run: RunSpec, folder: ExperimentFolder, submission: Submission) -> bool:
    """Tell whether a run needs a job: it has had none, or the cluster ended it without a requeue."""
    stored = folder.run(run.id)
    if folders.has_arrived(run, stored):
        return False
    if (tries := submission.open_tries(run, stored)) is None or not tries.job_ids:
        return True
    ending = endings.why_job_ended(job_log(folder, tries.job_ids[-1]))
    if _is_stuck(ending, stored) and submission.restarts(run, stored):
        return False
    was_cut_off = ending != endings.CANCELLED if ending else stored.manifest().state == "running"
    return was_cut_off and submission.restarts(run, stored) < submission.setup.cluster.max_restarts


def _is_stuck(ending: str | None, stored: RunFolder) -> bool:
    """Tell whether a resumed run spent a whole time limit without saving."""
    saved = [usage.saved_step for usage in Usage.of(stored)[-2:]]
    return ending == endings.TIMED_OUT and len(saved) == 2 and saved[0] == saved[1]


def _failure(failed: Sequence[RunSpec], folder: ExperimentFolder, submission: Submission) -> Exception:
    lines = [
        f"{folders.failure_of(run)}: {cause(run, folder, submission)}\n"
        f"Its log is {log_of(run, folder, submission)}"
        for run in failed
    ]
    if all(
        run.purpose not in ("train", "record") and folder.run(run.id).manifest().state == "failed"
        for run in failed
    ):
        return InputError("\n".join(lines))
    return RunFailedError("\n".join([*lines, folders.HOW_TO_RESUME]))
