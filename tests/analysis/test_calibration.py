import math

import numpy as np
import pytest
from synthetic_runs import SD, STEPS, arm, changed, edited, run, shortened

from twinrun import InputError, compare, noise_floor
from twinrun.analysis.comparing.calibration import calibrate, splits_of


def test_the_rates_are_those_of_compare():
    runs = arm("r", runs=6, sd=3 * SD, steps=STEPS[49::50])
    rates = calibrate(runs).rates[-1]

    def share(verdicts, shift, margin):
        moved = [changed([replicate], values=replicate.values * math.exp(shift))[0] for replicate in runs]
        found = [
            compare([runs[i] for i in first], [moved[i] for i in second], margin_pct=margin).verdict
            in verdicts
            for first, second in splits_of(range(6), 3, 400)
        ]
        return pytest.approx(100 * np.mean(found))

    assert (rates.runs_per_arm, rates.splits) == (3, 20)
    assert rates.false_alarms_pct == share(("better", "worse"), 0, 1e-9)
    assert rates.power_pct == share(("worse",), 9 * SD, 1e-9)
    assert rates.equivalent_pct == share(("equivalent",), 0, 0.1)
    assert rates.false_equivalent_pct == share(("equivalent",), math.log1p(0.001), 0.1)


@pytest.mark.parametrize(("floor_sd", "too_low"), [(SD / 10, True), (SD, False)])
def test_a_floor_that_is_too_low_shows_as_false_alarms(floor_sd, too_low):
    rates = calibrate(arm("r", runs=5), floor=noise_floor([arm("f", runs=8, sd=floor_sd)])).rates[0]
    assert (rates.runs_per_arm, rates.false_alarms_pct > 20) == (1, too_low)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        (arm("r"), "4 or more"),
        (arm("r") + changed(arm("r")), "4 or more"),
        ([*arm("r"), edited(run("x"), 0, np.nan)], "'x' went non-finite"),
        ([*arm("r"), shortened(run("x"), 100)], "'x' shares only"),
    ],
)
def test_reruns_that_cannot_calibrate(runs, message):
    with pytest.raises(InputError, match=message):
        calibrate(runs)
