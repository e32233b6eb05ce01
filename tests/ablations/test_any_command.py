"""`tune`, `sizes` and `ablation` from the command line to the reports, on a command with known answers."""

import math

import pytest

from twinrun.cli import main
from twinrun.formats.results import Result

GRID = "+tune.lr=[0.003,0.01,0.03]"
TWO_PAIRS = "replicates=2"


def test_an_arm_that_only_wins_untuned_does_not_win_tuned_and_no_run_trains_twice(formula):
    untuned = formula("", "+baseline.args=[--best,0.1]")
    assert untuned.comparison["verdict"] == "better"

    asked = ("--lr {lr} --nan-above 0.2", "+baseline.args=[--best,0.1]", GRID)
    ran = formula(*asked, out=untuned.out.with_name("tuned"))
    assert ran.status == 0, ran.stderr
    comparison = ran.comparison
    assert comparison["tuned"] == {"baseline": {"lr": 0.1}, "candidate": {"lr": 0.01}}
    assert comparison["verdict"] not in ("better", "worse")
    tried = comparison["tuning"]["baseline"]["runs"]
    assert [(run["values"]["lr"], run["added"]) for run in tried][3:] == [(0.1, True), (0.3, True)]
    assert tried[-1]["loss"] is None and not comparison["tuning"]["baseline"]["at_edge"]
    assert "Tuning took 8 runs" in ran.stdout

    seeds = {run.path.name: run.manifest().settings["seed"] for run in ran.runs()}
    judged = {seeds[run["id"]] for run in comparison["baseline"] + comparison["candidate"]}
    assert len(seeds) == 8 + 6 and len(judged) == 3 and seeds[tried[0]["id"]] not in judged

    again = formula(*asked, out=ran.out)
    assert again.comparison["delta_pct"] == comparison["delta_pct"]
    assert [run.attempts() for run in again.runs()] == [[1]] * 14


def test_a_best_value_that_stays_at_the_edge_is_said(formula):
    ran = formula(
        "", "+arm.args=[--best,0.1,--lr,'{lr}']", "+arm.tune.lr=[0.01,0.03]", "tune_beyond=0", TWO_PAIRS
    )
    assert ran.comparison["tuned"] == {"baseline": {}, "candidate": {"lr": 0.03}}
    assert any("best lr of candidate, 0.03, is at the edge" in line for line in ran.comparison["warnings"])


@pytest.mark.parametrize(("error", "status"), [("loss is NaN", 0), ("out of memory", 3)])
def test_a_tuning_run_that_raises_on_a_nan_is_a_bad_value_and_any_other_error_a_failure(
    formula, error, status
):
    words = f'--lr {{lr}} --error "{error}"'
    assert formula(words, "+tune.lr=[0.01,2]", "tune_beyond=0", "replicates=1").status == status


def test_a_gap_that_a_finer_grid_would_close_is_no_gain(formula):
    ran = formula("--lr {lr}", "+baseline.args=[--best,0.025]", "+tune.lr=[0.001,0.01,0.1]")
    assert ran.comparison["ci_pct"][1] < -0.5
    assert ran.comparison["verdict"] == "inconclusive" and "too coarse" in ran.comparison["reason"]


@pytest.mark.slow
def test_sizes_give_a_trend_and_the_true_multiplier(formula, capsys):
    ran = formula("--size {size}", "ablation=true", "sizes=[64,1,8]", "+arm.args=[--worth,2]")
    assert ran.status == 0, ran.stderr
    assert [(c["size"], c["verdict"]) for c in ran.result["comparisons"]] == [
        (size, "better") for size in ("64", "1", "8")
    ]
    assert ran.comparison["ablation"]["candidate"]["flops"] == 6 * 64e6 * 800
    trend = ran.result["trend"]
    assert (trend["direction"], [size["size"] for size in trend["sizes"]]) == ("shrinks", ["1", "8", "64"])
    assert [size["multiplier"] for size in trend["sizes"]] == [pytest.approx(2, rel=0.05)] * 2 + [None]

    (folder,) = ran.out.glob("experiments/*")
    assert Result.load(folder / "result.json").trend.direction == "shrinks"
    assert main(["status", str(folder)]) == 0
    for shown in (ran.stdout, capsys.readouterr().out):
        assert "The gap shrinks from 1 to 64" in shown and "beyond the size 64" in shown


