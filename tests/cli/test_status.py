"""`twinrun status` and `cancel` on run folders alone. tests/slurm has them against a real controller."""

import re
import shutil
from pathlib import Path

import pytest

from twinrun.cli import main
from twinrun.configs.compose import compose
from twinrun.formats.store import ExperimentFolder, RunFolder
from twinrun.launch.plan.planner import plan
from twinrun.launch.runs import folders
from twinrun.launch.slurm.records import ArmSettings, Stop, Submission, Usage

FROZEN = Path(__file__).parents[1] / "frozen/v1"
VERDICTS = re.compile(r"\b(worse|better|equivalent|identical|inconclusive)\b")


@pytest.fixture(scope="module")
def experiment():
    return plan(compose(["arm=gtp2", "steps=10", "replicates=2", "max_replicates=3"]), [])


@pytest.fixture
def folder(experiment, tmp_path):
    folder = experiment.folder(tmp_path)
    experiment.declare(folder, anew=True)
    return folder


@pytest.fixture
def record(experiment, folder):
    def write(name, losses, **changes):
        (run,) = (run for run in experiment.runs() if run.name == name)
        folders.create(run, stored := folder.run(run.id), {}, "")
        with stored.recorder(stored.begin_attempt()) as append:
            for step, loss in enumerate(losses, 1):
                append({"step": step, "loss": loss})
        stored.update(**changes)
        return stored

    return write


@pytest.fixture
def status(folder, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")

    def run():
        assert main(["status", str(folder.out)]) == 0
        return capsys.readouterr().out

    return run


def test_each_run_has_its_state_its_step_and_the_cause_of_its_failure(record, status):
    record("tp1-0", [2] * 10, state="finished")
    failed = record("gtp2-0", [2] * 3, state="failed", error="OutOfMemoryError: [red]\x1b[2J")
    with record("tp1-1", [2] * 5).claim():
        printed = status()

    rows = re.findall(r"^(\S+) +\w{16} +(\w+) +(\d+/10)", printed, re.MULTILINE)
    assert rows == [
        ("tp1-0", "finished", "10/10"),
        ("gtp2-0", "failed", "3/10"),
        ("tp1-1", "running", "5/10"),
        ("gtp2-1", "planned", "0/10"),
    ]
    assert r"failed: OutOfMemoryError: [red]\x1b[2J" in printed
    assert f"Its log is {failed.log(1)}" in printed
    assert "Launch again" not in printed


def test_a_run_whose_launch_died_is_not_called_running(record, status):
    record("tp1-0", [2] * 5)
    printed = status()
    assert "Runs: 1 interrupted, 3 planned." in printed
    assert "Launch again to resume" in printed


def test_before_a_look_there_is_a_provisional_delta_of_whole_pairs_and_no_verdict(record, status):
    record("tp1-0", [9, 9, 9, 2, 2, 2, 2, 2])
    assert "no provisional delta before both runs" in status()

    record("gtp2-0", [1, 1, 1, 2.2, 2.2, 2.2])
    record("tp1-1", [7] * 10)
    printed = status()
    assert "provisional delta +10.0 % over steps 4 to 6, from 1 of 2 runs an arm" in printed
    assert "No verdict yet" in printed
    assert not VERDICTS.search(printed)


def test_a_diverged_run_leaves_no_provisional_delta(record, status):
    record("tp1-0", [2, 2, 2])
    record("gtp2-0", [2, 2, float("nan")], state="diverged")
    assert "no provisional delta, since a run has diverged" in status()


def test_cancel_refuses_a_local_experiment(folder, capsys):
    assert main(["cancel", str(folder.path)]) == 2
    assert "was not launched on SLURM" in capsys.readouterr().err
    assert not folder.stop.exists()


def test_the_frozen_records_of_a_slurm_launch_still_open(tmp_path):
    folder, run = ExperimentFolder(tmp_path), RunFolder(tmp_path)
    shutil.copytree(FROZEN / "slurm", tmp_path / "slurm")
    shutil.copy(FROZEN / "slurm/attempt-001.usage.json", run.usage(1))
    run.log(1).touch()

    submission = Submission.load(folder)
    assert (submission.setup.cluster.nodes, submission.setup.budget.gpu_hours) == (2, 100)
    assert [tries.job_ids for tries in submission.runs.values()] == [["5"], ["6"]]
    assert Stop.load(folder).error().exit_status == 3
    assert [(usage.gpus, usage.saved_step, usage.has_crashed) for usage in Usage.of(run)] == [(2, 4, True)]
    assert ArmSettings.load(folder).arms.keys() == submission.runs.keys()
