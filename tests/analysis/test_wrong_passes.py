"""Each way in which a gate could pass what was not compared, beside a sound twin that must pass."""

import dataclasses
import re

import numpy as np
import pytest
from sample_logs import megatron_log, write
from synthetic_runs import SD, STEPS, arm, as_json, changed, curve, pct, run, shortened, warned, with_guard

from twinrun import InputError, Run, compare, noise_floor, read
from twinrun.analysis.comparing.contrast import contrast

GATES = ("equivalent", "not-worse")
STEADY = [1.0, 1.01, 0.99]


def passed(result):
    return [gate for gate in GATES if result.meets(gate)]


def cut(runs, points):
    return [shortened(replicate, points) for replicate in runs]


def advised_window(result):
    return re.search(r"--window (\S+)\.", result.reason)[1]


@pytest.mark.parametrize(("shift", "whole"), [(0.0, "equivalent"), (-0.3, "better")])
def test_candidates_that_crash_pass_only_for_the_stretch_that_is_asked_for(shift, whole):
    baseline, candidate = arm("a"), arm("b", pct(shift))
    crashed = compare(baseline, cut(candidate, 810))
    assert (crashed.verdict, passed(crashed), advised_window(crashed)) == ("inconclusive", [], "405:810")
    asked = compare(baseline, cut(candidate, 810), window=advised_window(crashed))
    assert asked.verdict == compare(baseline, candidate).verdict == whole and asked.meets("not-worse")
    assert passed(compare(baseline, cut(candidate, 810), window="50%:100%")) == []


def test_a_candidate_that_is_worse_until_it_crashes_is_worse():
    result = compare(arm("a"), cut(arm("b", pct(0.3)), 300))
    assert (result.verdict, "only part of training" in result.reason) == ("worse", True)


@pytest.mark.parametrize("equal", [False, True])
@pytest.mark.parametrize(
    ("plan", "passes"),
    [
        ({"planned_steps": 1000}, False),
        ({"planned_steps": 1000, "ended_on_purpose": True}, True),
        ({"planned_steps": 30}, True),
        ({}, True),
    ],
)
def test_runs_that_all_die_early(plan, passes, equal):
    baseline = arm("a", steps=STEPS[:30], **plan)
    result = compare(baseline, changed(baseline) if equal else arm("b", steps=STEPS[:30], **plan))
    assert (bool(passed(result)), "30 of a planned 1,000" not in result.reason) == (passes, passes)


@pytest.mark.parametrize(
    ("steps", "planned", "passes"),
    [(STEPS[99::100], 1050, True), (STEPS[99::100], 1100, False), (np.arange(20), 20, True)],
)
def test_a_run_may_finish_between_two_logged_points(steps, planned, passes):
    arms = (arm(name, steps=steps, planned_steps=planned) for name in "ab")
    assert compare(*arms).meets("equivalent") == passes


@pytest.mark.parametrize("kept", [STEPS > 950, (STEPS < 400) | (STEPS > 950)])
def test_a_log_that_lacks_most_of_the_window(kept):
    arms = arm("a"), arm("b", steps=STEPS[kept])
    result = compare(*arms)
    assert (passed(result), advised_window(result)) == ([], "951:1000")
    assert compare(*arms, window="951:1000").meets("equivalent")
    assert compare(arm("a"), arm("b", steps=STEPS[499::500], sampling="single_step")).meets("equivalent")


@pytest.mark.parametrize("factor", [1, 100])
def test_a_grad_norm_that_explodes_at_the_end(factor):
    result = compare(
        with_guard(arm("a"), STEADY), arm("b", guards={"grad_norm": np.where(STEPS > 990, factor, 1.0)})
    )
    assert (bool(passed(result)), not warned(result, "in the last 10 %")) == (factor == 1, factor == 1)


@pytest.mark.parametrize("slower", [0.0, 0.01])
def test_a_copy_of_the_baselines_log_is_called_one(slower):
    result = compare([run("a", step_seconds=STEPS)], [run("b", step_seconds=STEPS + slower)])
    assert (passed(result), warned(result, "is a copy")) == (list(GATES) if slower else [], not slower)


def test_one_short_baseline_does_not_hide_a_climb():
    baseline = [*arm("a")[:2], shortened(arm("a")[2], 820)]
    assert passed(compare(baseline, arm("b", pct(15) * (STEPS > 820)))) == []


@pytest.mark.parametrize("window", [None, "700:1430"])
def test_a_shorter_schedule_is_not_better_for_being_ahead_half_way(window):
    def schedule(name, end, offset):
        return arm(name, offset, steps=[*range(0, end, 250), end], metric="val_loss")

    result = compare(schedule("a", 1480, 0), schedule("b", 1430, pct(-0.5)), window=window)
    assert (result.verdict, passed(result)) == ("inconclusive", [])


