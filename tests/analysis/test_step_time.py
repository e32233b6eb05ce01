import numpy as np
import pytest
from synthetic_runs import STEPS, arm, as_json, changed, run

from twinrun import compare


def timed(runs, seconds, warm_up=30.0, **fields):
    return [
        changed([replicate], step_seconds=np.where(STEPS <= 100, warm_up, seconds + 0.002 * i), **fields)[0]
        for i, replicate in enumerate(runs)
    ]


def step_time(baseline, candidate, **settings):
    return as_json(compare(baseline, candidate, **settings))["step_time"]


@pytest.mark.parametrize(
    ("seconds", "verdict"), [(2.536, "slower"), (2.5, "faster"), (2.528, "inconclusive")]
)
def test_interleaved_jobs_get_a_verdict(seconds, verdict):
    result = step_time(timed(arm("a"), 2.527), timed(arm("b"), seconds, warm_up=90), interleaved=True)
    assert (result["verdict"], result["candidate_seconds"]) == (verdict, pytest.approx(seconds + 0.002))


@pytest.mark.parametrize(
    ("ranks", "interleaved", "reason"), [("real", False, "interleaved"), ("emulated", True, "emulated")]
)
def test_no_verdict(ranks, interleaved, reason):
    arms = (timed(arm(name), s, settings={"twinrun.ranks": ranks}) for name, s in (("a", 2), ("b", 3)))
    result = step_time(*arms, interleaved=interleaved)
    assert (result["verdict"], result["ci"], result["delta"]) == (None, None, pytest.approx(50, abs=0.1))
    assert reason in result["reason"]


def test_reruns_with_equal_losses_still_count_for_time():
    baseline, candidate = ([run(f"{name}{i}") for i in range(3)] for name in "ab")
    assert step_time(timed(baseline, 2), timed(candidate, 3), interleaved=True)["verdict"] == "slower"


def test_no_step_time_without_it_in_every_log():
    assert step_time(timed(arm("a"), 2), arm("b"), interleaved=True) is None
