"""The benchmarks' error rates, at sizes that CI can afford."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import twinrun

pytestmark = pytest.mark.slow
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TRIALS = 1000
# Three standard errors of a rate of 5 %.
SLACK = 3 * (5 * 95 / TRIALS) ** 0.5


def script(name):
    return SimpleNamespace(**runpy.run_path(str(BENCHMARKS / f"{name}.py")))


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [("sequential", [4]), ("sequential_equivalence", [4]), ("family", []), ("contrasts", [False])],
)
def test_simulated_false_verdicts(experiment, settings):
    _, ours, _, plain = getattr(script("simulations"), experiment)(
        np.random.default_rng(0), TRIALS, *settings
    )
    assert ours < min(5 + SLACK, plain)


@pytest.mark.parametrize("training", [False, True])
def test_simulated_coverage_of_the_lag(training):
    coverage = script("simulations").lag_coverage(np.random.default_rng(0), TRIALS, training, 20)[1]
    assert coverage == pytest.approx(95, abs=SLACK)


@pytest.mark.parametrize("size", [2, 3])
def test_simulated_false_alarms_and_power(size):
    """These need no data. The powers are those of the noncentral t, for 3 sd."""
    simulations, random = script("simulations"), np.random.default_rng(size)

    def rate(shift, verdicts):
        arms = (
            (simulations.arm(random, size), simulations.arm(random, size, shift=shift)) for _ in range(TRIALS)
        )
        return 100 * np.mean([twinrun.compare(*pair, margin_pct=1e-9).verdict in verdicts for pair in arms])

    assert rate(0, ("better", "worse")) == pytest.approx(5, abs=SLACK)
    assert rate(3 * simulations.SD, ("worse",)) == pytest.approx({2: 38, 3: 78}[size], abs=6)


def test_real_reruns():
    verdicts = script("verdicts")
    if not (verdicts.DATA / "replicates.csv").is_file():
        pytest.skip("the real reruns are not at ../shared/data")
    sets = verdicts.load()

    def rates(size, floor):
        return verdicts.error_rates(sets, verdicts.ours(floor), size, floor, splits=10).mean(axis=0)

    false_alarms, power = rates(3, False)
    assert 3 <= false_alarms <= 7 and power >= 70
    assert 2.5 <= rates(1, True)[0] <= 7.5
    assert rates(2, True)[1] >= 67


def test_noise_that_is_not_what_it_seems():
    cases = script("false_noise")
    for label in cases.CASES | cases.MISSED_CASES:
        assert cases.rates(label, np.random.default_rng(0), 100)[0] <= 12, label


def test_nightly_alarms_and_the_public_floor_on_real_reruns(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    nightly, public = script("nightly"), script("public_noise")
    if not (nightly.DATA / "replicates.csv").is_file():
        pytest.skip("the real reruns are not at ../shared/data")
    sets, series = nightly.load(), public.series_of(nightly.DATA)
    large = [reruns for reruns in sets if len(reruns.runs) >= nightly.NIGHTS]
    false_alarms, jumps, _ = nightly.alarm_rates(large, 100)[0]
    assert false_alarms <= 1.5 and jumps >= 90
    assert public.false_alarms(sets, series, "series", None, 5)[:, 0].mean() <= 5
    assert public.table(sets, series) == (public.files("twinrun.analysis.stats") / public.TABLE).read_text()
