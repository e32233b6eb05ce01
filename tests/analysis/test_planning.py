import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.power import TTestIndPower, TTestPower

from twinrun.analysis.stats.planning import Design


@pytest.mark.parametrize(
    ("floor_df", "runs", "sds"),
    [(0, 2, 5.65), (0, 3, 3.07), (0, 5, 2.02), (0, 10, 1.32), (10, 1, 4.40), (10, 2, 3.05), (10, 10, 1.30)],
)
def test_the_effect_found_with_80_percent_power(floor_df, runs, sds):
    assert Design(1, floor_df).smallest_effect(runs) == pytest.approx(sds, abs=0.006)


@pytest.mark.parametrize(("effect", "runs"), [(0.3, 40), (1, 5), (3, 3), (0, 4)])
def test_power_agrees_with_statsmodels(effect, runs):
    assert Design(1).power_to_find(effect, runs) == pytest.approx(TTestIndPower().power(effect, runs, 0.05))
    assert Design(1, paired=True).power_to_find(effect, runs) == pytest.approx(
        TTestPower().power(effect, runs, 0.05)
    )


@pytest.mark.parametrize(("effect", "runs"), [(0.5, 64), (-1, 17), (3.1, 3), (3, 4), (1e9, 2), (1e-3, None)])
def test_the_fewest_runs_that_find_an_effect(effect, runs):
    assert Design(1).runs_to_find(effect) == runs


@pytest.mark.parametrize(("margin", "runs", "effect"), [(2, 3, 0), (3, 2, 0), (2, 5, 0.7), (2, 8, 2)])
def test_power_to_show_a_margin_agrees_with_simulation(margin, runs, effect):
    baseline, candidate = np.random.default_rng(0).normal(size=(2, runs, 50_000))
    low, high = stats.ttest_ind(candidate + effect, baseline).confidence_interval(0.9)
    simulated = ((low > -margin) & (high < margin)).mean()
    assert Design(1).power_to_show((-margin, margin), runs, effect) == pytest.approx(simulated, abs=0.007)


def test_no_number_of_runs_shows_a_margin_that_the_effect_exceeds():
    assert Design(1).runs_to_show((-1, 1), effect=1.1) is None
