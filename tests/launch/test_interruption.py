"""Launches as real processes, which are killed, interrupted and run side by side."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import twinrun
from twinrun.formats.store import RunFolder

JOB = ("arm=gtp8", "steps=20", "replicates=1", "+flags.num-layers=1", "+flags.save-interval=4")
SHORT = ("arm=gtp2", "steps=4", "replicates=1", "+flags.num-layers=1")
SECONDS = 300


@pytest.fixture(scope="module")
def finished(workers, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    twinrun.run_experiment(*SHORT, f"out={out}", workers=workers)
    return out


def start(out, *overrides, stderr=subprocess.PIPE):
    command = [sys.executable, "-m", "twinrun", "launch", *overrides, f"out={out}"]
    # Tests that run in a shell's background would hand down an ignored SIGINT.
    in_foreground = ["env", "--default-signal=INT", *command]
    return subprocess.Popen(in_foreground, stdout=subprocess.DEVNULL, stderr=stderr, text=True)


def wait_until(condition):
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stop_midway(out, overrides, how):
    """Signal the launcher alone, once a run has taken six steps."""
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


@pytest.mark.slow
def test_a_killed_launch_resumes_to_the_curve_of_an_unbroken_one(launch, tmp_path):
    stop_midway(tmp_path / "out", JOB, signal.SIGKILL)
    resumed, unbroken = launch(*JOB), launch(*JOB, out=tmp_path / "unbroken")
    assert resumed.status == 0, resumed.stderr
    assert curves(resumed) == curves(unbroken)
    logs = [run.log(2).read_text() for run in resumed.runs() if len(run.attempts()) == 2]
    assert any("successfully loaded checkpoint" in log for log in logs)


@pytest.mark.parametrize(
    ("cut", "said"),
    [
        # As after a crash of the machine, which had written the checkpoint and not the last rows.
        ("metrics-001.jsonl", "had saved step 4"),
        ("checkpoints/iter_*/*.distcp", "trains again from step 0"),
        ("checkpoints/iter_*/.metadata", "trains again from step 0"),
        (None, ""),
    ],
)
def test_a_run_is_trained_again_if_a_file_was_cut_and_resumed_if_not(launch, finished, tmp_path, cut, said):
    shutil.copytree(finished, tmp_path / "out")
    unbroken = launch(*SHORT)
    expected, run = curves(unbroken), unbroken.runs()[0]
    run.update(state="running")
    if cut:
        file = next(run.path.glob(cut))
        file.write_bytes(file.read_bytes()[:-100])

    resumed = launch(*SHORT)
    assert resumed.status == 0, resumed.stderr
    assert curves(resumed) == expected
    assert said in resumed.stderr and "had saved" not in unbroken.stderr
    assert ("trains again from step 0" in resumed.stderr) == bool(cut)
    assert run.last_step(2) == (4 if cut else 0)


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_says_how_to_resume(project, tmp_path):
    status, errors = stop_midway(tmp_path / "out", (*project, "+args=[--fault,hang]"), signal.SIGINT)
    assert status == 130
    assert "Run the same command to resume" in errors and "Traceback" not in errors


@pytest.mark.slow
def test_two_launches_at_once_train_each_run_once(project, tmp_path):
    out, gate = tmp_path / "out", tmp_path / "gate"
    script = Path("train.py")
    waiting = f"import os, time\nwhile not os.path.exists({str(gate)!r}):\n    time.sleep(0.1)\n"
    script.write_text(waiting + script.read_text())
    job = (*project, "+arm.args=[--pieces,2]", "replicates=1")
    with (said := tmp_path / "stderr").open("a") as file:
        launches = [start(out, *job, stderr=file) for _ in range(2)]
    try:
        wait_until(lambda: "Another launch is training" in said.read_text())
        gate.touch()
        assert [launch.wait(SECONDS) for launch in launches] == [0, 0], said.read_text()
    finally:
        for launch in launches:
            launch.kill()
    assert [RunFolder(path).attempts() for path in out.glob("runs/[!.]*")] == [[1], [1]]