@pytest.mark.parametrize("last", [100, 10, 1])
@pytest.mark.parametrize("before", [0.0, -3.0])
def test_candidates_that_end_higher_do_not_pass(before, last):
    def ending(rises):
        offsets = [np.where(1000 - last < STEPS, pct(rise), pct(before)) for rise in rises]
        return [run(f"b{i}", offset + SD * (i - 1)) for i, offset in enumerate(offsets)]

    climbing = compare(arm("a"), ending([2, 3, 5]))
    assert passed(climbing) == [] and climbing.verdict != "better"
    assert compare(arm("a"), ending([before] * 3)).meets("not-worse")


@pytest.mark.parametrize("levels", [[1, 2, 4], [1, 10, 100], [1, 1, 100], [0.1, 1, 10]])
def test_a_noisy_candidate_does_not_excuse_its_own_grad_norm(levels):
    result = compare(with_guard(arm("a"), STEADY), with_guard(arm("b"), levels))
    assert (result.verdict, passed(result), warned(result, "guard grad_norm")) == ("equivalent", [], True)


def test_a_noisy_baseline_does():
    result = compare(with_guard(arm("a"), [0.8, 1, 1.25]), with_guard(arm("b"), [1, 1.2, 1.4]))
    assert (as_json(result)["guards"][0]["status"], result.meets("equivalent")) == ("noisy", True)


@pytest.mark.parametrize("guards", [{}, {"grad_norm": np.where(STEPS < 600, 1.0, np.nan)}])
def test_a_guard_that_one_arm_lacks_fails_until_it_is_skipped(guards):
    arms = with_guard(arm("a"), STEADY), arm("b", guards=guards)
    assert (passed(compare(*arms)), as_json(compare(*arms))["guards_in_some_runs"]) == ([], ["grad_norm"])
    assert compare(*arms, skip_guards=["grad_norm"]).meets("equivalent")
    with pytest.raises(InputError, match="guards to skip"):
        compare(*arms, skip_guards=["loss"])


def test_guards_that_no_run_has_are_named():
    result = compare(with_guard(arm("a"), STEADY), with_guard(arm("b"), STEADY))
    assert (as_json(result)["guards_not_found"], result.meets("equivalent")) == (["param_norm"], True)


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [(0, 3, "diverged"), (0, 1, "inconclusive"), (3, 3, "inconclusive"), (1, 0, "equivalent")],
)
def test_runs_that_went_non_finite_and_were_restarted(ours, theirs, verdict):
    def restarted(runs, number):
        return [*changed(runs[:number], replayed_non_finite=(400.0,)), *runs[number:]]

    result = compare(restarted(arm("a"), ours), restarted(arm("b"), theirs))
    assert (result.verdict, "non-finite at step 400" in result.reason) == (verdict, bool(theirs))
    assert bool(passed(result)) == (not theirs)


def test_a_non_finite_grad_norm_is_the_stated_cause():
    result = compare([run("a")], [run("b", non_finite_gradient=1000.0)])
    assert (result.verdict, "non-finite grad norm at step 1,000" in result.reason) == ("diverged", True)


def written(original, values, **fields):
    return dataclasses.replace(Run.from_arrays(original.steps, values, name=original.name), **fields)


@pytest.mark.parametrize(
    "save", [lambda v: v.round(2), lambda v: v.round(6), np.float32, np.float16], ids=["2", "6", "32", "16"]
)
def test_one_run_at_two_precisions_is_refused(save):
    first, second = arm("a", runs=2, sd=1e-2)
    for use in (lambda runs: compare(runs, arm("b")), lambda runs: noise_floor([runs])):
        with pytest.raises(InputError, match="same run, not replicates"):
            use([first, written(second, save(first.values))])
        use([first, written(second, save(second.values))])


def test_python_refuses_jobs_in_one_file_as_the_command_does(tmp_path):
    path = write(tmp_path, megatron_log(range(1, 41)) + megatron_log(range(1, 41), 0.3))
    others = [run(f"b{i}", i * SD, steps=STEPS[:40], metric="lm loss") for i in range(2)]
    with pytest.raises(InputError, match="need not be replicates"):
        compare(read(path), others)
    assert compare(read(f"{path}#1") + read(f"{path}#2"), others).ci_pct


def test_python_refuses_segments_as_the_command_does():
    with pytest.raises(InputError, match="segments of one restarted run"):
        compare([run("a0", steps=STEPS[:600]), run("a1", steps=STEPS[500:])], arm("b"))


