import json

import pytest
import wandb
from sample_results import declare_experiment, finished_experiment, loss_of, record_attempt
from wandb_checks import wait_for

from twinrun.cli import main
from twinrun.formats.store import RunFolder
from twinrun.launch.wandb.history import RunHistory
from twinrun.launch.wandb.outbox import Outbox, run_name
from twinrun.launch.wandb.sync import syncing

SECRET = "correct-horse-battery-staple"


def steps(run):
    return [row["_step"] for row in run.history]


def test_sync_sends_runs_summary_and_workspace_and_no_secret(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MY_SERVICE_TOKEN", SECRET)
    monkeypatch.setenv("WANDB_NOTES", "notes of another run")
    experiment, folder = finished_experiment(tmp_path / "out")
    first = folder.run(experiment.runs()[0].id)
    first.update(config={**first.manifest().config, "env": {"LABEL": f"by {SECRET}"}})
    assert main(["sync", str(tmp_path / "out")]) == 0
    assert f"W&B: {server.url}/team/pretraining?nw=" in capsys.readouterr().out

    by_name = {run.display_name: run for run in server.runs.values()}
    summary = by_name.pop("study summary")
    assert sorted(by_name) == ["gtp64-0", "gtp64-1", "tp1-0", "tp1-1"]
    for spec in experiment.runs():
        sent = [(row["_step"], row["tokens"], row["loss"]) for row in by_name[spec.name].history]
        assert sent == [(step, 1024 * step, loss_of(spec, step)) for step in range(1, 21)]
    groups = {name: run.group for name, run in by_name.items()}
    assert groups["tp1-0"] == groups["tp1-1"] != groups["gtp64-0"] == groups["gtp64-1"]
    # The client stores `define_metric` by field number: 1 is a name, and 5 counts to the axis from 1.
    metrics = by_name["tp1-0"].config["_wandb"]["m"]
    assert {metrics[metric["5"] - 1]["1"] for metric in metrics if "5" in metric} == {"tokens"}

    [comparison] = json.loads(folder.result.read_text())["comparisons"]
    assert [row["delta_pct/before"] for row in summary.history[:-1]] == comparison["curves"]["delta"]["mean"]
    [table] = [json.loads(body) for name, body in server.files.items() if name.endswith(".table.json")]
    assert table["data"][0][:5] == ["before", "worse", comparison["delta_pct"], *comparison["ci_pct"]]
    assert (folder.path / "report.html").read_bytes() in server.files.values()
    [view] = server.views
    assert all(group in view["spec"] for group in [*groups.values(), summary.group])

    assert by_name["tp1-0"].config["env"] == {"LABEL": "by ***"}
    stored = [path.read_bytes() for path in (tmp_path / "out" / "wandb").rglob("*") if path.is_file()]
    for leak in (SECRET, "0" * 40, "notes of another run"):
        assert not any(leak.encode() in content for content in [*server.bodies, *stored])


@pytest.mark.slow
def test_a_second_sync_repeats_no_step_and_no_workspace(server, tmp_path):
    _, folder = finished_experiment(tmp_path / "out")
    assert main(["sync", str(folder.path)]) == 0
    sent = {name: steps(run) for name, run in server.runs.items()}
    assert main(["sync", str(folder.path)]) == 0
    assert {name: steps(run) for name, run in server.runs.items()} == sent
    assert len(server.views) == 1


@pytest.mark.slow
def test_steps_arrive_while_training_and_a_requeue_continues_the_same_run(server, tmp_path, capsys):
    experiment, folder = declare_experiment(tmp_path / "out", mode="online")
    spec = experiment.runs()[0]
    with syncing(experiment, folder, [spec]):
        record_attempt(experiment, folder, spec, last=13)
        wait_for(lambda: any(len(run.history) == 13 for run in list(server.runs.values())))
    with syncing(experiment, folder, [spec]):
        record_attempt(experiment, folder, spec, first=11)
    [(name, run)] = server.runs.items()
    assert steps(run) == list(range(1, 21))
    assert (server.exit_codes[name], capsys.readouterr().err) == (0, "")


def test_sync_refuses_an_experiment_that_is_not_finished(server, tmp_path, capsys):
    declare_experiment(tmp_path / "out")
    assert main(["sync", str(tmp_path / "out")]) == 2
    assert "4 runs must still end" in capsys.readouterr().err
    assert not server.bodies


@pytest.mark.slow
def test_runs_that_were_deleted_are_sent_under_new_ids(server, tmp_path):
    experiment, folder = finished_experiment(tmp_path / "out")
    first, second, *others = (run_name(folder.run(run.id)) for run in experiment.runs())
    # The client retries the first of these, and not the second.
    server.deleted = {first: 409, second: 410}
    assert main(["sync", str(folder.path)]) == 0
    for name in (f"{first}-1", f"{second}-1", *others):
        assert steps(server.runs[name]) == list(range(1, 21))


@pytest.mark.slow
def test_late_validation_losses_arrive_and_a_run_without_tokens_is_drawn_over_steps(server, tmp_path):
    experiment, folder = declare_experiment(tmp_path / "out", mode="online")
    spec = experiment.runs()[0]
    record_attempt(experiment, folder, spec, last=1)
    stored = folder.run(spec.id)

    def log_up_to(last, validated):
        validations = {step: {"validation_loss": step / 10} for step in validated}
        stored.replace_metrics(
            1, [{"step": step, "loss": 3.0, **validations.get(step, {})} for step in range(1, last + 1)]
        )

    def wait_for_rows(count):
        wait_for(lambda: any(len(run.history) == count for run in list(server.runs.values())))

    log_up_to(5, [])
    with syncing(experiment, folder, [spec]):
        wait_for_rows(5)
        log_up_to(10, [5])
        wait_for_rows(9)
        log_up_to(20, [5, 10, 20])
        stored.update(state="finished")
    [run] = server.runs.values()
    validations = {row["steps"]: row["validation_loss"] for row in run.history if "validation_loss" in row}
    assert validations == {5: 0.5, 10: 1.0, 20: 2.0}
    assert [row["steps"] for row in run.history if "loss" in row] == list(range(1, 21))
    metrics = run.config["_wandb"]["m"]
    assert {metrics[metric["5"] - 1]["1"] for metric in metrics if "5" in metric} == {"steps"}


def test_a_run_that_ends_while_it_is_read_keeps_its_last_step(server, tmp_path):
    class EndsWhenRead(RunFolder):
        def metrics(self):
            if self.last_step() == 20:
                self.update(state="finished")
            return super().metrics()

    experiment, folder = declare_experiment(tmp_path / "out", mode="online")
    spec = experiment.runs()[0]
    record_attempt(experiment, folder, spec, last=5)
    stored = EndsWhenRead(folder.run(spec.id).path)
    history = RunHistory(experiment, spec, stored, Outbox(folder.out, experiment.wandb))
    rows = [{"step": step, "loss": 3.0} for step in range(1, 21)]
    rows[4]["validation_loss"], rows[19]["validation_loss"] = 0.5, 2.0
    try:
        history.catch_up()
        stored.replace_metrics(1, rows)
        history.catch_up()
        history.catch_up()
    finally:
        wandb.teardown()
    [run] = server.runs.values()
    assert [row["steps"] for row in run.history if "loss" in row] == list(range(1, 21))
    assert [row["steps"] for row in run.history if "validation_loss" in row] == [20, 5]
