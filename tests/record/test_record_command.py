"""`twinrun record` around real commands."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from wandb_checks import have_ended, wait_for

from twinrun.cli import main
from twinrun.processes.recording import recording_variables
from twinrun.workflows.diff_records import diff_records

JOB = Path(__file__).parents[1] / "recorded_job.py"
WITNESS = Path(recording_variables(Path(), 1)[1]).with_name("witness")


@pytest.fixture
def record(tmp_path, capfd):
    def run(*words):
        status = main(["record", "--out", str(tmp_path / "my recording"), *map(str, words)])
        return status, *capfd.readouterr()

    return run


def python(code):
    return "--", sys.executable, "-c", code


def test_a_script_runs_unchanged_without_twinrun_or_numpy(record, job, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(twinrun=None, numpy=None)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    status, stdout, stderr = record("--steps", 9, "--", sys.executable, JOB)
    assert (status, stdout.split()) == (0, job("", steps=None).losses)
    assert "Recorded 4 steps of 22 tensors on 1 rank" in stderr
    assert "ended before step 9" in stderr
    out = tmp_path / "my recording"
    assert sorted(path.name for path in out.iterdir()) == [
        "facts-000000-1.jsonl",
        "rank-000000.f32",
        "rank-000000.jsonl",
    ]
    assert diff_records(job("").folder, out).findings == []
    assert "already holds a recording" in record(*python("pass"))[2]


@pytest.mark.slow
def test_the_ranks_of_torchrun_are_recorded(record, job, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    status, _, stderr = record(
        "--timeout", 200, "--", *torchrun, "--nproc-per-node=2", JOB, "fsdp2", "faster"
    )
    assert (status, "on 2 ranks" in stderr) == (0, True)
    assert diff_records(job("").folder, tmp_path / "my recording").stage == "update"


def test_every_hidden_sitecustomize_runs_once_and_torch_is_not_imported(record, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    monkeypatch.setenv("PYTHONPATH", f"{WITNESS}{os.pathsep}{tmp_path}")
    _, stdout, _ = record(
        *python("import sys; print('twinrun_bridge' in sys.modules, 'torch' in sys.modules)")
    )
    assert stdout.split() == ["mine", "True", "False"]


@pytest.mark.parametrize(
    ("flags", "ending", "status", "message"),
    [
        ((), "raise SystemExit(7)", 3, "failed with status 7"),
        ((), "os.kill(os.getpid(), 9)", 3, "killed by signal 9"),
        (("--timeout", 2), "time.sleep(60)", 3, "had not ended after 2 s"),
        ((), "pass", 2, "never stepped an optimizer"),
    ],
)
def test_a_command_that_leaves_no_recording_is_named_with_its_log(
    record, monkeypatch, flags, ending, status, message
):
    monkeypatch.setenv("MY_API_KEY", "very-secret-value")
    answer = record(*flags, *python(f"import os, time; print('got', os.environ['MY_API_KEY']); {ending}"))
    assert (answer[0], message in answer[2]) == (status, True)
    log = Path(answer[2].partition("Its log: ")[2].strip()).read_text()
    assert log.startswith("got ")
    assert "very-secret-value" not in log


def test_a_signal_reaches_the_command(record):
    code = "import os, time; time.sleep(0.5); os.kill(os.getppid(), 10); time.sleep(60)"
    assert "killed by signal 10" in record(*python(code))[2]


def test_arguments_stay_text(record):
    words = ["$HOME; echo no", "--out", "--", "*"]
    assert record(*python("import sys; print(sys.argv[1:])"), *words)[1].strip() == str(words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "after `--`"),
        (("--", "no-such-program"), "cannot be run"),
        (("--steps", 0, "--", "true"), "above 0"),
    ],
)
def test_wrong_arguments_are_refused(record, words, message):
    status, _, stderr = record(*words)
    assert (status, message in stderr) == (2, True)


def test_the_job_ends_when_record_is_killed(tmp_path):
    job = "--", "sh", "-c", f"sleep 100 & touch {tmp_path}/started; wait"
    with subprocess.Popen(
        [sys.executable, "-m", "twinrun", "record", "--out", tmp_path / "out", *job]
    ) as ours:
        try:
            wait_for((tmp_path / "started").exists)
            # The shell, its child and the guard.
            wait_for(lambda: len(psutil.Process(ours.pid).children(recursive=True)) >= 3)
            started = psutil.Process(ours.pid).children(recursive=True)
        finally:
            ours.kill()
    wait_for(lambda: have_ended(started), 60)
