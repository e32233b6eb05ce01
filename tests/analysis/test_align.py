import dataclasses

import numpy as np
import pytest
from synthetic_runs import STEPS, arm, as_json, changed, curve, pct, run, warned

from twinrun import InputError, Run, compare

BATCHES = np.random.default_rng(0).normal(0, 0.03, STEPS.size)


def interval_means(runs, interval, sampling="interval_mean"):
    def means(values):
        return values[: values.size // interval * interval].reshape(-1, interval).mean(axis=1)

    return [
        dataclasses.replace(
            r, steps=r.steps[interval - 1 :: interval], values=means(r.values), sampling=sampling
        )
        for r in runs
    ]


def every(runs, interval, first=None, **fields):
    kept = slice((first or interval) - 1, None, interval)
    return [dataclasses.replace(r, steps=r.steps[kept], values=r.values[kept], **fields) for r in runs]


def test_a_point_weighs_the_distance_from_the_one_before():
    steps = [0, 100, 600, 900, 1000]
    result = compare([run("a", steps=steps)], [run("b", np.array([9, 9, 1, 2, 3]) / 1e3, steps=steps)])
    assert pct(result.delta_pct) == pytest.approx((500 * 1 + 300 * 2 + 100 * 3) / 900e3)


def test_step_0_has_no_weight():
    steps = [0, 10, 20]
    offset = np.array([0.01, 0, 0])
    assert compare([run("a", steps=steps)], [run("b", offset, steps=steps)], window="0:20").delta_pct == 0


def test_the_first_point_after_a_checkpoint_does_not_outweigh_the_rest():
    steps = np.arange(100_001, 100_101)
    result = compare(arm("a", steps=steps), arm("b", pct(0.5) * (steps > steps[0]), steps=steps))
    assert (result.verdict, result.delta_pct) == ("worse", pytest.approx(0.495, abs=1e-3))
    assert as_json(result)["last_tenth"]["points"] == 11


def test_runs_that_do_not_overlap_are_refused():
    with pytest.raises(InputError, match="'a0' ends at step 400 and 'b0' starts at step 601"):
        compare(arm("a", steps=STEPS[:400]), arm("b", steps=STEPS[600:]))


def test_single_steps_are_compared_at_identical_steps():
    result = compare(every(arm("a", BATCHES), 10), every(arm("b", BATCHES + pct(0.2)), 4))
    assert result.delta_pct == pytest.approx(0.2)
    assert warned(result, "only the 50 points")


def test_training_loss_is_never_interpolated():
    with pytest.raises(InputError, match="'a0' and 'b0' were logged at different steps"):
        compare(every(arm("a"), 10), every(arm("b"), 10, first=5))


def test_validation_loss_is_interpolated_with_a_warning():
    baseline = every(arm("a", metric="val_loss"), 50)
    result = compare(baseline, every(arm("b", pct(0.2), metric="val_loss"), 50, first=25))
    assert (result.verdict, result.delta_pct) == ("worse", pytest.approx(0.2, abs=1e-3))
    assert warned(result, "interpolated")
    assert not warned(compare(baseline, every(arm("b", metric="val_loss"), 25)), "interpolated")


def test_the_error_of_interpolation_is_not_a_difference():
    quiet = {"metric": "val_loss", "sd": 1e-6}
    arms = every(arm("a", **quiet), 125), every(arm("b", **quiet), 125, first=60)
    result = compare(*arms, margin_pct=1e-4, window="450:875")
    assert result.ci_pct[0] * result.ci_pct[1] > 0
    assert (result.verdict, "interpolation" in result.reason) == ("inconclusive", True)


def test_interval_means_are_not_compared_with_single_steps():
    with pytest.raises(InputError, match="'a0' logs means over an interval and run 'b0' logs single steps"):
        compare(interval_means(arm("a"), 10), arm("b", sampling="single_step"))


def test_a_mean_over_one_step_is_a_single_step():
    assert compare(arm("a", sampling="interval_mean"), arm("b", sampling="single_step")).warnings == []


@pytest.mark.parametrize(("first", "second"), [(10, 50), (10, 25), (1, 20)])
def test_interval_means_are_binned_exactly(first, second):
    result = compare(
        interval_means(arm("a", BATCHES), first), interval_means(arm("b", BATCHES + pct(0.2)), second)
    )
    assert result.delta_pct == pytest.approx(0.2, abs=1e-9)
    assert warned(result, "bins")


def test_interval_means_that_cannot_be_binned_are_refused():
    with pytest.raises(InputError, match="seldom end together"):
        compare(interval_means(arm("a"), 7), interval_means(arm("b"), 100))
    gapped = [
        dataclasses.replace(r, steps=np.delete(r.steps, 70), values=np.delete(r.values, 70))
        for r in interval_means(arm("a"), 10)
    ]
    with pytest.raises(InputError, match="'a0' has gaps"):
        compare(gapped, interval_means(arm("b"), 50))


def test_a_log_that_does_not_say_how_it_samples():
    assert warned(compare(interval_means(arm("a"), 10), every(arm("b"), 10)), "does not say what it logs")
    with pytest.raises(InputError, match=r"'b0' is logged less often .* much smoother"):
        compare(arm("a", BATCHES), interval_means(arm("b", BATCHES), 20, sampling=None))


def trained_on(prefix, batch, offset=0.0, axis="tokens"):
    """Each step's loss is that of the middle of its batch, whatever the batch size."""
    steps = np.arange(1.0, 1e6 // batch + 1)
    bend = np.log(curve((steps - 0.5) * batch / 1000) / curve(steps))
    return arm(prefix, offset + bend, steps=steps, **{axis: steps * batch})


@pytest.mark.parametrize(("batch", "axis"), [(2000, "tokens"), (1500, "samples"), (1013, "tokens")])
def test_other_batch_sizes_are_aligned_on_data_seen(batch, axis):
    result = compare(trained_on("a", 1000, axis=axis), trained_on("b", batch, pct(0.2), axis))
    assert (as_json(result)["axis"], result.delta_pct) == (axis, pytest.approx(0.2, abs=1e-3))


def test_a_window_in_steps_needs_one_batch_size():
    with pytest.raises(InputError, match="different numbers of tokens a step"):
        compare(trained_on("a", 1000), trained_on("b", 2000), window="100:400")


def test_packed_batches_of_nearly_one_size_are_compared_at_identical_steps():
    steps = STEPS[9::10]
    baseline = arm("a", BATCHES[9::10], steps=steps, tokens=steps * 4096 - 17)
    result = compare(baseline, arm("b", BATCHES[9::10] + pct(0.2), steps=steps, tokens=steps * 4096 - 5))
    assert (as_json(result)["axis"], result.delta_pct) == ("tokens", pytest.approx(0.2))


@pytest.mark.parametrize("tokens", [None, STEPS // 10, np.where(STEPS == 5, np.nan, STEPS)])
def test_falling_back_from_tokens_to_steps_is_said(tokens):
    result = compare(arm("a", tokens=STEPS * 8), changed(arm("b"), tokens=tokens))
    assert (as_json(result)["axis"], warned(result, "'b0' has no rising count of tokens")) == ("steps", True)


def test_one_final_value_a_run_is_enough():
    def finals(*values):
        return [Run.from_arrays([1000], [value]) for value in values]

    assert compare(finals(3.280, 3.281, 3.279), finals(3.290, 3.291, 3.292)).verdict == "worse"
