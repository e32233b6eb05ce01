import numpy as np
import pytest
from synthetic_runs import STEPS, arm, as_json, curve, pct

from twinrun import compare


@pytest.mark.parametrize("steps", [STEPS[99:], STEPS[124::125]])
@pytest.mark.parametrize("lag", [40, -40])
def test_a_curve_moved_along_the_axis_gives_that_lag_in_tokens(steps, lag):
    axis = {"steps": steps, "tokens": steps * 1e6}
    moved = np.log(curve(steps - lag) / curve(steps))
    result = as_json(compare(arm("a", **axis), arm("b", moved, **axis)))["lag"]
    assert result["value"] == pytest.approx(lag * 1e6, rel=0.03)
    assert result["ci"][0] < result["value"] < result["ci"][1]


@pytest.mark.parametrize("jitter", [0, 0.02])
def test_a_flat_curve_has_no_lag(jitter):
    flat = np.random.default_rng(0).normal(0, jitter, STEPS.size) - np.log(curve(STEPS) / 3)
    result = as_json(compare(arm("a", flat), arm("b", flat + pct(0.2))))
    assert (result["verdict"], result["lag"]["value"]) == ("worse", None)
    assert "flat" in result["lag"]["reason"]


def test_a_lag_is_not_extrapolated():
    lag = as_json(compare(arm("a"), arm("b", np.log(3))))["lag"]
    assert (lag["value"], "larger" in lag["reason"]) == (None, True)


def test_a_bump_in_the_curve_does_not_turn_the_lag_around():
    bump = np.where((STEPS > 600) & (STEPS < 650), 0.02, 0)
    smooth, bumpy = (
        as_json(compare(arm("a", added), arm("b", added + 0.002)))["lag"]["value"] for added in (0, bump)
    )
    assert bumpy == pytest.approx(smooth, rel=0.25)
