import numpy as np
import pytest
from synthetic_runs import STEPS, arm, as_json, edited, run, shortened

from twinrun import compare, noise_floor


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("index", [3, 700, 999])
def test_a_non_finite_value_anywhere_is_divergence(value, index):
    baseline = arm("a")
    baseline[1] = edited(baseline[1], index, value)
    result = compare(baseline, arm("b", steps=STEPS[:900]))
    assert (result.verdict, result.delta_pct, result.ci_pct) == ("diverged", None, None)
    assert as_json(result)["diverged"] == [{"run": "a1", "step": index + 1, "cause": "went non-finite"}]
    assert not result.meets("not-worse")


def test_a_run_that_died_before_the_window_is_diverged_and_not_refused():
    dead = edited(shortened(run("b"), 10), 9, np.nan)
    floor = noise_floor([arm("f")], window="500:1000")
    assert compare(arm("a"), [dead], window="500:1000", floor=floor).verdict == "diverged"


def wild(size):
    return np.random.default_rng(0).uniform(0.7, 3, size)


@pytest.mark.parametrize(
    ("offset", "diverged"),
    [
        (np.log(3) * (STEPS > 700), True),
        (np.log(3) * (STEPS > 100), True),
        (np.log(1.3) * (STEPS > 700), True),
        (wild(STEPS.size) * (STEPS > 300), True),
        (np.log(3) * ((STEPS > 700) & (STEPS < 750)), False),
        (np.log(3) * (STEPS == 1000), False),
        (np.log(1.05) * (STEPS > 700), False),
        (np.log(2), False),
    ],
)
def test_a_loss_that_blows_up_must_stay_up(offset, diverged):
    result = compare(arm("a"), [*arm("b", runs=2), run("b2", offset)])
    assert (result.verdict == "diverged") == diverged
    assert ("'b2' blew up" in result.reason) == diverged


def test_the_step_of_a_blow_up_is_named():
    assert "step 701" in compare(arm("a"), [run("b", np.log(3) * (STEPS > 700))]).reason


@pytest.mark.parametrize(("rise", "verdict"), [(1.3, "equivalent"), (3, "diverged")])
def test_a_modest_rise_in_every_run_is_the_recipe(rise, verdict):
    offset = np.log(rise) * (STEPS > 700)
    assert compare(arm("a", offset), arm("b", offset)).verdict == verdict


def test_the_last_validation_alone_can_show_a_blow_up():
    steps = np.arange(0, 1001, 125)
    settings = {"steps": steps, "metric": "val_loss"}
    assert compare(arm("a", **settings), arm("b", 1.0 * (steps == 1000), **settings)).verdict == "diverged"


@pytest.mark.parametrize("points", [20, 100, 1000])
def test_a_very_noisy_loss_is_no_blow_up(points):
    random = np.random.default_rng(points)
    steps = 1000 + np.arange(points)
    runs = [run(f"r{i}", random.normal(0, 0.3, points), steps=steps) for i in range(40)]
    assert compare(runs[:20], runs[20:]).verdict != "diverged"


def test_a_metric_that_should_rise_does_not_blow_up():
    rising = {"offset": STEPS / 500, "metric": "accuracy"}
    assert compare(arm("a", **rising), arm("b", **rising)).verdict == "equivalent"
