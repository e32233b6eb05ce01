"""Runs that the cluster interrupts end with the curves of unbroken ones."""

import contextlib
import shutil
import subprocess
import time
from importlib.resources import files
from pathlib import Path

import pytest
from private_slurm import ON_SLURM, SMALL, curves, until

from twinrun.launch.slurm.records import Usage

pytestmark = pytest.mark.slurm

TWO_NODES = (*ON_SLURM, "cluster.nodes=2")
STOPS_AFTER_A_MINUTE = ("cluster.time_minutes=10", "cluster.save_minutes=9")
TWELVE_STEPS = (*SMALL, "arm=gtp2", "ranks=real", "steps=12", "+flags.save-interval=4")


class Gates:
    """See gates/sitecustomize.py."""

    def __init__(self, folder):
        self.folder = folder

    def close(self, *names):
        for name in names:
            (self.folder / name).touch()

    def open(self, name):
        (self.folder / name).unlink()

    def await_ranks(self, name):
        """The pids of both ranks, once they wait there."""
        marks = [self.folder / f"{name}.{rank}" for rank in (0, 1)]
        until(lambda: all(mark.exists() and mark.read_text() for mark in marks), f"the ranks at {name}")
        return [int(mark.read_text()) for mark in marks]

    def open_after_a_minute(self, name):
        """The ranks' clocks started before they came to the gate."""
        self.await_ranks(name)
        came = (self.folder / f"{name}.0").stat().st_mtime
        until(lambda: time.time() > came + 61, "a minute to pass")
        self.open(name)


@pytest.fixture
def gates(tmp_path, monkeypatch):
    monkeypatch.setenv("GATES", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "gates"), prepend=":")
    return Gates(tmp_path)


def steps_of_attempts(run):
    return [run.last_step(attempt) for attempt in run.attempts()]


def test_the_built_in_trainer_survives_a_kill_a_requeue_and_a_time_limit(
    slurm, launch, gates, twinrun, tmp_path
):
    unbroken = launch(*TWELVE_STEPS, out=tmp_path / "local")
    gates.close("tp1-7", "tp1-11", "gtp2-6")
    launched = launch(*TWELVE_STEPS, *TWO_NODES, *STOPS_AFTER_A_MINUTE)
    assert launched.status == 0, launched.stderr
    (baseline,), (candidate,) = launched.runs("tp1"), launched.runs("gtp2")

    victim = gates.await_ranks("tp1-7")[1]
    gates.await_ranks("gtp2-6")
    status = twinrun("status", launched.out)
    assert "Runs: 2 running." in status
    assert "provisional delta" in status
    assert "over steps 3 to 5" in status
    slurm("kill", "-KILL", victim)
    until(lambda: Usage.of(baseline)[0].has_crashed, "the crash to be noted")
    gates.open("tp1-7")

    gates.await_ranks("tp1-11")
    slurm("scontrol", "requeue", Usage.of(baseline)[-1].job_id)
    until(lambda: len(baseline.attempts()) > 2, "the requeued job to start")
    gates.open("tp1-11")

    gates.open_after_a_minute("gtp2-6")
    slurm.drain()

    assert curves(launched) == curves(unbroken)
    assert [step for step, _ in curves(launched)[baseline.path.name]] == list(range(1, 13))
    assert steps_of_attempts(baseline) == [6, 10, 12]
    assert steps_of_attempts(candidate) == [6, 12]
    assert [slurm.job(Usage.of(run)[0].job_id)["Restarts"] for run in (baseline, candidate)] == ["2", "1"]
    assert launched.comparison["delta_pct"] == unbroken.comparison["delta_pct"]


