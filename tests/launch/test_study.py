"""The main job and the study, at full length."""

import pytest

pytestmark = pytest.mark.slow
FROM_ONE_PAIR = "replicates=1", "max_replicates=3"


def test_the_study_finds_the_fault_clears_the_fix_and_passes_its_controls(launch):
    study = launch("experiment=muon_qkv", *FROM_ONE_PAIR)
    assert study.status == 0, study.stderr
    verdicts = {comparison["name"]: comparison["verdict"] for comparison in study.result["comparisons"]}
    assert verdicts.pop("adam_control") in ("equivalent", "identical")
    assert verdicts == {
        "before": "worse",
        "after": "equivalent",
        "no_split_control": "equivalent",
        "no_split_cost": "worse",
    }
    # The main job is the study's first two comparisons, so it trains nothing more.
    fixed = launch("arm=gtp64", "optimizer=muon", *FROM_ONE_PAIR)
    faulty = launch("arm=gtp64", "optimizer=muon", "code=megatron-0.19.2", *FROM_ONE_PAIR)
    assert "gtp64 vs tp1: equivalent" in fixed.stdout and "gtp64 vs tp1: worse" in faulty.stdout
    assert len(faulty.runs()) <= 12
