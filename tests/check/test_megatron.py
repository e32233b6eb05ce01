"""`check` and `bisect` on real Megatron."""

from pathlib import Path

import pytest
from histories import History
from planted_faults import plant

from twinrun.errors import RunFailedError

SMALL = "+flags.num-layers=1", "+flags.global-batch-size=8"
HARMLESS = (
    *("+arm.flags.micro-batch-size=2", "+arm.flags.log-interval=7", "+arm.flags.eval-interval=50"),
    *("+arm.flags.recompute-granularity=selective", "+arm.flags.log-params-norm=true"),
    *("+arm.flags.timing-log-level=1", "+arm.flags.num-workers=0", "+arm.flags.manual-gc=true"),
    *("+arm.flags.log-num-zeros-in-grad=true", "+arm.flags.distributed-timeout-minutes=20"),
)
LATE_FAULT = (
    "megatron/core/optimizer_param_scheduler.py",
    "param_group['lr'] = self.get_lr(param_group)",
    "from megatron.training import get_args; "
    "param_group['lr'] = self.get_lr(param_group) / (1 + 9 * (getattr(get_args(), 'curr_iteration', 0) > 6))",
)
MLP = "megatron/core/transformer/mlp.py", "return output, output_bias", "return output * 1.01, output_bias"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outcomes(answer):
    return [check["outcome"] for check in answer.json["checks"]]


def test_the_studys_fault_fails_at_the_audit_and_nothing_trains(command):
    ran = command("check", "arm=gtp64", "optimizer=muon", "code=megatron-0.19.2", "--json")
    assert (ran.status, ran.json["passed"], ran.json["decided_by"]) == (1, False, "audit")
    assert outcomes(ran) == ["differs", "not needed", "not needed"]
    assert all("linear_qkv" in name for name in ran.json["tensors"])
    assert (ran.json["training"]["steps_planned"], ran.json["training"]["steps_trained"]) == (600, 0)
    assert [path.name for path in Path("outputs").iterdir()] == ["reports"]
    assert "linear_qkv" in next(Path("outputs").rglob("report.html")).read_text()


def test_a_flag_that_no_check_can_take_gets_one_error(command):
    ran = command("check", "arm=gtp2", "+flags.no-such-flag=1")
    assert (ran.status, ran.stdout, ran.stderr.count("no-such-flag")) == (2, "", 1)


@pytest.mark.slow
def test_a_harmless_change_passes_unless_the_diff_broke_off(command, monkeypatch):
    words = "check", "arm=tp1", "+arm.flags.micro-batch-size=2", *SMALL, "optimizer=adam", "steps=8", "--json"
    ran = command(*words)
    assert (ran.status, ran.json["passed"], ran.json["decided_by"]) == (0, True, "loss")
    assert outcomes(ran) == ["no findings", "no findings", "passed"]

    def breaks_off(*_, **__):
        raise RunFailedError("Saving and resuming failed.")

    monkeypatch.setattr("twinrun.workflows.check.diff", breaks_off)
    ran = command(*words)
    assert (ran.status, ran.json["passed"], outcomes(ran)) == (3, False, ["no findings", "failed", "passed"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guilty", "names"),
    [
        (["+arm.flags.weight-decay=0.2", "+arm.env.NOTE=1"], ["weight-decay"]),
        (
            ["+arm.flags.muon-tp-mode=blockwise", "+arm.flags.tensor-parallel-num-weight-shards=2"],
            ["muon-tp-mode", "tensor-parallel-num-weight-shards"],
        ),
    ],
    ids=["one", "a pair"],
)
def test_the_guilty_settings_are_found_among_twelve(guilty, names, command):
    ran = command("bisect", "--settings", "arm=tp1", *SMALL, *HARMLESS, *guilty, "--json")
    assert (ran.status, ran.json["settings"], len(ran.json["values"])) == (0, names, 12), ran.stderr
    assert ran.json["other_causes"] == []
    again = command(*ran.json["check"]["command"][1:], "--json")
    assert (again.status, again.json["tensors"]) == (1, ran.json["tensors"])


@pytest.mark.slow
def test_a_commit_is_found_by_the_diff_and_a_late_fault_by_the_loss(command, launch, tmp_path, monkeypatch):
    monkeypatch.setattr("twinrun.frameworks.revisions._exports", lambda: tmp_path / "commits")
    history = History(plant(tmp_path / "Megatron-LM"))
    good, late = history.commit("Start"), history.commit("Lower the rate after a while", *LATE_FAULT)
    guilty = history.commit("Scale the MLP", *MLP)
    arms = f"code.path={history.folder}", "arm=tp1", "optimizer=adam", *SMALL

    search = "bisect", "--good", good, "--bad", "main", *arms
    found = command(*search, "--json").json
    assert (found["first_bad"], found["subject"], found["decided_by"]) == (guilty, "Scale the MLP", "diff")
    assert found["parent"] == late and found["tensors"] == ["decoder.layers.0.mlp"]
    monkeypatch.setattr("twinrun.workflows.trials.one_check", None)
    assert f"differs is {guilty}" in command(*search).stdout

    commits = f"code.rev={good}", "arm.code.rev=main~"
    ran = command("check", *arms, *commits, "steps=16", "replicates=2", "--report", "evidence", "--json")
    assert (ran.status, outcomes(ran)) == (1, ["no findings", "no findings", "differs"])
    assert late in Path("evidence/report.md").read_text()

    # A commit that leaves the code alone reuses its parent's runs, and is still the one that is named.
    history.git("checkout", "--quiet", "--detach", late)
    same_code = history.commit("Notes")
    again = launch(
        *arms,
        commits[0],
        "arm.code.rev=HEAD",
        "steps=16",
        "replicates=2",
        "stop_early=true",
        out=Path("outputs"),
    )
    report = next(again.out.glob("experiments/*/report.md")).read_text()
    assert ("Training:" in again.stderr, same_code in report, late in report) == (False, True, False)


@pytest.mark.slow
def test_a_run_that_is_stopped_and_resumed_is_the_same_run(launch):
    arms = "trainer=megatron", "shrink=true", "arm=tp1", "optimizer=adam", "+flags.num-attention-heads=4"
    ran = launch(*arms, "arm.resume_at=3", "steps=6", "replicates=1")
    assert (ran.status, ran.comparison["verdict"]) == (0, "identical"), ran.stderr
    assert sorted(len(run.attempts()) for run in ran.runs()) == [1, 2]
