"""What stops a comparison at an early look, and what the looks leave for the test at the end."""

import math

import numpy as np
import pytest
from synthetic_runs import SD, STEPS, arm, as_json, changed, edited, pct, twin, warned

from twinrun import compare
from twinrun.analysis.comparing.early import early_stop, early_windows, needs_another_pair
from twinrun.analysis.comparing.family import holm
from twinrun.analysis.comparing.procedure import measured
from twinrun.analysis.stats.looks import Looks
from twinrun.formats.results import EarlyStop

SE = SD * math.sqrt(2 / 3)
T_AT_HALF_A_PERCENT = 5.5976
"""Two-sided, with 4 degrees of freedom."""


def so_far(baseline, candidate, window="501:1000", level=0.005):
    at = EarlyStop(step=1000, last_step=10_000, level=level)
    return measured(baseline, candidate, window=window, early_look=at)


def look(baseline, candidate):
    return early_stop([so_far(baseline, candidate)])


@pytest.mark.parametrize(("shift", "stops"), [(0.3, True), (0.11, False)])
def test_one_pair_of_twins_stops_by_its_scatter(shift, stops):
    assert bool(look([twin("a")], [twin("b", pct(shift))])) == stops


@pytest.mark.parametrize(("shift", "adds"), [(0.3, True), (0.05, False)])
def test_one_pair_with_few_points_asks_for_another_only_beyond_the_margin(shift, adds):
    windows = [so_far([twin("a")], [twin("b", pct(shift))], "996:1000")]
    assert (early_stop(windows), needs_another_pair(windows)) == (None, adds)


@pytest.mark.parametrize(("sign", "word"), [(1, "higher"), (-1, "lower")])
def test_only_an_interval_wholly_beyond_the_margin_stops(sign, word):
    edge = pct(sign * 0.1) + sign * T_AT_HALF_A_PERCENT * SE
    assert look(arm("a"), arm("b", edge - sign * SE / 20)) is None

    stored = as_json(look(arm("a"), arm("b", edge + sign * SE / 20)))
    stop = stored["stopped_early"]
    assert (stored["verdict"], stop["step"], stop["last_step"], stop["level"]) == (word, 1000, 10_000, 0.005)
    assert min(map(abs, stop["ci"])) == pytest.approx(0.1, rel=0.02)
    assert stored["meets"] == {"equivalent": False, "not-worse": False, "no-regression": False}
    assert [stored[key] for key in ("lag", "last_tenth", "largest_regression")] == [None] * 3


def test_a_certain_difference_within_the_margin_and_unknown_noise_do_not_stop():
    assert look(arm("a", sd=1e-7), arm("b", pct(0.09), sd=1e-7)) is None
    assert look(arm("a", sd=0), arm("b", pct(5), sd=0)) is None


def test_the_first_look_finds_a_delta_that_cancels_in_its_latest_window():
    windows = early_windows(0, 1000, is_first=True)
    assert windows == ["501:1000", "251:500", "126:250"]
    assert early_windows(100, 110, is_first=True) == ["106:110", "103:105"]
    assert early_windows(0, 20, is_first=False) == ["11:20"]

    def stop(candidate):
        return early_stop([so_far(arm("a"), candidate, window, 0.002) for window in windows])

    found = stop(arm("b", np.where(STEPS <= 750, -0.01, 0.01)))
    assert (found.verdict, found.window.text) == ("lower", "251:500")
    assert stop(arm("b")) is None


def test_a_stop_says_nothing_of_the_last_tenth():
    late = STEPS > 900
    baseline = changed(arm("a"), guards={"grad_norm": np.ones(1000)})
    candidate = changed(
        arm("b", np.where(late, pct(-1), pct(1))), guards={"grad_norm": np.where(late, 1.55, 1.0)}
    )
    assert len([warning for warning in compare(baseline, candidate).warnings if "last 10 %" in warning]) == 2
    assert not warned(look(baseline, candidate), "last 10 %")


@pytest.mark.parametrize(
    ("since", "value", "stops"), [(995, math.nan, True), (300, 50.0, True), (900, 50.0, False)]
)
def test_a_divergence_stops_unless_it_could_be_a_spike(since, value, stops):
    first, *others = arm("b")
    stopped = look(arm("a"), [edited(first, slice(since, None), value), *others])
    assert (stopped and stopped.verdict) == ("diverged" if stops else None)
    assert not stops or not any(as_json(stopped)["meets"].values())


@pytest.mark.parametrize(("t", "verdict"), [(2.9, "inconclusive"), (3.1, "worse")])
def test_the_end_tests_a_difference_at_what_is_left(t, verdict):
    # The critical values are 2.78 at 5 % and 3.00 at 4 %.
    plain = compare(arm("a"), arm("b", t * SE), margin_pct=1e-6)
    after = measured(arm("a"), arm("b", t * SE), margin_pct=1e-6, looks=Looks(spent_early=0.01))
    assert (plain.verdict, after.verdict) == ("worse", verdict)
    assert "tested at 4 %" in as_json(after)["notes"][-1]


def test_added_runs_share_what_is_left_and_equivalence_keeps_its_level():
    plain = compare(arm("a"), arm("b", SE), max_runs=5)
    after = measured(arm("a"), arm("b", SE), looks=Looks(5, from_one_pair=True, spent_early=0.01))
    assert after.tests.different == pytest.approx(plain.tests.different / 0.6)
    assert (after.tests.equivalent, after.tests.level) == (plain.tests.equivalent, plain.tests.level)


def test_a_stopped_comparison_still_counts_against_equivalence():
    alone = compare(arm("a"), arm("b", SE))
    (beside,) = holm([alone], stopped=1)
    assert (beside.tests.different, beside.tests.equivalent) == (
        alone.tests.different,
        2 * alone.tests.equivalent,
    )