@pytest.mark.parametrize(
    ("ranks", "replicates"),
    [
        (lambda i: {"location": f"/job/rank_{i}.csv"}, lambda i: {"location": f"/job{i}/rank_{i}.csv"}),
        (lambda i: {"settings": {"rank": str(i)}}, lambda i: {"settings": {"rank": "0"}}),
        (lambda i: {"guards": {"grad_norm": STEPS}}, lambda i: {"guards": {"grad_norm": STEPS + i}}),
    ],
)
def test_one_file_a_rank_is_refused(ranks, replicates):
    batches = np.random.default_rng(0).normal(0, 0.02, (3, STEPS.size))
    with pytest.raises(InputError, match="two ranks of one run"):
        compare([run(f"a{i}", batches[i], **ranks(i)) for i in range(3)], arm("b"))
    assert compare([run(f"a{i}", batches[i], **replicates(i)) for i in range(3)], arm("b")).ci_pct


def test_forks_are_replicates_only_where_both_arms_share_the_history():
    def forks(name, parent):
        return [run(f"{name}{i}", parent + SD * (i - 1) * (STEPS > 700)) for i in range(3)]

    with pytest.raises(InputError, match="equal up to step 700"):
        compare(forks("a", 0), forks("b", 5 * SD))
    assert compare(forks("a", 0), forks("b", 0.1 * SD * (STEPS > 700))).verdict == "equivalent"


@pytest.mark.parametrize("means", [True, False])
def test_logs_on_two_grids_that_may_hold_interval_means(means):
    def logged(runs, every):
        rows = [replicate.values.reshape(-1, every) for replicate in runs]
        return [Run.from_arrays(STEPS[every - 1 :: every], r.mean(1) if means else r[:, -1]) for r in rows]

    assert compare(logged(arm("a"), 10), logged(arm("b"), 50)).verdict == (
        "inconclusive" if means else "equivalent"
    )
    assert compare(logged(arm("a"), 10), logged(arm("b", pct(2)), 50)).verdict == "worse"


@pytest.mark.parametrize(("shift", "verdict"), [(4 * SD, "inconclusive"), (20 * SD, "worse")])
def test_two_runs_that_land_together_are_not_taken_for_a_quiet_arm(shift, verdict):
    result = compare(arm("a", runs=10), arm("b", shift / 2, runs=2, sd=SD / 10), margin_pct=1e-6)
    assert result.verdict == verdict


@pytest.mark.parametrize(("digits", "verdict"), [(2, "inconclusive"), (4, "identical")])
def test_curves_that_are_equal_as_printed(digits, verdict):
    steps = STEPS[249::250]
    arms = ([Run.from_arrays(steps, curve(steps).round(digits))] for _ in "ab")
    assert compare(*arms).verdict == verdict


@pytest.mark.parametrize(("digits", "verdict"), [(2, "inconclusive"), (6, "equivalent")])
def test_rounding_widens_the_interval(digits, verdict):
    def printed(name):
        runs = arm(name, steps=STEPS[99::100], sd=3e-4)
        return [written(replicate, replicate.values.round(digits)) for replicate in runs]

    assert compare(printed("a"), printed("b")).verdict == verdict


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(("gap", "verdict"), [(1e-6, "equivalent"), (5e-4, "inconclusive")])
def test_deterministic_arms_that_agree_far_inside_the_margin(gap, verdict, paired):
    seeds = [0.01 * i * paired for i in range(3)]
    blip = gap * (1 + (STEPS == 700))
    timed = list(enumerate(seeds))
    arms = ([run("r", seed + d, step_seconds=STEPS + i) for i, seed in timed] for d in (0, blip))
    result = compare(*arms, paired=paired)
    assert (result.verdict, warned(result, "spike")) == (verdict, False)
    assert ("Give each pair of runs a new seed" in result.reason) == (
        verdict == "inconclusive" and not paired
    )


def test_a_copy_does_not_make_a_lone_run_a_deterministic_arm():
    lone = [run("b", 1e-5)]
    assert compare(arm("a", sd=1e-5), lone + changed(lone)).verdict == "inconclusive"


def test_a_contrast_of_comparisons_that_stopped_at_different_looks():
    def pairs(name, deltas):
        arms = ([run(name, 0.03 * i + side * d) for i, d in enumerate(deltas)] for side in (0, 1))
        return compare(*arms, paired=True, max_runs=4)

    result = contrast(pairs("a", [0.01, 0.01001]), pairs("b", [1e-9, 2e-5, 1e-3, -3e-3]))
    assert (result.verdict, pct(result.delta_pct)) == ("higher", pytest.approx(0.009995, rel=1e-5))
    assert "2 seeds that both" in result.notes[-1]
