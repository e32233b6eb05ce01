"""W&B that is logged out, down or slow costs one warning, and no run."""

import socket

import psutil
import pytest
from rich.console import Console
from sample_results import declare_experiment, finished_experiment, judged, record_attempt
from wandb_checks import have_ended, wait_for

from twinrun.cli import main
from twinrun.launch.wandb import sync
from twinrun.report.launch import print_outcome
from twinrun.workflows.publish import publish


def launch_and_expect_one_warning(out, capsys):
    """Two phases and the verdict, as a launch has them."""
    experiment, folder = declare_experiment(out, mode="online")
    before = set(psutil.Process().children(recursive=True))
    for phase in (experiment.runs()[:2], experiment.runs()[2:]):
        with sync.syncing(experiment, folder, phase):
            for spec in phase:
                record_attempt(experiment, folder, spec)
    result = judged(experiment, folder)
    print_outcome(Console(), result, folder.result, lambda: publish(folder, result))
    printed, warned = capsys.readouterr()
    assert "before: worse" in printed and "W&B:" not in printed
    [warning] = warned.splitlines()
    assert warning.startswith("warning: W&B") and warning.endswith(f"twinrun sync {folder.path}")
    assert have_ended(set(psutil.Process().children(recursive=True)) - before)
    return warning, folder


def test_logged_out(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("WANDB_API_KEY")
    warning, _ = launch_and_expect_one_warning(tmp_path / "out", capsys)
    assert "API key" in warning


@pytest.mark.slow
@pytest.mark.parametrize("refusal", ["refuse_login", "refuse_rows"])
def test_refused_and_synced_later(refusal, server, tmp_path, capsys):
    setattr(server, refusal, True)
    _, folder = launch_and_expect_one_warning(tmp_path / "out", capsys)
    setattr(server, refusal, False)
    assert main(["sync", str(folder.path)]) == 0
    assert sorted(len(run.history) for run in server.runs.values()) == [20, 20, 20, 20, 21]


@pytest.mark.slow
def test_down(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sync, "AFTER_TRAINING_SECONDS", 8)
    # Bound but not listening: the port is ours, and it refuses every connection.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        launch_and_expect_one_warning(tmp_path / "out", capsys)


@pytest.mark.slow
def test_a_server_that_stops_answering_in_mid_run(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sync, "AFTER_TRAINING_SECONDS", 2)
    experiment, folder = declare_experiment(tmp_path / "out", mode="online")
    spec, before = experiment.runs()[0], set(psutil.Process().children(recursive=True))
    with sync.syncing(experiment, folder, [spec]):
        record_attempt(experiment, folder, spec, last=5)
        wait_for(lambda: server.runs)
        server.answering.clear()
        started = set(psutil.Process().children(recursive=True)) - before
        record_attempt(experiment, folder, spec, first=6)
    assert capsys.readouterr().err.count("warning: W&B is not up to date: it was not done 2 s after") == 1
    assert len(started) >= 2
    wait_for(lambda: have_ended(started), 20)


@pytest.mark.slow
def test_sync_that_fails_is_one_error(server, tmp_path, capsys):
    server.refuse_login = True
    finished_experiment(tmp_path / "out")
    assert main(["sync", str(tmp_path / "out")]) == 2
    [error] = capsys.readouterr().err.splitlines()
    assert error.startswith("error: W&B did not take the experiment")
