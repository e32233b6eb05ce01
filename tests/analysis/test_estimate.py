import math

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.weightstats import CompareMeans, DescrStatsW, ttost_ind
from synthetic_runs import as_json, curve

from twinrun import Run, compare
from twinrun.analysis.stats.estimate import Noise, estimate


def noisy_arm(random, runs, steps, sd):
    noise = sd * (random.normal(size=(runs, 1)) + random.normal(size=(runs, steps.size)))
    return [Run.from_arrays(steps, curve(steps) * np.exp(row)) for row in noise]


def window_means(runs):
    steps = runs[0].steps
    inside = steps >= steps[-1] / 2
    weights = np.diff(steps, prepend=0)[inside]
    return np.array([np.average(np.log(run.values[inside]), weights=weights) for run in runs])


@pytest.mark.parametrize(
    ("sizes", "usevar"),
    [
        ((2, 2), "pooled"),
        ((3, 3), "pooled"),
        ((4, 4), "pooled"),
        ((4, 1), "pooled"),
        ((5, 5), "unequal"),
        ((3, 4), "unequal"),
        ((10, 3), "unequal"),
    ],
)
def test_intervals_agree_with_statsmodels_on_an_uneven_grid(sizes, usevar):
    random = np.random.default_rng(sizes)
    steps = np.cumsum(random.integers(1, 30, 80)).astype(float)
    baseline, candidate = noisy_arm(random, sizes[0], steps, 1e-3), noisy_arm(random, sizes[1], steps, 3e-3)
    result = compare(baseline, candidate)

    oracle = CompareMeans(DescrStatsW(window_means(candidate)), DescrStatsW(window_means(baseline)))
    for ours, alpha in ((result.ci_pct, 0.05), (as_json(result)["ci90"], 0.1)):
        expected = 100 * np.expm1(oracle.tconfint_diff(alpha, usevar=usevar))
        assert ours == pytest.approx(expected, abs=1e-9, rel=0)
    assert result.tests.different == pytest.approx(oracle.ttest_ind(usevar=usevar)[1], abs=1e-9)


def test_paired_interval_agrees_with_statsmodels():
    random, steps = np.random.default_rng(0), np.arange(10.0, 500, 10)
    baseline, candidate = noisy_arm(random, 4, steps, 1e-3), noisy_arm(random, 4, steps, 1e-3)
    expected = DescrStatsW(window_means(candidate) - window_means(baseline)).tconfint_mean()
    assert compare(baseline, candidate, paired=True).ci_pct == pytest.approx(
        100 * np.expm1(expected), abs=1e-9
    )


def test_one_sided_tests_agree_with_statsmodels():
    baseline, candidate = np.random.default_rng(0).normal(size=(2, 3))
    ours = estimate(baseline, candidate)
    assert max(ours.p_above(-2), ours.p_below(3)) == pytest.approx(ttost_ind(candidate, baseline, -2, 3)[0])


def test_a_floor_adds_its_variance_and_degrees_of_freedom():
    result = estimate(np.array([0.0, 2.0]), np.array([5.0, 6.0]), floor=Noise(1.5, 7))
    sd = math.sqrt((7 * 1.5**2 + 2 + 0.5) / 9)
    assert result.interval() == pytest.approx(stats.t.interval(0.95, 9, loc=4.5, scale=sd))


def test_a_floor_keeps_large_arms_pooled():
    baseline, candidate = np.random.default_rng(0).normal(size=(2, 6))
    assert estimate(baseline, candidate, floor=Noise(1, 5)).df == 15


@pytest.mark.parametrize(("factor", "dropped"), [(0.99, False), (1.01, True)])
def test_the_floor_is_dropped_at_one_percent(factor, dropped):
    values = np.array([-1.0, 0, 1]) * factor * math.sqrt(stats.f.ppf(0.99, 4, 10))
    result = estimate(values, values + 1, floor=Noise(1, 10))
    assert (result.floor_dropped, result.df) == (dropped, 4 if dropped else 14)
