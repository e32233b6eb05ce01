"""`twinrun launch` with the built-in trainer, on short runs of real Megatron."""

import json
import re
import shutil
from collections import namedtuple

import pytest

from twinrun.cli import main

SHORT = ("arm=gtp8", "steps=4", "replicates=2", "+flags.num-layers=1")


def attempts(ran):
    return [len(run.attempts()) for run in ran.runs()]


def test_a_launch_trains_records_and_judges(launch):
    ran = launch(*SHORT)
    assert ran.status == 0, ran.stderr
    assert ran.stdout.index("tensor_parallel_num_weight_shards") < ran.stdout.index("noise band")
    assert "emulated" in ran.stdout and "rounding" in ran.stdout
    assert ran.result["format_version"] == 1
    assert {"name", "metric", "verdict", "delta_pct", "ci_pct", "warnings"} <= ran.comparison.keys()

    assert len({json.dumps(run.manifest().fingerprints) for run in ran.runs()}) == 1
    assert ran.runs()[0].manifest().fingerprints.keys() == {"init", "data"}
    rows = ran.runs()[0].metrics()
    assert [(row["step"], row["tokens"]) for row in rows] == [(step, 512 * step) for step in (1, 2, 3, 4)]
    assert rows[-1].keys() >= {"loss", "grad_norm", "param_norm", "learning_rate", "step_seconds"}
    assert [path.name for path in ran.runs()[0].checkpoints.glob("iter_*")] == ["iter_0000004"]
    # Replicates differ, and only by rounding.
    first, second = (run.metrics()[-1]["loss"] for run in ran.runs("tp1"))
    assert first != second and first == pytest.approx(second, rel=1e-3)


@pytest.mark.slow
def test_finished_runs_are_reused_and_fresh_keeps_them(launch):
    first = launch(*SHORT, "replicates=1").comparison
    again = launch(*SHORT, "replicates=1")
    assert (attempts(again), again.comparison) == ([1] * 2, first)
    assert "Reusing 2" in again.stderr
    fresh = launch(*SHORT, "replicates=1", "fresh=true")
    assert len(fresh.runs()) == 4
    assert fresh.comparison["delta_pct"] == first["delta_pct"]


@pytest.mark.slow
def test_a_later_change_to_the_analysis_is_marked(launch):
    assert launch(*SHORT).comparison["warnings"] == []
    assert "margin_pct from 0.1 to 5.0" in " ".join(launch(*SHORT, "margin=5").comparison["warnings"])
    more = launch(*SHORT, "replicates=3")
    assert "no maximum declared first" in " ".join(more.comparison["warnings"])
    assert attempts(more) == [1] * 6


def test_a_sweep_trains_its_shared_baseline_once(launch):
    ran = launch("-m", *SHORT[1:], "arm=gtp2,gtp8", "replicates=1")
    assert [comparison["name"] for comparison in ran.result["comparisons"]] == ["arm=gtp2", "arm=gtp8"]
    assert [run.manifest().arm for run in ran.runs()] == ["gtp2", "gtp8", "tp1"]


@pytest.mark.slow
def test_an_experiment_of_ones_own_can_have_contrasts(launch, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/rates.yaml").write_text(
        "name: rates\ncomparisons:\n  half: [+arm.flags.lr=5e-3]\n  tenth: [+arm.flags.lr=1e-3]\n"
        "contrasts:\n  gap: [tenth, half]\n"
    )
    result = launch("--config-dir", str(tmp_path), "experiment=rates", *SHORT).result
    half, tenth = (1 + comparison["delta_pct"] / 100 for comparison in result["comparisons"])
    assert [comparison["verdict"] for comparison in result["comparisons"]] == ["worse", "worse"]
    assert result["contrasts"][0]["delta_pct"] == pytest.approx(100 * (tenth / half - 1))


@pytest.mark.parametrize(("change", "runs"), [("+arm.flags.lr=1e-3", 4), ("margin=1e-12", 6)])
def test_runs_are_added_only_until_it_is_clear(launch, change, runs):
    ran = launch(*SHORT, "max_replicates=3", change)
    assert (len(ran.runs()), ran.comparison["max_runs"]) == (runs, 3)


@pytest.mark.slow
def test_a_floor_lets_one_run_be_judged_against_one(launch, tmp_path, capsys):
    reruns = launch(*SHORT, "arm=tp1", "seed=9", out=tmp_path / "reruns").runs()
    assert main(["floor", *(str(run.path) for run in reruns), "--out", str(tmp_path / "floor.json")]) == 0
    capsys.readouterr()
    single = (*SHORT, "replicates=1", "+arm.flags.lr=1e-3")
    assert launch(*single).comparison["verdict"] == "inconclusive"
    assert launch(*single, f"floor={tmp_path / 'floor.json'}").comparison["verdict"] == "worse"
    refused = launch(*single, f"floor={tmp_path / 'floor.json'}", "window=1:2", out=tmp_path / "other")
    assert (refused.status, refused.runs()) == (2, [])


def test_a_changed_init_in_one_arm_is_refused(launch):
    ran = launch(*SHORT, "replicates=1", "+arm.flags.init-method-std=0.021")
    assert ran.status == 2
    assert "did not start from the same weights" in ran.stderr
    assert not list(ran.out.rglob("result.json"))


