import math

import numpy as np
import pytest
from synthetic_runs import SD, STEPS, arm, as_json, changed, edited, pct, run, shortened, warned

from twinrun import InputError, Run, compare, noise_floor


@pytest.mark.parametrize(("delta", "verdict"), [(0.1731, "worse"), (-0.0342, "equivalent")])
def test_the_studys_deltas_come_back(delta, verdict):
    steps = np.arange(1.0, 41)
    tokens = steps * 0.42e9
    # Outside the window the candidate differs by far more, which must not count.
    offset = np.where(tokens < 4e9, 0.01, pct(delta))
    baseline, candidate = arm("a", steps=steps, tokens=tokens), arm("b", offset, steps=steps, tokens=tokens)
    result = compare(baseline, candidate, window="4B:16.8B")
    assert (result.verdict, result.delta_pct) == (verdict, pytest.approx(delta, abs=1e-9))
    assert as_json(result)["window"]["points"] == 31
    assert result.warnings == []


@pytest.mark.parametrize(
    ("delta", "sd", "metric", "verdict"),
    [
        (-0.2, SD, "loss", "better"),
        (0.2, SD, "val_loss", "worse"),
        (0.2, SD, "accuracy", "higher"),
        (-0.2, SD, "accuracy", "lower"),
        (0.0, SD, "accuracy", "equivalent"),
        (0.0, 10 * SD, "loss", "inconclusive"),
        (0.09, SD, "loss", "worse"),
    ],
)
def test_verdicts(delta, sd, metric, verdict):
    assert (
        compare(arm("a", sd=sd, metric=metric), arm("b", pct(delta), sd=sd, metric=metric)).verdict == verdict
    )


@pytest.mark.parametrize(("sd", "detectable"), [(3e-7, True), (SD, False)])
def test_equivalent_says_when_the_difference_is_detectable(sd, detectable):
    result = compare(arm("a", sd=sd), arm("b", pct(0.01), sd=sd))
    assert (result.verdict, "detect" in result.reason) == ("equivalent", detectable)


def test_the_margin_is_the_users():
    arms = arm("a"), arm("b", pct(0.2))
    assert [compare(*arms, margin_pct=margin).verdict for margin in (0.1, 0.5)] == ["worse", "equivalent"]


@pytest.mark.parametrize("margin", [0, -1, 100, math.nan, math.inf, "0.1"])
def test_a_bad_margin_is_refused(margin):
    with pytest.raises(InputError, match="margin"):
        compare(arm("a"), arm("b"), margin_pct=margin)


@pytest.mark.parametrize("runs", [1, 3])
def test_equal_arms_are_identical_in_any_order(runs):
    baseline = arm("a", runs=runs)
    result = compare(baseline, changed(baseline[::-1]))
    assert (result.verdict, result.delta_pct, result.ci_pct) == ("identical", 0, None)
    assert result.meets("equivalent")


def test_one_other_point_outside_the_window_is_not_identical():
    assert compare([run("a")], [edited(run("b"), 3, 7.0)]).verdict == "inconclusive"


def test_a_run_that_crashed_early_is_not_identical():
    result = compare([run("a")], [shortened(run("b"), 20)])
    assert result.verdict == "inconclusive"
    assert "equal as far as they go" in result.reason


def test_one_run_against_one_that_are_no_twins_is_inconclusive_within_public_noise():
    result = compare([run("a")], [run("b", pct(2))])
    assert (result.verdict, result.delta_pct, result.ci_pct) == ("inconclusive", pytest.approx(2), None)
    assert "floor" in result.reason


@pytest.mark.parametrize("early", [0.0, 0.01])
def test_reruns_with_no_variance_are_inconclusive(early):
    def reruns(name, offset):
        return [run(f"{name}{i}", offset + i * early * (STEPS < 100)) for i in range(3)]

    result = compare(reruns("a", 0), reruns("b", pct(1)))
    assert (result.verdict, result.ci_pct) == ("inconclusive", None)
    assert "new seed" in result.reason


def test_a_late_difference_bars_equivalence():
    result = compare(arm("a"), arm("b", pct(0.15) * (STEPS > 900)))
    assert as_json(result)["ci90"][1] < 0.1
    assert result.verdict == "inconclusive"
    assert "last 10 % alone does differ" in result.reason


@pytest.mark.parametrize(("runs", "verdict"), [(1, "inconclusive"), (2, "equivalent")])
def test_an_arm_of_one_run_is_never_equivalent(runs, verdict):
    assert compare(arm("a", runs=4), arm("b", runs=runs)).verdict == verdict


@pytest.mark.parametrize(("points", "verdict"), [(979, "inconclusive"), (980, "equivalent")])
def test_a_run_cut_short_bars_equivalence(points, verdict):
    candidate = arm("b")
    result = compare(arm("a"), [*candidate[:2], shortened(candidate[2], points)])
    assert result.verdict == verdict
    assert warned(result, "shortest is 'b2'")


@pytest.mark.parametrize(("window", "verdict"), [("500:1100", "inconclusive"), ("500:1000", "equivalent")])
def test_runs_that_end_before_the_window_are_not_equivalent(window, verdict):
    result = compare(arm("a"), arm("b"), window=window)
    assert (result.verdict, warned(result, "not covered")) == (verdict, verdict == "inconclusive")


@pytest.mark.parametrize(("window", "verdict"), [("100:1000", "inconclusive"), ("600:1000", "equivalent")])
def test_logs_that_start_inside_the_window_are_not_equivalent(window, verdict):
    assert compare(arm("a", steps=STEPS[599:]), arm("b", steps=STEPS[599:]), window=window).verdict == verdict