def test_a_script_survives_the_time_limit_with_and_without_time_to_save(slurm, launch, gates, tmp_path):
    script = Path(shutil.copy(str(files("twinrun") / "harness/megatron/scripts/pretrain_gpt.py"), tmp_path))
    mock_data = ("+flags.mock-data=true", "+flags.tokenizer-type=NullTokenizer", "+flags.vocab-size=256")
    arms = (*TWELVE_STEPS, "trainer=megatron", f"trainer.script={script}", *mock_data)
    unbroken = launch(*arms, out=tmp_path / "local")
    # test_one_command.py has SLURM make the shared init and the data's index.
    for folder in ("preparations", "data-cache"):
        shutil.copytree(unbroken.out / folder, tmp_path / "out" / folder)
    gates.close("tp1-7", "gtp2-6")
    launched = launch(*arms, *TWO_NODES, *STOPS_AFTER_A_MINUTE)
    assert launched.status == 0, launched.stderr
    script.write_text("raise SystemExit('edited while its jobs were queued')")

    gates.await_ranks("tp1-7")
    (baseline,), (candidate,) = launched.runs("tp1"), launched.runs("gtp2")
    first_job = Usage.of(baseline)[0].job_id
    slurm("scontrol", "update", f"JobId={first_job}", "EndTime=now+1")
    until(lambda: slurm.job(first_job)["JobState"] == "TIMEOUT", "SLURM to end the job")
    gates.open("tp1-7")
    gates.open_after_a_minute("gtp2-6")
    slurm.drain()

    assert curves(launched) == curves(unbroken)
    assert [step for step, _ in curves(launched)[baseline.path.name]] == list(range(1, 13))
    assert steps_of_attempts(baseline) == steps_of_attempts(candidate) == [6, 12]
    assert Usage.of(baseline)[1].job_id != first_job
    assert slurm.job(Usage.of(candidate)[0].job_id)["Restarts"] == "1"
    assert launched.comparison["delta_pct"] == unbroken.comparison["delta_pct"]


def test_a_run_survives_a_lost_node_and_preemption(slurm, launch, gates, tmp_path):
    unbroken = launch(*TWELVE_STEPS, out=tmp_path / "local")
    (baseline,) = unbroken.runs("tp1")
    shutil.copytree(baseline.path, tmp_path / "out/runs" / baseline.path.name)
    gates.close("gtp2-6", "gtp2-10")
    launched = launch(*TWELVE_STEPS, *TWO_NODES)
    (candidate,) = launched.runs("gtp2")

    gates.await_ranks("gtp2-6")
    slurm("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    # SLURM refuses this if the node has registered again by itself, which does as well.
    with contextlib.suppress(subprocess.CalledProcessError):
        slurm("scontrol", "update", "NodeName=n2", "State=RESUME")
    until(lambda: len(candidate.attempts()) > 1, "the requeued job to start")
    gates.open("gtp2-6")

    gates.await_ranks("gtp2-10")
    first_job = Usage.of(candidate)[0].job_id
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--ntasks=2", "--cpus-per-task=4", "--wrap=true")
    until(lambda: slurm.job(first_job)["JobState"] == "PREEMPTED", "the job to be preempted")
    gates.open("gtp2-10")
    slurm.drain()

    assert curves(launched) == curves(unbroken)
    assert steps_of_attempts(candidate) == [5, 9, 12]
    assert launched.comparison["delta_pct"] == unbroken.comparison["delta_pct"]


def test_a_run_is_not_resumed_beyond_its_bound_or_after_scancel(slurm, launch, gates, twinrun):
    gates.close("tp1-7", "gtp2-6")
    launched = launch(*TWELVE_STEPS, *TWO_NODES, "cluster.max_restarts=0")
    (baseline,), (candidate,) = launched.runs("tp1"), launched.runs("gtp2")

    slurm("kill", "-KILL", gates.await_ranks("tp1-7")[1])
    gates.await_ranks("gtp2-6")
    slurm("scancel", Usage.of(candidate)[0].job_id)
    slurm.drain()

    assert baseline.attempts() == candidate.attempts() == [1]
    status = twinrun("status", launched.out)
    assert "Runs: 1 failed, 1 cancelled." in status
    assert "rank 1 on n2 ended: Killed. Not resumed: cluster.max_restarts is 0" in status
    assert "The experiment has stopped." in status
