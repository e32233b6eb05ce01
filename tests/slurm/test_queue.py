"""Submitting, listing and cancelling, with jobs that stay in a real controller's queue."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from private_slurm import NEVER_STARTS, ON_SLURM, PATIENCE_SECONDS, SMALL, until

pytestmark = pytest.mark.slurm

QUEUED = (*SMALL[:-1], *ON_SLURM, NEVER_STARTS)


def names(slurm):
    """What the queue's jobs train, in the order of their submission."""
    return [name.partition(".")[0] for name in slurm("squeue", "-h", "--sort=i", "--format=%j").splitlines()]


@pytest.fixture
def put_before(slurm, tmp_path, monkeypatch):
    """Have a shell line run before each call of one of SLURM's commands."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    def put(command, line):
        real = shlex.quote(str(slurm.folder / "bin" / command))
        (tmp_path / "bin" / command).write_text(f'#!/bin/bash\n{line}\nexec {real} "$@"\n')
        (tmp_path / "bin" / command).chmod(0o755)

    return put


def test_two_launches_at_once_submit_each_run_once_and_cancel_spares_a_foreign_job(slurm, project, twinrun):
    arms = (*project, "baseline.name=old", "arm.name=new", "+arm.args=[--pieces,2]", "replicates=2")
    command = [sys.executable, "-m", "twinrun", "launch", *arms, *ON_SLURM, NEVER_STARTS]
    env = {**os.environ, "WANDB_API_KEY": "a-key-that-must-stay-in-the-environment"}
    launches = [subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    said = [launch.communicate(timeout=PATIENCE_SECONDS)[1] for launch in launches]

    assert [launch.returncode for launch in launches] == [0, 0], said
    assert sorted(re.findall(r"(\d+) jobs submitted", "".join(said))) == ["0", "4"]
    assert names(slurm) == ["old-0", "new-0", "old-1", "new-1", "analysis"]
    stored = [
        path for path in Path().glob("outputs/**/*") if path.is_file() and "snapshots" not in path.parts
    ]
    assert not [path for path in stored if env["WANDB_API_KEY"].encode() in path.read_bytes()]

    foreign = slurm("sbatch", "--parsable", "--job-name=old-0", "--wrap=sleep 600").strip()
    assert "Cancelled 5 jobs" in twinrun("cancel")
    assert list(slurm.queue()) == [foreign]
    assert "Runs: 4 cancelled." in twinrun("status")


def test_experiments_share_a_queued_baseline_and_cancel_only_their_own_jobs(slurm, launch, twinrun):
    first = launch(*QUEUED, "arm=gtp2", "replicates=1")
    assert launch(*QUEUED, "arm=gtp4", "replicates=1").status == 0
    assert names(slurm) == ["tp1-0", "gtp2-0", "analysis", "gtp4-0", "analysis"]

    refused = launch(*QUEUED, "arm=gtp4", "replicates=1", "fresh=true")
    assert refused.status == 2
    assert "are in the queue" in refused.stderr

    twinrun("cancel", *first.out.glob("experiments/gtp4-*"))
    assert names(slurm) == ["tp1-0", "gtp2-0", "analysis"]
    assert launch(*QUEUED, "arm=gtp4", "replicates=1").status == 0
    assert names(slurm) == ["tp1-0", "gtp2-0", "analysis", "gtp4-0", "analysis"]


def test_status_asks_slurm_once_without_accounting(slurm, launch, twinrun, put_before, tmp_path, monkeypatch):
    assert "accounting_storage/none" in slurm("scontrol", "show", "config")
    launched = launch(*QUEUED, "arm=gtp2", "replicates=15")
    slurm("scancel", min(slurm.queue(), key=int))
    until(lambda: slurm("squeue", "-h", "--format=%r").count("BeginTime") == 29, "the scheduler's first pass")
    for client in (slurm.folder / "bin").iterdir():
        put_before(client.name, f"echo {client.name} >>{tmp_path}/calls")
    monkeypatch.setenv("SQUEUE_STATES", "RUNNING")

    status = twinrun("status", launched.out)

    monkeypatch.delenv("SQUEUE_STATES")
    assert (tmp_path / "calls").read_text() == "squeue\n"
    assert "Runs: 1 cancelled, 29 queued." in status
    assert status.count("queued (BeginTime)") == 29
    assert "waits for the runs" in status


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "cluster.partition='no $(touch hacked) such'",
            "invalid partition specified: no $(touch hacked) such",
        ),
        ("+cluster.sbatch.mem=9T", "Requested node configuration is not available"),
        ("+cluster.sbatch.no-such-flag=1", "unrecognized option"),
        ("+cluster.analysis_sbatch.partition=nowhere", "That was the analysis job"),
    ],
)
def test_a_refusal_is_slurms_own_and_leaves_nothing(slurm, launch, tmp_path, setting, message):
    launched = launch(*QUEUED, "arm=gtp2", setting)

    assert launched.status == 2
    assert message in launched.stderr
    assert slurm.queue() == {}
    assert list(tmp_path.iterdir()) == []


def test_a_refusal_halfway_takes_back_the_jobs_before_it(slurm, launch, put_before):
    # As a limit on a user's jobs would: SLURM itself refuses the third.
    put_before("sbatch", '[[ $(squeue -h | wc -l) -lt 2 ]] || set -- --partition=full "$@"')
    launched = launch(*SMALL[:-1], *ON_SLURM, "arm=gtp2", "replicates=2")

    assert launched.status == 2
    assert "invalid partition specified: full" in launched.stderr
    assert slurm.queue() == {}
    assert [run.attempts() for run in launched.runs()] == [[]] * 4


def test_a_command_that_waits_in_the_queue_runs_its_code_as_it_was_submitted(slurm, project, launch):
    words = *project, *ON_SLURM, "replicates=1", "+arm.args=[--pieces,1]"
    assert (submitted := launch(*words, NEVER_STARTS)).status == 0, submitted.stderr
    script = Path("train.py").read_text()
    Path("train.py").write_text("an edit")
    for job in slurm.queue():
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    slurm.drain()
    assert submitted.comparison["delta_pct"] == 0
    Path("train.py").write_text(script)
    assert launch(*words, "wait=true").status == 0
    assert [run.attempts() for run in submitted.runs()] == [[1], [1]]