@pytest.mark.parametrize(
    ("late", "verdict", "crosses"),
    [(0.2, "inconclusive", True), (0.01, "better", True), (-0.3, "better", False)],
)
def test_crossing_curves(late, verdict, crosses):
    result = compare(arm("a"), arm("b", np.where(STEPS < 900, pct(-0.3), pct(late))))
    assert (result.verdict, warned(result, "curves cross")) == (verdict, crosses)
    assert as_json(result)["runs_needed"] is None


def test_opposite_signs_within_the_noise_are_no_crossing():
    assert compare(arm("a"), arm("b", np.where(STEPS < 900, pct(-0.01), pct(0.01)))).warnings == []


SPIKE = 0.1 * ((STEPS > 600) & (STEPS <= 610))


@pytest.mark.parametrize(
    ("offset", "verdict", "spike"),
    [
        (SPIKE, "inconclusive", True),
        (pct(0.2), "worse", False),
        (SPIKE + pct(0.2), "worse", True),
        (pct(1) * (STEPS > 880), "worse", False),
    ],
)
def test_a_spike_is_no_lasting_difference(offset, verdict, spike):
    result = compare([run("a")], [run("b", offset)], floor=noise_floor([arm("f", runs=8)]))
    assert result.ci_pct[0] > 0
    assert (result.verdict, warned(result, "Run 'b' has a spike")) == (verdict, spike)
    assert not warned(result, "Run 'a'")


def test_a_spike_in_one_of_three_runs_is_named():
    result = compare(arm("a"), [*arm("b", runs=2), run("b2", SPIKE)])
    [warning] = result.warnings
    assert "'b2' has a spike of +10.5 % at step 60" in warning


@pytest.mark.parametrize(("sizes", "warns"), [((4, 1), True), ((4, 2), False), ((2, 2), False)])
def test_unbalanced_arms(sizes, warns):
    assert warned(compare(arm("a", runs=sizes[0]), arm("b", runs=sizes[1])), "unbalanced") == warns


def test_the_noise_band_is_the_interval_under_no_change():
    result = as_json(compare(arm("a"), arm("b", 5 * SD)))
    half_width = 2.7764451 * SD * math.sqrt(2 / 3)
    assert result["noise_band"] == pytest.approx(100 * np.expm1([-half_width, half_width]))
    assert result["noise_multiple"] == pytest.approx(5 * SD / half_width)


@pytest.mark.parametrize(("delta", "sd", "verdict"), [(0.0, 8e-4, "equivalent"), (0.3, 2e-3, "worse")])
def test_the_runs_needed_do_settle_it(delta, sd, verdict):
    def with_runs(runs):
        return compare(arm("a", sd=sd, runs=runs), arm("b", pct(delta), sd=sd, runs=runs))

    needed = as_json(with_runs(3))["runs_needed"]
    assert (with_runs(3).verdict, with_runs(needed).verdict) == ("inconclusive", verdict)
    assert with_runs(needed // 3).verdict == "inconclusive"


def test_pairing_removes_the_noise_of_the_seed():
    seeds = np.array([-0.01, 0.002, 0.01])
    baseline = [run(f"a{i}", seed) for i, seed in enumerate(seeds)]
    candidate = [run(f"b{i}", seed + pct(0.2) + SD * i) for i, seed in enumerate(seeds)]
    assert [compare(baseline, candidate, paired=p).verdict for p in (False, True)] == [
        "inconclusive",
        "worse",
    ]
    with pytest.raises(InputError, match="same number of runs"):
        compare(baseline, candidate[:2], paired=True)


@pytest.mark.parametrize("value", [0.0, -1.0])
def test_a_value_of_zero_or_less_needs_an_absolute_margin(value):
    candidate = arm("b")
    candidate[1] = edited(candidate[1], 9, value)
    with pytest.raises(InputError, match=r"'b1' has loss = .* at step 10.*--margin-abs"):
        compare(arm("a"), candidate)
    assert compare(arm("a"), candidate, margin_abs=0.01).verdict == "equivalent"


def test_an_absolute_margin_drops_the_logarithm():
    def rewards(shift):
        return [Run.from_arrays(STEPS, -1 + shift + 0.01 * i + 0 * STEPS, metric="reward") for i in range(3)]

    result = as_json(compare(rewards(0), rewards(0.5), margin_abs=0.1))
    assert (result["verdict"], result["unit"], result["delta_pct"]) == ("higher", "absolute", None)
    assert result["delta"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("delta", "sd", "verdict", "equivalent", "not_worse"),
    [
        (0.0, SD, "equivalent", True, True),
        (-0.3, SD, "better", False, True),
        (0.3, SD, "worse", False, False),
        (-0.1, 8e-4, "inconclusive", False, True),
        (0.0, 8e-4, "inconclusive", False, False),
    ],
)
def test_requirements(delta, sd, verdict, equivalent, not_worse):
    result = compare(arm("a", sd=sd), arm("b", pct(delta), sd=sd))
    assert (result.verdict, result.meets("equivalent"), result.meets("not-worse")) == (
        verdict,
        equivalent,
        not_worse,
    )


def test_not_worse_needs_a_direction():
    with pytest.raises(InputError, match="no known good direction"):
        compare(arm("a", metric="accuracy"), arm("b", metric="accuracy")).meets("not-worse")
