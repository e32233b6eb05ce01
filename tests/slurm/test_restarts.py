"""When a run gets another attempt or another job, given what its earlier ones left behind."""

import dataclasses
import threading

import pytest

from twinrun.configs.cluster_schema import Budget, ClusterConfig
from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.launch.plan import phases
from twinrun.launch.plan.experiment import smoke_runs
from twinrun.launch.plan.planner import plan
from twinrun.launch.runs import folders
from twinrun.launch.slurm import submitting
from twinrun.launch.slurm.batch import job_log
from twinrun.launch.slurm.job_step import JobStep
from twinrun.launch.slurm.records import Setup, Submission, Tries, Usage
from twinrun.launch.slurm.snapshot import JobSnapshot
from twinrun.workflows.experiment import planned_launch

ENDED = "slurmstepd-n1: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 {}***\n"
STARTED = "submitit INFO - Starting with JobEnvironment(job_id=7)\n"


@pytest.fixture(scope="module")
def experiment():
    return plan(compose(["arm=gtp2"]), [])


@pytest.fixture
def after(experiment, tmp_path):
    """The first run, after failed attempts of an hour on one GPU that each left this step saved."""

    def build(saved_steps, *, has_crashed=False, gpu_hours=None):
        folder, run = experiment.folder(tmp_path), experiment.runs()[0]
        folders.create(run, stored := folder.run(run.id), {}, "")
        spent = Usage(experiment=folder.path.name, job_id="7", gpus=1, seconds=3600, saved_step=0)
        for step in saved_steps:
            usage = dataclasses.replace(spent, saved_step=step, has_crashed=has_crashed)
            usage.save(stored.usage(stored.begin_attempt()))
        stored.update(state="failed", error="its own error")
        setup = Setup(
            cluster=ClusterConfig(name="slurm", gpus_per_node=1, max_restarts=2),
            budget=Budget(gpu_hours=gpu_hours, step_seconds=36),
            workdir=str(tmp_path),
            snapshot=JobSnapshot(str(tmp_path), "0"),
        )
        folder.job_logs.mkdir(parents=True)
        tries = {run.id: Tries(earlier_attempts=0, job_ids=["7"])}
        Submission(setup=setup, launched_at="", runs=tries).save(folder)
        return JobStep(experiment, folder, setup, run, threading.Event())

    return build


@pytest.mark.parametrize(
    ("saved_steps", "options", "reason"),
    [
        ([25], {"has_crashed": True}, None),
        ([25, 50], {"has_crashed": True}, None),
        ([25, 25], {"has_crashed": True}, "it crashed twice"),
        ([25, 25], {}, None),
        ([25, 50, 75], {}, "cluster.max_restarts is 2"),
        ([0], {"gpu_hours": 2}, None),
        ([0], {"gpu_hours": 1.9}, "budget.gpu_hours is 1.9, 1 are used, and the next runs would take 1,"),
    ],
)
def test_a_requeue_needs_progress_restarts_and_budget(after, saved_steps, options, reason):
    refusal = after(saved_steps, **options).reason_not_to_resume()
    assert refusal is None if reason is None else refusal.startswith(reason)


@pytest.mark.parametrize(
    ("saved_steps", "log", "is_due", "cause"),
    [
        ([25, 50], ENDED.format("DUE TO TIME LIMIT "), True, "its job hit the time limit"),
        ([25, 25], ENDED.format("DUE TO TIME LIMIT "), False, "Raise cluster.save_minutes"),
        ([25, 25], ENDED.format("DUE TO PREEMPTION "), True, "its job was preempted"),
        ([25, 50, 75], ENDED.format("DUE TO PREEMPTION "), False, "its job was preempted"),
        ([25], ENDED.format(""), False, "its job was cancelled"),
        ([25], ENDED.format("DUE TO JOB REQUEUE "), False, "its job was cancelled"),
        ([25, 25], ENDED.format("DUE TO PREEMPTION ") + STARTED, False, "its own error"),
    ],
)
def test_only_a_job_that_the_cluster_ended_is_submitted_again(after, saved_steps, log, is_due, cause):
    step = after(saved_steps)
    job_log(step.folder, "7").write_text(STARTED + log)
    submission = Submission.load(step.folder)

    assert submitting.is_due(step.run, step.folder, submission) == is_due
    assert submitting.cause(step.run, step.folder, submission).endswith(cause)


def test_the_runs_follow_smoke_runs_that_finished_and_not_one_that_diverged(experiment, tmp_path):
    folder, smokes = experiment.folder(tmp_path), smoke_runs(experiment.arms(), 3)
    assert phases.smoke_phase(experiment.runs(), experiment, folder, 3) == smokes
    for job in smokes:
        folders.create(job, stored := folder.run(job.id), {}, "")
        stored.begin_attempt()
        stored.update(state="finished")
    assert phases.smoke_phase(experiment.runs(), experiment, folder, 3) == []

    stored.update(state="diverged")
    with pytest.raises(InputError, match="Arm gtp2 diverged in its smoke run"):
        phases.smoke_phase(experiment.runs(), experiment, folder, 3)


def test_of_the_cluster_keys_only_the_image_can_be_swept():
    images = plan(compose(["cluster=slurm", "cluster.container.image=old,new"], sweep=True), [])
    assert [arm.container.path for arm in images.arms()] == ["old", "old", "new", "new"]
    with pytest.raises(InputError, match="One cluster and one budget"):
        planned_launch(["cluster=slurm", "cluster.partition=a,b"], sweep=True)
