"""Grids, the search over them, the trend and the compute multiplier."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest

from twinrun.analysis.readers.parameter_count import parameter_count
from twinrun.analysis.stats.scaling import fit_trend, matching_compute
from twinrun.analysis.stats.tuning import gain_between_values, gain_from_luck, search
from twinrun.launch.plan.grids import Axis

NOISE = np.array([[-1, 0, 1], [1, -1, 0], [0, 1, -1]]) * 1e-4


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ([1e-2, 1e-3, 3e-3], [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]),
        ([16, 32], [4, 8, 16, 32, 64, 128]),
        ([1, 2], [1, 2, 4, 8]),
        ([0.0, 0.1, 0.2], [0.0, 0.1, 0.2, 0.3, 0.4]),
        ([0.8, 0.9], [0.2, 0.6, 0.8, 0.9, 0.95, 0.975]),
        ([0.7, 0.8, 0.9], [0.5, 0.6, 0.7, 0.8, 0.9]),
        (["linear", "cosine"], ["linear", "cosine"]),
    ],
)
def test_a_grid_goes_on_as_it_began_and_stays_in_its_range(given, values):
    assert Axis.of("x", given, 2).values == values


def test_the_search_widens_only_towards_the_best_and_waits_for_each_new_value():
    losses = {(row, column): (row - 4) ** 2 + (column - 2) ** 2 for row in range(7) for column in range(5)}
    given, ordered = [range(1, 3), range(1, 4)], [True, True]
    found = search(losses, given, ordered)
    assert (found.best, found.edges, len(found.tried)) == ((4, 2), (), 5 * 3)
    waiting = search(
        {place: loss if place[0] < 3 else None for place, loss in losses.items()}, given, ordered
    )
    assert (waiting.best, waiting.waiting) == (None, [(3, 1), (3, 2), (3, 3)])
    cut = search({place: loss for place, loss in losses.items() if place[0] < 4}, given, ordered)
    assert (cut.best, cut.edges) == ((3, 2), (0,))


def test_a_grid_whose_values_all_diverged_widens_to_one_that_does_not():
    losses = {(0,): 3.0, (1,): 2.0, (2,): math.inf, (3,): math.inf, (4,): math.inf}
    assert search(losses, [range(2, 4)], [True]).best == (1,)
    assert search(losses, [range(2, 4)], [False]).best is None


@pytest.mark.parametrize(("best", "gain"), [(10, 0.0), (20, 0.01 * math.log(2) ** 2)])
def test_the_gain_between_values_is_that_of_the_true_minimum(best, gain):
    rates = [1.0, 10.0, 100.0]
    losses = {(index,): 0.01 * math.log(rate / best) ** 2 for index, rate in enumerate(rates)}
    assert gain_between_values(losses, (1,), [rates]) == pytest.approx(gain, abs=1e-6)


@pytest.mark.parametrize(
    ("gaps", "noise", "direction"),
    [
        ([-0.04, -0.03, -0.02], 1, "shrinks"),
        ([0.04, 0.03, 0.02], 1, "shrinks"),
        ([-0.02, -0.03, -0.04], 1, "grows"),
        ([-0.03, -0.031, -0.03], 1, "holds"),
        ([0.0, 0.0, 0.0], 1, "holds"),
        ([-0.04, -0.03, -0.02], 300, "unclear"),
        ([-0.01, 0.01, 0.03], 1, "unclear"),
    ],
)
def test_the_trend_is_that_of_the_gaps_magnitude(gaps, noise, direction):
    deltas = np.array(gaps)[:, None] + noise * NOISE
    assert fit_trend([0, 1, 2], list(deltas), margin=0.001).direction == direction


def test_one_pair_at_each_size_has_no_trend():
    assert fit_trend([0, 1], [np.array([0.1]), np.array([0.2])], margin=0.001) is None


@pytest.mark.parametrize(("loss", "compute"), [(0.85, 10**1.5), (1.1, 0.0), (0.7, math.inf)])
def test_compute_is_read_between_the_sizes_and_never_beyond_them(loss, compute):
    needed = matching_compute([1, 10, 100], np.array([[1.0], [0.9], [0.8]]) + NOISE, np.full(3, loss))
    assert needed.value == pytest.approx(compute, rel=0.01)
    assert needed.low <= compute <= needed.high and needed.high == pytest.approx(needed.low, rel=0.02)


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("number of parameters: 10.65M", 10_650_000),
        ("Model llama3 debugmodel \x1b[31msize: 6,163,712 total parameters", 6_163_712),
        ("  Number of trainable parameters = 124,439,808", 124_439_808),
        ("1.2 M     Trainable params", 1_200_000),
        ("n_params=5000 batch=8", 5000),
        ("iteration 5 | grad norm: 1.5 | params norm: 12.0", None),
        ("hyperparameters: 3", None),
    ],
)
def test_a_printed_number_of_parameters_is_read(tmp_path, line, count):
    (log := tmp_path / "log").write_text(f"starting\n{line}\nstep 1: loss 3.0\n")
    assert parameter_count(log) == count


def test_luck_in_tuning_counts_only_among_values_within_the_noise_of_the_best():
    deltas = [-0.01, 0.01] * 5000
    assert gain_from_luck([1.0, 1.0, math.inf], deltas) == pytest.approx(
        0.01 / math.sqrt(2 * math.pi), rel=0.02
    )
    assert gain_from_luck([1.0, 1.2], deltas) == pytest.approx(0, abs=1e-9)


@pytest.mark.slow
def test_tuned_verdicts_raise_few_false_alarms_and_the_intervals_cover():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/ablations.py"))
    assert benchmark["alarms"](0.01, on_the_grid=False, tries=300)[0] <= 6
    assert benchmark["alarms"](0.01, on_the_grid=False, gap=0.03, tries=50)[0] >= 70
    assert all(90 <= covered <= 99 for covered in benchmark["coverage"]((2, 1, 0.5), tries=300))


@pytest.mark.parametrize("exponent", [0.1, 0.4])
def test_the_interval_from_two_sizes_allows_for_the_bend_that_they_cannot_show(exponent):
    small, needed, large = np.log(1.5 + np.array([1, 3, 10]) ** -exponent)
    reading = matching_compute([1, 10], np.array([[small], [large]]) + NOISE[:2] / 10, np.full(3, needed))
    assert 2 < reading.low < 3 < reading.high < 4


@pytest.mark.parametrize(("luck_at_smallest", "direction"), [([0.03, 0], "unclear"), ([0, 0.03], "shrinks")])
def test_a_trend_that_luck_in_tuning_could_explain_is_unclear(luck_at_smallest, direction):
    deltas, luck = np.array([[-0.06], [-0.04]]) + NOISE[:2], np.array([luck_at_smallest, [0, 0]])
    assert fit_trend([0, 1], list(deltas), 0.001, luck).direction == direction
