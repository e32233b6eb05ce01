import json

import pytest
from synthetic_runs import STEPS, arm, write_csv

from twinrun.cli import main


@pytest.mark.slow
def test_rates_on_well_behaved_reruns(tmp_path, capsys):
    assert main(["calibrate", *write_csv(tmp_path, arm("r", runs=10, steps=STEPS[49::50])), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["sd_pct"], result["warnings"]) == (pytest.approx(0.02), [])
    assert [rates["runs_per_arm"] for rates in result["rates"]] == [2, 3, 5]
    assert 1 < result["rates"][1]["false_alarms_pct"] < 9
    assert 65 < result["rates"][1]["power_pct"] < 90


def test_few_reruns_get_a_table_and_a_warning(tmp_path, capsys):
    assert main(["calibrate", *write_csv(tmp_path, arm("r", runs=4)), "--effect", "5"]) == 0
    output = capsys.readouterr().out
    assert "a difference of 5 %" in output and "100.0 %" in output and "rates are coarse" in output


def test_three_reruns_are_too_few(tmp_path, capsys):
    assert main(["calibrate", *write_csv(tmp_path, arm("r"))]) == 2
    assert "4 or more" in capsys.readouterr().err
