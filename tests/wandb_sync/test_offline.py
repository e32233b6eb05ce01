import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from sample_results import declare_experiment, finished_experiment, judged, loss_of, record_attempt
from wandb_checks import have_ended, offline_history, offline_records, wait_for

from twinrun.launch.wandb.outbox import Outbox, group_name, run_name
from twinrun.launch.wandb.sync import syncing
from twinrun.workflows.publish import publish

FROZEN = Path(__file__).parents[1] / "frozen" / "v1" / "wandb-receipt.json"
LAUNCH = """
import sys, time
from pathlib import Path
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.wandb.sync import syncing
from twinrun.formats.store import ExperimentFolder

folder = ExperimentFolder(Path(sys.argv[1]))
experiment = Experiment.load(folder)
with syncing(experiment, folder, experiment.runs()):
    time.sleep(200)
"""


def test_every_step_is_there_once_after_a_kill_and_a_resume(server, tmp_path, capsys):
    out = tmp_path / "out"
    experiment, folder = declare_experiment(out, mode="offline")
    spec = experiment.runs()[0]
    record_attempt(experiment, folder, spec, last=13)
    with subprocess.Popen([sys.executable, "-c", LAUNCH, str(folder.path)]) as launch:
        try:
            wait_for(lambda: list(out.glob("wandb/offline-run-*/*.wandb")))
            started = psutil.Process(launch.pid).children(recursive=True)
        finally:
            launch.kill()
    assert len(started) >= 2
    wait_for(lambda: have_ended(started), 20)

    [lost] = out.glob("wandb/offline-run-*")
    with syncing(experiment, folder, [spec]):
        # The sync takes up the first attempt's steps before the second replaces some of them.
        wait_for(lambda: not lost.exists() and list(out.glob("wandb/offline-run-*/*.wandb")))
        record_attempt(experiment, folder, spec, first=11)
    assert [(row["_step"], row["loss"]) for row in offline_history(out, spec.id)] == [
        (step, loss_of(spec, step, attempt=1 if step <= 10 else 2)) for step in range(1, 21)
    ]
    assert (server.bodies, capsys.readouterr().err) == ([], "")


@pytest.mark.slow
def test_a_paused_run_has_not_failed_and_is_not_taken_for_whole(tmp_path):
    experiment, folder = declare_experiment(tmp_path, mode="offline")
    spec = experiment.runs()[0]
    with syncing(experiment, folder, [spec]):
        record_attempt(experiment, folder, spec, last=2)
        folder.run(spec.id).update(state="paused")
    (ending,) = (record["exit"] for record in offline_records(tmp_path, spec.id) if record["type"] == "exit")
    assert not ending.get("exit_code", ending.get("exitCode"))
    assert not Outbox(tmp_path, experiment.wandb).has_sent(run_name(folder.run(spec.id)))


def test_the_verdict_sends_reused_runs_and_the_summary_once(tmp_path):
    experiment, folder = finished_experiment(tmp_path / "out", mode="offline")
    addresses = []
    addresses.append(publish(folder, judged(experiment, folder)).wandb_address)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/wandb/offline-run-*/*.wandb")}
    assert sorted("summary" in path.name for path in written) == [False] * 4 + [True]
    addresses.append(publish(folder, judged(experiment, folder)).wandb_address)
    assert {
        path: path.stat().st_mtime_ns for path in tmp_path.glob("out/wandb/offline-run-*/*.wandb")
    } == written
    assert addresses == [f"offline, in {tmp_path / 'out' / 'wandb'}"] * 2


@pytest.mark.parametrize(("mode", "purpose"), [("off", "train"), ("offline", "init")])
def test_no_process_starts_when_it_is_off_or_nothing_trains(mode, purpose, tmp_path):
    experiment, folder = declare_experiment(tmp_path / "out", mode=mode)
    before = psutil.Process().children()
    with syncing(experiment, folder, [dataclasses.replace(experiment.runs()[0], purpose=purpose)]):
        assert psutil.Process().children() == before


def test_a_run_that_is_trained_afresh_is_another_run(tmp_path):
    experiment, folder = finished_experiment(tmp_path / "out")
    spec = experiment.runs()[0]
    first = run_name(folder.run(spec.id))
    record_attempt(experiment, folder, spec, first=11)
    assert run_name(folder.run(spec.id)) == first
    folder.run(spec.id).set_aside()
    record_attempt(dataclasses.replace(experiment, launched_at="2026-02-02"), folder, spec)
    assert run_name(folder.run(spec.id)) != first


def test_a_group_holds_the_replicates_of_one_recipe(tmp_path):
    spec = dataclasses.replace(declare_experiment(tmp_path)[0].runs()[0], varied="seed")
    replicate = dataclasses.replace(spec, replicate=1, flags={**spec.flags, "seed": 2}, init="init-2")
    other_release = dataclasses.replace(spec, code=dataclasses.replace(spec.code, digest="newer"))
    assert group_name(replicate) == group_name(spec) != group_name(other_release)


def test_a_receipt_of_the_first_format_holds_for_its_own_project_only(tmp_path):
    target = declare_experiment(tmp_path)[0].wandb
    outbox = Outbox(tmp_path, target)
    outbox.note_sent("workspace", None)
    shutil.copy(FROZEN, *outbox.path.glob("sent/*.json"))
    assert outbox.address("workspace") == json.loads(FROZEN.read_text())["url"]
    assert not Outbox(tmp_path, dataclasses.replace(target, project="other")).has_sent("workspace")


@pytest.mark.slow
def test_a_real_launch(launch):
    launched = launch("arm=gtp2", "steps=6", "replicates=1", "wandb=offline")
    assert (launched.status, "warning: W&B" in launched.stderr) == (0, False)
    assert len(launched.runs()) == 2
    for run in launched.runs():
        synced = offline_history(launched.out, run.manifest().id)
        assert [row["loss"] for row in synced] == [row["loss"] for row in run.metrics()]
