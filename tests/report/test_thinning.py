import math

import numpy as np
import pytest
from synthetic_runs import STEPS, arm, edited, pct, run, shortened

from twinrun import compare
from twinrun.analysis.comparing.thinning import DELTA_POINTS, RUN_POINTS, thinned_curves

LONG = np.arange(1.0, 100_001)


def test_a_spike_of_one_step_survives_in_its_own_run_only():
    candidate = arm("b", steps=LONG)
    candidate[1] = edited(candidate[1], 77_777, 40.0)
    calm, spiked, _ = thinned_curves(compare(arm("a", steps=LONG), candidate)).candidate
    assert len(spiked.x) == RUN_POINTS
    assert spiked.x[spiked.max.index(40.0)] == pytest.approx(77_778, abs=LONG.size / RUN_POINTS)
    assert max(calm.max[1:]) < 4


def test_a_short_run_is_kept_whole():
    short = run("a", steps=STEPS[:50])
    [curve] = thinned_curves(compare([short], [run("b", 0.1, steps=STEPS[:50])])).baseline
    assert (curve.x, curve.max) == (short.steps.tolist(), None)
    assert curve.mean == pytest.approx(short.values, rel=1e-6)


def test_the_delta_curve_averages_to_the_verdicts_delta():
    growing = [run(f"b{i}", pct(0.4) * STEPS / 1000 + 1e-4 * i) for i in range(3)]
    baseline = arm("a")
    # A copy counts once in the verdict, and so in the curve.
    result = compare(
        [*baseline, edited(run("copy"), slice(None), baseline[0].values)], growing, window="501:1000"
    )
    delta = thinned_curves(result).delta
    assert len(delta.x) == DELTA_POINTS
    assert np.mean(delta.mean[50:]) == pytest.approx(result.delta_pct, abs=1e-4)


def test_a_paired_run_is_drawn_against_its_partner():
    baseline = [run(f"a{i}", 0.05 * i) for i in range(3)]
    candidate = [run(f"b{i}", 0.05 * i + pct(0.1 * (i + 1))) for i in range(3)]
    delta = thinned_curves(compare(baseline, candidate, paired=True)).delta
    assert (delta.baseline, [row[0] for row in delta.candidate]) == ([], pytest.approx([0.1, 0.2, 0.3]))


def test_a_divergence_is_placed_on_the_axis_and_ends_the_delta():
    baseline, broken = (
        run("a", tokens=STEPS * 10),
        edited(run("b", tokens=STEPS * 10), slice(600, None), math.inf),
    )
    curves = thinned_curves(compare([baseline], [broken]))
    assert [curves.of(role)[0].diverged_at for role in ("baseline", "candidate")] == [None, 6010]
    assert (curves.axis, curves.delta.end) == ("tokens", 6000)


@pytest.mark.parametrize(
    "other", [shortened(run("b"), 1), run("b", steps=STEPS + 0.5)], ids=["at once", "apart"]
)
def test_diverged_runs_with_no_common_points_have_no_delta(other):
    assert thinned_curves(compare([run("a")], [edited(other, -1, math.nan)])).delta is None
