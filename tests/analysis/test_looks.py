import numpy as np
import pytest
from scipy import stats
from synthetic_runs import SD, arm, pct, rerun, run

from twinrun import InputError, compare, noise_floor
from twinrun.analysis.comparing.family import holm
from twinrun.analysis.stats.looks import LEVELS, Looks


@pytest.mark.parametrize("most", LEVELS)
def test_each_level_spends_five_percent_over_all_looks(most):
    baseline, candidate = np.random.default_rng(most).normal(size=(2, most, 60_000))
    p_values = [stats.ttest_ind(baseline[:runs], candidate[:runs]).pvalue for runs in range(2, most + 1)]
    assert (np.min(p_values, axis=0) < Looks(most).level(2)).mean() == pytest.approx(0.05, abs=0.003)


def test_a_declared_look_needs_more_evidence_and_asks_for_another_pair():
    arms = arm("a"), arm("b", 2.5 * SD)
    results = [compare(*arms, margin_pct=0.001, max_runs=most) for most in (None, 3, 4)]
    assert [(c.verdict, c.wants_more_runs) for c in results] == [
        ("worse", False),
        ("inconclusive", False),
        ("inconclusive", True),
    ]


def test_equivalence_is_tested_at_the_looks_level():
    arms = arm("a", sd=5e-4), arm("b", sd=5e-4)
    assert [compare(*arms, max_runs=most).verdict for most in (None, 6)] == ["equivalent", "inconclusive"]


@pytest.mark.parametrize(
    "arms", [(arm("a"), arm("b", pct(1))), (arm("a"), arm("b")), (rerun("a"), rerun("b", pct(1)))]
)
def test_no_more_runs_once_it_is_clear_or_they_cannot_help(arms):
    assert not compare(*arms, max_runs=6).wants_more_runs


@pytest.mark.parametrize(("sds", "verdict"), [(50, "worse"), (6, "inconclusive")])
def test_the_look_at_one_run_an_arm_is_strict(sds, verdict):
    arms, floor = ([run("a")], [run("b", sds * SD)]), noise_floor([arm("f", runs=4)])
    result = compare(*arms, floor=floor, max_runs=4)
    assert (result.verdict, result.wants_more_runs) == (verdict, verdict == "inconclusive")
    assert compare(*arms, floor=floor).verdict == "worse"


def test_runs_past_the_declared_maximum_are_refused():
    with pytest.raises(InputError, match="declared maximum of 2"):
        compare(arm("a"), arm("b"), max_runs=2)


def test_looks_in_a_family_share_five_percent_equally():
    family = holm([compare(arm("a"), arm(name), max_runs=5) for name in "bc"])
    assert [c.tests.level for c in family] == [0.05 / 4] * 2
