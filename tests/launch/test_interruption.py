"""Launches as real processes, which are killed, interrupted and run side by side."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from twinrun.formats.store import RunFolder

JOB = ("arm=gtp8", "steps=30", "replicates=1", "+flags.num-layers=1", "+flags.save-interval=4")
SECONDS = 300


def start(out, *overrides):
    command = [sys.executable, "-m", "twinrun", "launch", *overrides, f"out={out}"]
    # Tests that run in a shell's background would hand down an ignored SIGINT.
    in_foreground = ["env", "--default-signal=INT", *command]
    return subprocess.Popen(in_foreground, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_until(condition):
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stop_midway(out, overrides, how):
    """Signal the launcher alone, once a run has a checkpoint and steps past it."""
    with start(out, *overrides) as process:
        try:
            wait_until(lambda: any(RunFolder(path).last_step() >= 6 for path in out.glob("runs/[!.]*")))
            family = psutil.Process(process.pid).children(recursive=True)
            os.kill(process.pid, how)
            _, errors = process.communicate(timeout=SECONDS)
        finally:
            process.kill()
    assert family
    wait_until(lambda: not any(map(is_alive, family)))
    return process.returncode, errors


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def curves(ran):
    keys = ("step", "loss", "grad_norm", "param_norm")
    return [[[row[key] for key in keys] for row in run.metrics()] for run in ran.runs()]


@pytest.mark.parametrize(
    "more", [(), pytest.param(("arm=gtp2", "ranks=real"), marks=pytest.mark.slow)], ids=["emulated", "real"]
)
def test_a_killed_launch_resumes_to_the_curve_of_an_unbroken_one(launch, tmp_path, more):
    stop_midway(tmp_path / "out", JOB + more, signal.SIGKILL)
    resumed, unbroken = launch(*JOB, *more), launch(*JOB, *more, out=tmp_path / "unbroken")
    assert resumed.status == 0, resumed.stderr
    assert curves(resumed) == curves(unbroken)
    logs = [run.log(2).read_text() for run in resumed.runs() if len(run.attempts()) == 2]
    assert any("successfully loaded checkpoint" in log for log in logs)


def test_a_checkpoint_that_is_ahead_of_the_record_leaves_no_hole_in_the_curve(launch):
    job = ("arm=gtp2", "steps=4", "replicates=1", "+flags.num-layers=1")
    unbroken = launch(*job)
    expected, run = curves(unbroken), unbroken.runs()[0]
    # As after a crash of the machine, which had written the checkpoint and not the last rows.
    run.update(state="running")
    metrics = run.path / "metrics-001.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-5])

    resumed = launch(*job)
    assert "had saved step 4" in resumed.stderr and "trains again from step 0" in resumed.stderr
    assert curves(resumed) == expected
    assert "had saved" not in unbroken.stderr


@pytest.mark.parametrize(
    "cut", ["*.distcp", *(pytest.param(each, marks=pytest.mark.slow) for each in (".metadata", None))]
)
def test_a_truncated_checkpoint_is_trained_again_and_a_whole_one_is_resumed(launch, cut):
    job = ("arm=gtp2", "steps=4", "replicates=1", "+flags.num-layers=1")
    unbroken = launch(*job)
    expected, run = curves(unbroken), unbroken.runs()[0]
    run.update(state="running")
    if cut:
        file = next(run.checkpoints.glob(f"iter_*/{cut}"))
        file.write_bytes(file.read_bytes()[:-100])

    resumed = launch(*job)
    assert resumed.status == 0, resumed.stderr
    assert curves(resumed) == expected
    assert ("trains again from step 0" in resumed.stderr) == bool(cut)
    assert run.last_step(2) == (4 if cut else 0)


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_says_how_to_resume(tmp_path):
    status, errors = stop_midway(tmp_path / "out", JOB, signal.SIGINT)
    assert status == 130
    assert "Run the same command to resume" in errors and "Traceback" not in errors


@pytest.mark.slow
def test_two_launches_at_once_train_each_run_once(tmp_path):
    with start(tmp_path, *JOB) as first, start(tmp_path, *JOB) as second:
        try:
            errors = [process.communicate(timeout=SECONDS)[1] for process in (first, second)]
        finally:
            first.kill(), second.kill()
    assert (first.returncode, second.returncode) == (0, 0), errors
    assert [RunFolder(path).attempts() for path in tmp_path.glob("runs/[!.]*")] == [[1], [1]]
