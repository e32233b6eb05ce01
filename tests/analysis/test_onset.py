import pytest
from synthetic_runs import SD, STEPS, arm, as_json, pct

from twinrun import compare


@pytest.mark.parametrize(("start", "found"), [(0, 100), (300, 400), (1000, None)])
def test_the_first_bin_that_differs(start, found):
    result = as_json(compare(arm("a"), arm("b", pct(0.3) * (start < STEPS))))
    assert (result["first_detectable"], len(result["bins"])) == (found, 10)


def test_ten_bins_need_more_evidence_than_one_window():
    result = as_json(compare(arm("a"), arm("b", 3 * SD)))
    assert 0.005 < result["p_value"] < 0.05
    assert result["first_detectable"] is None
