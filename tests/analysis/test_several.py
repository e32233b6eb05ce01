"""Final values, several candidates, several metrics, and the gate that fails only on what is shown."""

import numpy as np
import pytest
from synthetic_runs import (
    SD,
    STEPS,
    arm,
    as_json,
    changed,
    curve,
    edited,
    pct,
    run,
    shortened,
    warned,
    with_guard,
)

from twinrun import InputError, Run, compare, noise_floor
from twinrun.analysis.comparing.gate import gate_of
from twinrun.analysis.comparing.result import result_of
from twinrun.analysis.comparing.several import compare_candidates, compare_metrics


def test_final_values_of_runs_of_any_length():
    baseline, candidate = arm("a"), arm("b", pct(-0.1), steps=STEPS[:900])
    result = compare(baseline, candidate, at="end")
    expected = 100 * (curve(900) / curve(1000) * 0.999 - 1)
    assert (result.verdict, result.delta_pct, result.warnings) == ("worse", pytest.approx(expected), [])
    assert as_json(result)["final"]["candidate"] == pytest.approx(curve(900) * 0.999)
    assert result_of([result], curves=True).comparisons[0].curves.delta.mean[-1] == pytest.approx(expected)


def test_final_values_that_tie_are_still_two_runs():
    def ending(finals):
        return [Run.from_arrays([1, 2], [4 + i / 7 + finals[0], final]) for i, final in enumerate(finals)]

    result = as_json(compare(ending([3.2781, 3.2781, 3.2783]), ending([3.2783, 3.2781, 3.2781]), at="end"))
    assert (result["verdict"], result["df"]) == ("equivalent", 4)


@pytest.mark.parametrize(
    "baseline",
    [arm("a", steps=STEPS[:500], planned_steps=1000), [*arm("a")[:2], shortened(arm("a")[2], 500)]],
)
def test_the_last_value_of_a_crashed_run_is_no_final_value(baseline):
    result = compare(baseline, arm("b"), at="end")
    assert (result.verdict, result.meets("no-regression"), "stops at step 500" in result.reason) == (
        "inconclusive",
        False,
        True,
    )


def test_the_end_needs_its_own_floor_and_no_window():
    arms, reruns = ([run("a")], [run("b", pct(1))]), [arm("f", runs=8)]
    assert compare(*arms, at="end", floor=noise_floor(reruns, at="end")).verdict == "worse"
    for options, message in (
        ({"floor": noise_floor(reruns)}, "for the window 50%"),
        ({"window": "1:5"}, "not both"),
        ({"at": "start"}, "must be 'end'"),
    ):
        with pytest.raises(InputError, match=message):
            compare(*arms, **{"at": "end"} | options)


def test_candidates_are_ranked_and_corrected():
    candidates = {
        "broken": [[edited(replicate, 5, np.nan) for replicate in arm("x")]],
        "marginal": [arm("m", 2.5 * SD)],
        "crashed": [arm("c", -0.1, steps=STEPS[:500])],
        "best": [arm("b", -20 * SD)],
    }
    ranked = compare_candidates([arm("a")], candidates, margin_pct=0.001)
    assert [(c.rank, c.name, c.verdict) for c in ranked] == [
        (1, "best", "better"),
        (2, "marginal", "worse"),
        (3, "crashed", "inconclusive"),
        (4, "broken", "diverged"),
    ]
    with_more = compare_candidates([arm("a")], candidates | {"same": [arm("s")]}, margin_pct=0.001)
    assert {c.name: c.verdict for c in with_more}["marginal"] == "inconclusive"
    with pytest.raises(InputError, match="given twice"):
        compare_candidates([arm("a")], dict.fromkeys("xy", candidates["best"]))


@pytest.mark.parametrize(("memory", "verdict"), [(1.2, "higher"), (1.0, "identical")])
def test_several_metrics_with_one_that_never_varies(memory, verdict):
    def metrics(name, factor):
        constant = [Run.from_arrays(STEPS, np.full(1000, 500 * factor), metric="memory") for _ in range(3)]
        return [arm(name), arm(name, metric="val_loss"), constant]

    results = compare_metrics(metrics("a", 1), metrics("b", memory), floor=noise_floor([arm("f")]))
    assert [(c.name, c.verdict, bool(c.floor), c.warnings) for c in results] == [
        ("loss", "equivalent", True, []),
        ("val_loss", "equivalent", False, []),
        ("memory", verdict, False, []),
    ]
    assert gate_of(result_of(results), "equivalent").passed == (verdict == "identical")
    lenient = gate_of(result_of(results), "not-worse")
    assert lenient.passed and "memory does not apply" in lenient.lines[-1]


@pytest.mark.parametrize("apart", [0, 1])
@pytest.mark.parametrize(
    "groups",
    [
        lambda apart: [*arm("p", runs=4), *arm("q", 50 * SD * apart, runs=4)],
        lambda apart: [*arm("p", planned_steps=1000), *arm("q", planned_steps=1000 + 10 * apart)],
        lambda apart: [
            changed([replicate], location=f"/{name}/{replicate.name}")[0]
            for name, shift in (("p", 0), ("q", 4 * SD), ("r", 8 * SD))
            for replicate in arm(name, shift * apart)
        ],
    ],
)
def test_an_arm_that_looks_like_several(groups, apart):
    assert warned(compare(arm("a"), groups(apart)), "candidate's runs look like several") == bool(apart)


@pytest.mark.parametrize(
    ("baseline", "candidate", "passes"),
    [
        (arm("a", sd=2e-3), arm("b", pct(0.1), sd=2e-3), True),
        (arm("a"), arm("b", pct(-1)), True),
        ([run("a")], [run("b", pct(0.1))], True),
        (arm("a"), arm("b", pct(0.2)), False),
        (arm("a"), arm("b", np.where(STEPS < 900, pct(-1), pct(1))), False),
        (arm("a"), [edited(replicate, 5, np.nan) for replicate in arm("b")], False),
        (arm("a"), arm("b", steps=STEPS[:900]), False),
        (with_guard(arm("a"), [1, 1.01, 1]), with_guard(arm("b"), [2, 2, 2]), False),
        ([run("a")], [run("b", pct(30))], False),
    ],
)
def test_no_regression_fails_only_on_what_is_shown(baseline, candidate, passes):
    gate = gate_of(result_of([compare(baseline, candidate)]), "no-regression")
    assert (gate.passed, "could have passed" in gate.lines[0]) == (passes, passes)


def test_no_regression_says_what_it_could_have_missed():
    result = compare(arm("a", sd=2e-3), arm("b", pct(0.1), sd=2e-3))
    assert as_json(result)["largest_regression"] == pytest.approx(result.ci_pct[1])
    assert not result.meets("not-worse")