def test_runs_that_saw_other_data_are_refused(launch):
    (run,) = launch(*SHORT, "replicates=1").runs("gtp8")
    run.update(fingerprints={**run.manifest().fingerprints, "data": "other"})
    ran = launch(*SHORT, "replicates=1")
    assert (ran.status, list(ran.out.rglob("result.json"))) == (2, [])
    assert "did not see the same data" in ran.stderr


@pytest.mark.slow
def test_the_users_text_is_what_trains(launch, tmp_path):
    (text := tmp_path / "my text.txt").write_text("ab" * 100)
    on_text = launch(*SHORT, "replicates=1", f"data.path={text}", out=tmp_path / "own").runs()[0]
    embedded = launch(*SHORT, "replicates=1").runs()[0]
    assert on_text.manifest().fingerprints["data"] != embedded.manifest().fingerprints["data"]
    assert on_text.metrics()[-1]["loss"] < embedded.metrics()[-1]["loss"]
    text.write_text("short")
    assert "Use a longer text" in launch(*SHORT, f"data.path={text}").stderr


def test_a_nan_is_the_verdict_diverged_and_is_not_trained_again(launch):
    blown = (*SHORT, "replicates=1", "+arm.flags.lr=1e30")
    ran = launch(*blown)
    assert (ran.status, ran.comparison["verdict"]) == (0, "diverged")
    assert attempts(launch(*blown)) == [1, 1]


def test_emulated_adam_is_marked_as_a_test_that_cannot_fail(launch):
    assert "could not have found" in " ".join(launch(*SHORT, "optimizer=adam").comparison["warnings"])


def test_a_failed_run_is_named_with_its_log_and_the_others_are_kept(launch):
    # Megatron accepts any coefficient type, and fails at the first update.
    ran = launch(*SHORT, "replicates=1", "+arm.flags.muon-coefficient-type=nonsense")
    failed, kept = ran.runs()
    assert ran.status == 3
    assert "Run gtp8-0 failed" in ran.stderr and "nonsense" in ran.stderr and str(failed.log(1)) in ran.stderr
    assert "Traceback" not in ran.stderr
    assert (failed.manifest().state, kept.manifest().state) == ("failed", "finished")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+flags.no-such-flag=1", "Arm tp1: Megatron: unrecognized arguments: --no-such-flag"),
        ("arm=tp2 ranks=real +flags.num-attention-heads=3", "Arm tp2: Megatron: num_attention_heads (3)"),
        ("arm=tp2", "ranks=emulated cannot do tensor parallelism. Use ranks=real."),
        ("+flags.muon-tp-mode=distributed", "cannot do muon-tp-mode distributed"),
        ("+flags.optimizer=adaptive_muon", "cannot do the optimizer adaptive_muon"),
        ("+flags.mock-data=true", "cannot honour --mock-data"),
        ("+arm.flags.seed=2", "would not see the same data in the same order, since seed"),
        ("window=4B:16.8B", "4B:16.8B"),
        ("margin=-1", "margin"),
    ],
)
def test_bad_input_is_refused_before_any_training(launch, overrides, message):
    ran = launch(*overrides.split(" "))
    assert (ran.status, ran.out.exists()) == (2, False)
    assert message in ran.stderr
    assert "Traceback" not in ran.stderr


def test_more_real_ranks_than_the_machine_can_run_are_refused(launch, monkeypatch):
    monkeypatch.setattr("twinrun.processes.machine.cores", lambda: 2)
    ran = launch("arm=gtp64", "ranks=real", "device=cpu")
    assert (ran.status, ran.out.exists()) == (2, False)
    assert "64 rank processes" in ran.stderr


def test_a_full_disk_is_refused_before_any_training(launch, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    ran = launch(*SHORT)
    assert (ran.status, ran.runs()) == (2, [])
    assert "is full" in ran.stderr


def test_a_megatron_that_cannot_be_imported_is_one_error(launch, tmp_path):
    for part in ("core", "training"):
        (tmp_path / "megatron" / part).mkdir(parents=True)
        (tmp_path / "megatron" / part / "__init__.py").write_text("import a_missing_package")
    ran = launch(f"code.path={tmp_path}")
    assert ran.status == 2
    assert "could not be imported" in ran.stderr and "a_missing_package" in ran.stderr


def test_a_dry_run_prints_the_plan_and_writes_nothing(launch):
    ran = launch(*SHORT, "dry_run=true")
    assert (ran.status, ran.out.exists()) == (0, False)
    shared, *runs = re.split(r"^\w+-\d \(.*", ran.stdout.partition("command has:")[2], flags=re.MULTILINE)
    assert "--hidden-size 64" in shared and ran.stdout.count("--hidden-size") == 1
    assert ["--tensor-parallel-num-weight-shards 8" in text for text in (shared, *runs)] == [0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("flag", "is_ignored"),
    [
        ("eod-mask-loss=true", True),
        ("iterations-to-skip=3", True),
        ("swiglu=true", False),
        ("clip-grad=2", False),
    ],
)
def test_arms_may_not_differ_in_a_flag_that_the_built_in_loop_ignores(launch, flag, is_ignored):
    ran = launch("arm=tp1", f"+arm.flags.{flag}", "dry_run=true")
    assert (ran.status, "built-in trainer does not act" in ran.stderr) == (2 * is_ignored, is_ignored), (
        ran.stderr
    )
