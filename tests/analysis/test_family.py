import math

import numpy as np
import pytest
from scipy import stats
from synthetic_runs import SD, STEPS, arm, as_json, changed, edited, pct, run

from twinrun import InputError, compare
from twinrun.analysis.comparing.contrast import contrast
from twinrun.analysis.comparing.family import holm

TIGHT = {"margin_pct": 0.001}


def test_holm_takes_back_a_marginal_verdict_and_keeps_a_clear_one_and_the_intervals():
    alone = [compare(arm("a"), arm("b", sds * SD), **TIGHT) for sds in (2.5, 10, 0)]
    family = holm(alone)
    assert [c.verdict for c in alone] == ["worse", "worse", "inconclusive"]
    assert [c.verdict for c in family] == ["inconclusive", "worse", "inconclusive"]
    assert [c.ci_pct for c in family] == [c.ci_pct for c in alone]
    assert "stricter test" in family[0].reason


def test_holm_covers_equivalence():
    alone = [compare(arm("a", sd=sd), arm("b", sd=sd)) for sd in (5e-4, SD, 1e-2)]
    assert [c.verdict for c in alone] == ["equivalent", "equivalent", "inconclusive"]
    assert [c.verdict for c in holm(alone)] == ["inconclusive", "equivalent", "inconclusive"]


def test_comparisons_without_a_test_cost_nothing():
    family = [
        compare(arm("a"), arm("b", 2.5 * SD), **TIGHT),
        compare([run("a")], [run("b")]),
        compare([run("a")], [edited(run("b"), 0, np.nan)]),
    ]
    assert [c.verdict for c in holm(family)] == ["worse", "identical", "diverged"]


def half_width(result):
    return pct(result.ci_pct[1]) - pct(result.delta_pct)


def test_a_contrast_does_not_pool_a_quiet_optimizer_with_a_noisy_one():
    muon = compare(arm("a"), arm("b", pct(0.2)))
    adam = compare(arm("c", 0.1, sd=3e-7), arm("d", 0.1, sd=3e-7))
    result = contrast(muon, adam)
    assert (result.verdict, result.delta_pct) == ("higher", pytest.approx(0.2))
    assert half_width(result) == pytest.approx(half_width(muon), rel=1e-4)


def test_equal_deltas_have_no_contrast():
    first, second = compare(arm("a"), arm("b", pct(0.2))), compare(arm("c"), arm("d", pct(0.2)))
    result = contrast(first, second)
    assert result.verdict == "equivalent"
    assert half_width(result) == pytest.approx(stats.t.ppf(0.975, 8) * SD * math.sqrt(4 / 3))


def test_a_shared_baseline_cancels():
    noisy = arm("a", sd=100 * SD)
    result = contrast(compare(noisy, arm("b", pct(0.2))), compare(noisy, arm("c")))
    assert result.ci_pct == pytest.approx(compare(arm("c"), arm("b", pct(0.2))).ci_pct)


def test_an_arm_that_is_baseline_in_one_and_candidate_in_the_other_counts_twice():
    middle = arm("b")
    result = contrast(compare(middle, arm("c", sd=0.001 * SD)), compare(arm("a", sd=0.001 * SD), middle))
    assert half_width(result) == pytest.approx(stats.t.ppf(0.975, 2) * 2 * SD / math.sqrt(3), rel=1e-4)


def test_paired_comparisons_are_contrasted_seed_by_seed():
    def pairs(name, deltas):
        baseline = [run(f"{name}{i}", 0.01 * i) for i in range(3)]
        return compare(
            baseline, [run(f"{name}'{i}", 0.01 * i + d) for i, d in enumerate(deltas)], paired=True
        )

    by_seed = np.array([0.0, 0.01, -0.01])
    result = contrast(pairs("a", by_seed + pct(0.2) + SD * np.array([-1, 0, 1])), pairs("b", by_seed))
    assert half_width(result) == pytest.approx(stats.t.ppf(0.975, 2) * SD / math.sqrt(3))


def test_contrasts_with_comparisons_that_have_no_test():
    worse = compare(arm("a"), arm("b", pct(0.2)))
    others = ([run("d")], [run("d", 1e-4)], [edited(run("d"), 0, np.nan)])
    verdicts = [as_json(contrast(worse, compare([run("c")], other)))["verdict"] for other in others]
    assert verdicts == ["higher", "inconclusive", "diverged"]


def test_unlike_comparisons_have_no_contrast():
    first = compare(arm("a"), arm("b"))
    for second, message in (
        (compare(arm("c"), arm("d"), window="10%:100%"), "differ in window"),
        (compare(*(changed(arm(name), metric="z loss") for name in "cd")), "differ in metric"),
        (compare(arm("c", steps=STEPS[:500]), arm("d", steps=STEPS[:500])), "different points"),
        (first, "the same runs"),
    ):
        with pytest.raises(InputError, match=message):
            contrast(first, second)
