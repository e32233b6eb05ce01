"""The verdict from one pair of runs: where it is given, and where it is declined."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter
from synthetic_runs import STEPS, arm, as_json, changed, edited, pct, run, twin, warned

from twinrun import Run, compare, noise_floor
from twinrun.analysis.comparing.calibration import calibrate
from twinrun.analysis.comparing.family import holm

WINDOW = STEPS >= 500


def judged(baseline, candidate, **options):
    return as_json(compare([baseline], [candidate], **options))


@pytest.mark.parametrize(
    ("shift", "scatter", "verdict", "rule"),
    [
        (0.173, 3e-4, "worse", "twins_differ"),
        (-0.173, 3e-4, "better", "twins_differ"),
        (0.0, 1e-4, "equivalent", "twins_equivalent"),
        (0.0, 1e-3, "inconclusive", "unsettled"),
        (0.173, 1e-3, "inconclusive", "unsettled"),
    ],
)
def test_twins_get_the_delta_and_twice_its_scatter(shift, scatter, verdict, rule):
    pair = twin("a", scatter=scatter), twin("b", pct(shift), scatter=scatter)
    found, delta = judged(*pair), np.log(pair[1].values / pair[0].values)[WINDOW]
    assert (found["verdict"], found["rule"], found["noise_from"]) == (verdict, rule, "scatter")
    assert found["ci"] == pytest.approx(100 * np.expm1(delta.mean() + np.array([-2, 2]) * delta.std(ddof=1)))


def smoothed(original, keep):
    values = lfilter([1 - keep], [1, -keep], original.values, zi=[keep * original.values[0]])[0]
    return changed([original], values=values)[0]


def from_other_weights(original):
    return changed([original], values=original.values * 1.001)[0]


def with_a_uniform_start(original):
    return edited(original, 0, np.log(50304))


SHIFTED = twin("a"), twin("b", pct(0.3))


@pytest.mark.parametrize(
    ("pair", "options", "condition"),
    [
        ((SHIFTED[0], from_other_weights(SHIFTED[1])), {}, "twins"),
        (map(with_a_uniform_start, (SHIFTED[0], from_other_weights(SHIFTED[1]))), {}, "twins"),
        ((changed([shifted], settings={"seed": shifted.name})[0] for shifted in SHIFTED), {}, "twins"),
        (changed(SHIFTED, metric="val_loss", kind="validation_loss"), {}, "training_loss"),
        (changed(SHIFTED, metric="load_balancing_loss"), {}, "training_loss"),
        (SHIFTED, {"window": "982:1000"}, "points"),
        (SHIFTED, {"at": "end"}, "points"),
        ((smoothed(shifted, 0.9) for shifted in SHIFTED), {}, "jitter"),
        ((run("a"), run("b", pct(0.3) * (STEPS > 1))), {}, "jitter"),
    ],
)
def test_outside_its_reach_the_rule_says_which_condition_failed(pair, options, condition):
    found = judged(*pair, **options)
    assert (found["verdict"], found["noise_from"], found["out_of_reach"]) == ("inconclusive", None, condition)


def test_fingerprints_or_the_first_loss_that_says_anything_show_twins():
    settings = {"twinrun.init_fingerprint": "1", "twinrun.data_fingerprint": "2"}
    assert (
        judged(*changed([SHIFTED[0], from_other_weights(SHIFTED[1])], settings=settings))["verdict"]
        == "worse"
    )
    assert judged(*map(with_a_uniform_start, SHIFTED))["verdict"] == "worse"


@pytest.mark.parametrize("sampling", ["interval_mean", None])
def test_means_over_an_interval_get_the_scatter_of_single_steps(sampling):
    def means(original):
        values = np.append(original.values[0], original.values.reshape(-1, 10).mean(axis=1))
        return changed([Run.from_arrays([1, *STEPS[9::10]], values)], sampling=sampling)[0]

    pair = twin("a", scatter=1e-3), twin("b", pct(0.15), scatter=1e-3)
    single, averaged = judged(*pair), judged(*map(means, pair))
    assert (averaged["verdict"], averaged["sd"]) == ("inconclusive", pytest.approx(single["sd"], rel=0.3))


def test_replicates_and_a_floor_come_first():
    floor = noise_floor([arm("f", runs=8)])
    found = judged(*SHIFTED, floor=floor), as_json(compare([twin("a"), twin("c")], [SHIFTED[1]]))
    assert [result["noise_from"] for result in found] == ["floor", "replicates"]


@pytest.mark.parametrize(
    ("change", "verdict", "source"),
    [(2112, "worse", "public"), (-10, "better", "public"), (3, "inconclusive", None)],
)
def test_any_pair_beyond_all_public_reruns_differs(change, verdict, source):
    found = judged(run("a"), run("b", pct(change)))
    assert (found["verdict"], found["noise_from"]) == (verdict, source)


def test_a_gap_that_changes_its_sign_at_every_point_is_no_verdict():
    batches = 0.4 * (-1) ** np.arange(10)
    found = judged(run("a", batches, steps=STEPS[:10]), run("b", -batches - 0.1, steps=STEPS[:10]))
    assert (found["verdict"], "within the jitter" in found["reason"]) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("factor", "hint"),
    [
        (4, "4.00x at every step: a sum in place of a mean over 4 micro-batches or ranks?"),
        (1 / 8, "a mean over 8 micro-batches or ranks that is taken twice"),
        (1 / np.log(2), "bits in one arm"),
        (1.3, "another count of tokens"),
        (np.linspace(2, 6, 1000), "the init, the data or the forward pass differs"),
    ],
)
def test_a_constant_factor_is_named(factor, hint):
    (scaled,) = changed([twin("b")], values=twin("b").values * factor)
    assert hint in judged(twin("a"), scaled)["first_difference"]["suggests"]


@pytest.mark.parametrize(("ours", "theirs", "named"), [(0, 1, True), (1, 1, False), (0, 0, False)])
def test_an_early_blow_up_that_one_run_has_is_named_and_fails_the_gate(ours, theirs, named):
    baseline, candidate = (
        edited(twin(name), slice(20, 24 if has else 20), 30.0)
        for name, has in zip("ab", (ours, theirs), strict=True)
    )
    result = compare([baseline], [candidate])
    assert (warned(result, "'b' blew up at step 21 to step 24"), result.meets("equivalent")) == (
        named,
        not named,
    )


def test_one_pair_asks_for_a_second_only_if_it_must():
    results = [compare([twin("a", scatter=sd)], [twin("b", scatter=sd)], max_runs=3) for sd in (1e-4, 1e-3)]
    assert [(result.verdict, result.wants_more_runs) for result in results] == [
        ("equivalent", False),
        ("inconclusive", True),
    ]


def test_a_large_family_widens_the_test_of_one_pair():
    equal = compare([twin("a", scatter=1e-3)], [twin("b", scatter=1e-3)]).evidence.window
    marginal = compare([twin("a", scatter=1e-3)], [twin("b", 2.1 * equal.sd - equal.delta, scatter=1e-3)])
    others = [compare([twin("a", scatter=1e-3)], [twin(f"c{i}", scatter=1e-3)]) for i in range(20)]
    assert (marginal.verdict, holm([marginal, *others])[0].verdict) == ("worse", "inconclusive")


@pytest.mark.parametrize(
    "arms", [(arm("a", sd=0.01), arm("b", sd=0.01)), ([twin("a", scatter=0.01)], [twin("b")])]
)
def test_noisy_runs_are_told_their_margin_and_not_hundreds_of_runs(arms):
    found = as_json(compare(*arms))
    verdicts = [compare(*arms, margin_pct=share * found["margin_settled"]).verdict for share in (0.97, 1.01)]
    assert (found["runs_needed"], verdicts) == (None, ["inconclusive", "equivalent"])


def test_calibrate_judges_single_pairs_of_twins():
    rates = calibrate([twin(name) for name in "abcd"], effect_pct=0.3).rates[0]
    assert (rates.runs_per_arm, rates.false_alarms_pct, rates.power_pct) == (1, 0, 100)


def test_real_twins_from_gpus():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/one_pair.py"))
    if not benchmark["TWINS"].is_file():
        pytest.skip("the twins are not at ../shared/data")
    pairs = benchmark["public_pairs"](long=True)
    assert len(pairs) == 15
    assert benchmark["count"](pairs, ("better", "worse")) <= 2
    assert benchmark["count"](map(benchmark["shifted"], pairs), ("worse",)) >= 11
