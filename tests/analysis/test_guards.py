import numpy as np
import pytest
from synthetic_runs import STEPS, arm, as_json, changed, run, warned, with_guard

from twinrun import compare, noise_floor

STEADY = [1.0, 1.01, 0.99]


@pytest.mark.parametrize("name", ["grad_norm", "param_norm"])
@pytest.mark.parametrize(
    ("levels", "status"),
    [
        (8.4 * np.array(STEADY), "differs"),
        (0.8 * np.array(STEADY), "differs"),
        (1.08 * np.array(STEADY), "close"),
        ([0.7, 1.3, 2.5], "differs"),
    ],
)
def test_a_guard_must_differ_significantly_and_by_a_tenth(name, levels, status):
    result = compare(with_guard(arm("a"), STEADY, name), with_guard(arm("b"), levels, name))
    [guard] = as_json(result)["guards"]
    assert (result.verdict, guard["status"]) == ("equivalent", status)
    assert result.meets("equivalent") == result.meets("not-worse") == (status != "differs")
    assert warned(result, f"guard {name}") == (status != "close")


def test_equal_losses_do_not_hide_a_guard():
    result = compare(with_guard([run("a")], [1]), with_guard([run("b")], [8.4]))
    assert (result.verdict, result.meets("equivalent")) == ("identical", False)
    assert warned(result, "8.4x")


def test_a_floor_tests_a_guard_at_one_run_an_arm():
    floor = noise_floor([with_guard(arm("f"), STEADY)])
    result = compare(with_guard([run("a")], [1]), with_guard([run("b", 1e-5)], [2]), floor=floor)
    assert as_json(result)["guards"][0]["status"] == "differs"


def test_skipped_steps_and_steps_outside_the_window_do_not_count():
    norms = np.where(STEPS < 500, 50.0, 1.0)
    norms[[600, 700, 800]] = np.nan, np.inf, 0
    result = compare(with_guard(arm("a"), [1, 1, 1]), arm("b", guards={"grad_norm": norms}))
    assert as_json(result)["guards"][0]["delta"] == 0


def test_a_guard_that_one_run_lacks_is_named():
    candidate = with_guard(arm("b"), STEADY)
    result = compare(with_guard(arm("a"), STEADY), [*candidate[:2], *changed(candidate[2:], guards={})])
    assert as_json(result)["guards"] == []
    assert warned(result, "grad_norm was not compared: run 'b2'")


@pytest.mark.parametrize(("lost", "passes"), [(slice(600, 800), False), (slice(600, 800, 10), True)])
def test_a_guard_that_is_nan_for_a_long_stretch_passes_no_gate(lost, passes):
    norms = np.ones(STEPS.size)
    norms[lost] = np.nan
    result = compare(with_guard(arm("a"), [1, 1, 1]), arm("b", guards={"grad_norm": norms}))
    assert result.meets("not-worse") == passes
