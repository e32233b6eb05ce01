import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_runs import as_json, changed, pct, run

from twinrun import InputError, Run, compare

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
MIRROR = {"better": "worse", "worse": "better"}


@st.composite
def arms(draw):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    steps = np.cumsum(random.integers(1, 20, draw(st.integers(12, 60))))
    sd = draw(st.sampled_from([1e-7, 2e-4, 3e-3]))

    def arm(shift):
        return [
            run(
                f"r{i}",
                shift + sd * (random.normal() + random.normal(size=steps.size))[:end],
                steps=steps[:end],
            )
            for i, end in enumerate(
                draw(st.lists(st.integers(steps.size - 2, steps.size), min_size=1, max_size=6))
            )
        ]

    return arm(np.zeros(1)), arm(draw(st.sampled_from([0, 2, -4, 20])) * sd)


@quick
@given(arms())
def test_swapping_the_arms_negates_the_delta(both):
    forward, backward = compare(*both), compare(*both[::-1])
    assert pct(backward.delta_pct) == pytest.approx(-pct(forward.delta_pct), abs=1e-14)
    # Runs that are cut short can be `worse`, and never `better`.
    if not (forward.evidence.bars or backward.evidence.bars):
        assert backward.verdict == MIRROR.get(forward.verdict, forward.verdict)
    if forward.ci_pct:
        assert pct(backward.ci_pct[0]) == pytest.approx(-pct(forward.ci_pct[1]), abs=1e-13)


def assert_same(first, second):
    assert (first.verdict, first.delta_pct) == (second.verdict, pytest.approx(second.delta_pct, abs=1e-10))
    assert first.ci_pct == pytest.approx(second.ci_pct, abs=1e-10)


@quick
@given(arms(), st.floats(1e-6, 1e6))
def test_scaling_every_loss_changes_nothing(both, factor):
    scaled = (
        [changed([replicate], values=replicate.values * factor)[0] for replicate in runs] for runs in both
    )
    assert_same(compare(*both), compare(*scaled))


@quick
@given(arms(), st.data())
def test_reordering_the_runs_changes_nothing(both, data):
    assert_same(compare(*both), compare(*(data.draw(st.permutations(runs)) for runs in both)))


@st.composite
def odd_arms(draw):
    metric = draw(st.sampled_from(["loss", "val_loss", "accuracy"]))
    values = st.sampled_from([1.0, 2.0, 1e-300, 1e30]) | st.floats(2, 2.01)

    def odd_run():
        steps = draw(st.integers(-1, 3)) + draw(st.integers(1, 3)) * np.arange(draw(st.integers(1, 12)))
        plain = Run.from_arrays(steps, [draw(values) for _ in steps], metric=metric)
        tokens = draw(st.sampled_from([None, plain.steps * 2, plain.steps * 3]))
        return changed([plain], tokens=tokens, sampling=draw(st.sampled_from([None, "interval_mean"])))[0]

    return [[odd_run() for _ in range(draw(st.integers(1, 2)))] for _ in range(2)]


@pytest.mark.filterwarnings("error")
@settings(quick, max_examples=200)
@given(odd_arms(), st.sampled_from([None, "0:100%", "2:5"]))
def test_odd_runs_get_strict_json_or_a_refusal(both, window):
    try:
        result = as_json(compare(*both, window=window))
    except InputError as error:
        assert "run" in str(error).lower()
    else:
        assert json.loads(json.dumps(result, allow_nan=False)) == result