def test_an_ablation_is_judged_at_equal_tokens_and_in_bits_per_byte(formula):
    doubled = ("ablation=true", "+arm.args=[--batch,200,--scale,2]", TWO_PAIRS)
    unequal = formula("", *doubled)
    assert (
        unequal.status == 2
        and "after 800 tokens" in unequal.stderr
        and "after 1,600 tokens" in unequal.stderr
    )
    assert not list(unequal.out.rglob("result.json"))

    rates = ("baseline.data.bytes_per_token=2", "arm.data.bytes_per_token=4")
    comparison = formula("", *doubled, "arm.steps=4", *rates).comparison
    assert (comparison["metric"], abs(comparison["delta_pct"]) < 1e-3) == ("validation bits per byte", True)
    assert not any("count no tokens" in warning for warning in comparison["warnings"])
    in_nats = 1.02 * (1.5 + 5 * 800**-0.2)
    assert comparison["final"]["baseline"] == pytest.approx(in_nats / 2 / math.log(2), rel=0.01)


def test_an_ablation_whose_logs_count_no_tokens_says_so(formula):
    ran = formula("--no-tokens", "ablation=true", "+arm.args=[--batch,200]", "replicates=1")
    assert any("count no tokens" in warning for warning in ran.comparison["warnings"])


def test_a_judged_run_that_diverges_before_any_evaluation_is_the_verdict(formula):
    assert (
        formula("", "ablation=true", "+arm.args=[--lr,2]", "replicates=1").comparison["verdict"] == "diverged"
    )


@pytest.mark.parametrize(
    ("words", "overrides", "reason"),
    [
        ("--no-validation", ["ablation=true"], "logged no validation loss"),
        ("--note {lr}", ["+tune.lr=[1,2]", "+baseline.tune.lr=[1,2]"], "Tuning lr changes nothing"),
        ("--lr {lr}", ["+tune.lr=[20,40]", "tune_beyond=0"], "diverged at every value of lr"),
    ],
)
def test_what_only_training_can_show_gets_no_verdict(formula, words, overrides, reason):
    ran = formula(words, *overrides)
    assert ran.status == 2 and reason in ran.stderr
    assert not list(ran.out.rglob("result.json"))


@pytest.mark.parametrize(
    ("words", "overrides", "reason"),
    [
        ("", [GRID], "The command has no {lr}"),
        ("--lr {lr}", ["+tune.lr=[0.01]"], "two values or more"),
        ("--lr {lr}", ["+tune.lr=[0.01,1e-2]"], "all different"),
        ("--lr {lr}", [GRID, "+tune.a=[1,2]", "+tune.b=[1,2]"], "can tune 2 settings"),
        ("--lr {lr}", [GRID, "vary=rounding"], "across seeds"),
        ("", ["+tune.seed=[1,2]"], "cannot be tuned"),
        ("", ["sizes=[1,2]"], "The sizes would not differ"),
        ("--size {size}", ["sizes=[1,1]"], "sizes that differ"),
        ("--size {size}", [], "Add sizes="),
        ("", ["arm.steps=4"], "needs ablation=true"),
        ("", ["ablation=true", "arm.data.bytes_per_token=4"], "both above 0"),
    ],
)
def test_bad_input_is_refused_before_anything_trains(formula, words, overrides, reason):
    ran = formula(words, *overrides)
    assert (ran.status, ran.runs()) == (2, []) and reason in ran.stderr


def test_a_dry_run_shows_the_most_that_it_may_cost(formula):
    asked = ("--lr {lr} --size {size}", GRID, "sizes=[1,8]", "+arm.args=[--worth,2]", "dry_run=true")
    assert "at most 40 runs with 320 steps (at least 24)" in formula(*asked).stdout
    on_gpus = ("cluster=slurm", "cluster.gpus_per_node=1", "budget.step_seconds=450", "budget.gpu_hours=23")
    refused = formula(*asked, *on_gpus)
    assert "Estimate: 24 GPU-hours (up to 40 with added runs)" in refused.stdout
    assert (refused.status, refused.runs()) == (2, [])
