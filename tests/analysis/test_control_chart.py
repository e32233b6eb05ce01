import numpy as np
import pytest

from twinrun.analysis.nightly.control_chart import Night, replay

SD = 1e-3
CALM = [0.0, 1, -1, 0.5, -0.5, 1.2, -1.2, 0, 0.3, -0.3, 0.8, -0.8]


def states(sds, accepted=None):
    nights = [
        Night({"window": 1 + SD * deviation}, index == accepted)
        for index, deviation in enumerate([*CALM, *sds])
    ]
    return [reading.state for reading in replay(nights)][len(CALM) :]


def test_it_learns_for_8_nights_and_is_then_steady():
    readings = replay([Night({"window": SD * deviation}) for deviation in CALM])
    assert [reading.state for reading in readings] == ["learning"] * 8 + ["steady"] * 4


@pytest.mark.parametrize("size", [6, -6])
def test_a_jump_alarms_until_it_is_mended_or_accepted(size):
    assert states([size] * 20) == ["jump"] * 20
    assert states([size, size, 0, 0.5]) == ["jump", "jump", "steady", "steady"]
    assert states([size, size, size + 0.5, 0], accepted=len(CALM) + 1) == ["jump", "steady", "steady", "jump"]


def test_a_slow_drift_is_found_before_any_night_is_a_jump():
    found = states(0.15 * np.arange(1, 20))
    assert next(state for state in found if state != "steady") == "drift" and found[-1] != "steady"


def test_a_gross_change_alarms_while_it_learns_and_does_not_pass_for_noise():
    readings = replay([Night({"window": SD * deviation}) for deviation in [*CALM[:4], 100, *CALM[4:], 6]])
    assert [index for index, reading in enumerate(readings) if reading.alarms] == [4, 13]


@pytest.mark.parametrize(("norm", "state"), [(0.05, "steady"), (0.7, "jump")])
def test_a_guard_alarms_where_the_loss_does_not(norm, state):
    nights = [Night({"window": SD * deviation, "grad_norm": SD * deviation}) for deviation in CALM]
    assert replay([*nights, Night({"window": 0, "grad_norm": norm})])[-1].state == state


@pytest.mark.parametrize(("repeats", "state"), [(1, "learning"), (5, "jump")])
def test_a_recipe_with_no_noise_alarms_on_any_change(repeats, state):
    assert replay([Night({"window": 1}, repeats=repeats), Night({"window": 1.001})])[-1].state == state
