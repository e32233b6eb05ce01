import numpy as np
import pytest
from synthetic_runs import STEPS, arm, as_json, curve, edited, pct, run

from twinrun import InputError, Run, compare
from twinrun.analysis.checks.other_metrics import movements
from twinrun.analysis.stats.public_noise import public_sets


def first_difference(baseline, candidate, **options):
    return as_json(compare([baseline], [candidate], **options))["first_difference"]


@pytest.mark.parametrize(
    ("candidate", "step", "delta", "pattern"),
    [
        (run("b", pct(2)), 1, 2, "first_step"),
        (run("b", pct(0.05) * (STEPS > 1)), 2, 0.05, "first_update"),
        (run("b", 1e-7 * (STEPS - 4).clip(min=0) ** 1.5), 5, 1e-5, "rounding"),
        (run("b", pct(1) * (STEPS > 601), resumed_at=(601,)), 602, 1, "resume"),
        (run("b", pct(1), steps=STEPS[600:]), 601, 1, "resume"),
        (run("b", pct(1) * (STEPS > 601)), 602, 1, "sudden"),
        (run("b", pct(1) * (STEPS == 602)), 602, 1, "logging"),
        (run("b", pct(1), steps=STEPS[99::100], sampling="single_step"), 100, 1, "already_apart"),
    ],
)
def test_where_two_runs_part_and_what_that_suggests(candidate, step, delta, pattern):
    found = first_difference(run("a"), candidate)
    assert (found["step"], found["pattern"]) == (step, pattern)
    assert found["delta_pct"] == pytest.approx(delta, rel=1e-3)


def test_equal_runs_and_a_copy_with_fewer_digits_never_part():
    assert first_difference(run("a"), run("b")) is None
    assert first_difference(run("a"), Run.from_arrays(STEPS, curve(STEPS).round(3))) is None


@pytest.mark.parametrize(("offset", "step"), [(0, 700), (pct(1) * (STEPS >= 5), 5)])
def test_a_run_that_diverged_still_says_where_it_parted(offset, step):
    assert first_difference(run("a"), edited(run("b", offset), slice(699, None), np.nan))["step"] == step


def test_the_step_is_a_step_on_an_axis_of_tokens_and_for_replicates():
    arms = (
        arm(name, shift * (STEPS > 30), sd=0, tokens=STEPS * 1e6) for name, shift in (("a", 0), ("b", 0.01))
    )
    found = as_json(compare(*arms))["first_difference"]
    assert (found["step"], found["suggests"]) == (31, None)


@pytest.mark.parametrize(
    ("delta", "words", "public_verdict"),
    [
        (3, "beyond the noise of 10", "worse"),
        (0.3, "of 103", "inconclusive"),
        (3e-4, "even the quietest", "inconclusive"),
    ],
)
def test_a_delta_is_put_beside_public_noise(delta, words, public_verdict):
    arms = [run("a")], [run("b", pct(delta))]
    alone, floored = compare(*arms), compare(*arms, floor="public")
    assert (alone.verdict, words in alone.reason) == ("inconclusive", True)
    assert (floored.verdict, floored.warnings) == (public_verdict, [])
    assert "not this recipe's" in floored.notes[0] and len(public_sets()) == 103


@pytest.mark.parametrize(
    ("metric", "options", "message"),
    [
        ("accuracy", {}, "for losses"),
        ("loss", {"window": "10:20"}, "default window"),
        ("loss", {"margin_abs": 0.1}, "in percent"),
        ("loss", {"floor": "private"}, "or be 'public'"),
    ],
)
def test_the_public_floor_speaks_only_for_what_was_measured(metric, options, message):
    with pytest.raises(InputError, match=message):
        compare([run("a", metric=metric)], [run("b", 0.1, metric=metric)], **{"floor": "public"} | options)


def test_other_metrics_that_moved_are_listed_from_the_earliest():
    changes = {
        "lr": 0 * STEPS,
        "norm": np.log(2) * (STEPS > 900),
        "memory": 0.1 + 0 * STEPS,
        "time": 1.0 * (STEPS == 3),
    }
    moved = movements(
        [(run("a", metric=name), run("b", change, metric=name)) for name, change in changes.items()]
    )
    assert [(movement.metric, movement.first_step) for movement in moved] == [("memory", 1), ("norm", 901)]
    assert moved[1].delta_pct == pytest.approx(100)
