"""`audit`, `diff` and `run_experiment`, as a caller's own program uses them."""

import re
from pathlib import Path

import hydra
import pytest
from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra

import twinrun

SMALL = "+flags.num-layers=1"
FAULTY = ("arm=gtp2", "optimizer=muon", "code=megatron-0.19.2", SMALL)


def test_they_work_inside_a_callers_hydra_and_leave_it_as_it_was(workers, tmp_path, capfd):
    (tmp_path / "config.yaml").write_text("defaults: [schema, _self_]\nmine: 1\n")
    ConfigStore.instance().store(name="schema", node={"from_my_schema": 2})
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.2"):
        theirs = GlobalHydra.instance().hydra
        assert "linear_qkv" in twinrun.audit(*FAULTY, workers=workers).findings[0].parameter
        with pytest.raises(twinrun.InputError, match="Unknown key"):
            twinrun.diff("no_such_key=1", workers=workers)
        assert GlobalHydra.instance().hydra is theirs and str(version.getbase()) == "1.2"
        assert hydra.compose("config") == {"from_my_schema": 2, "mine": 1}
    assert not GlobalHydra.instance().is_initialized()
    assert capfd.readouterr() == ("", "")


def test_run_experiment_returns_the_stored_result_and_prints_nothing(workers, tmp_path, capfd):
    result = twinrun.run_experiment(*FAULTY, "steps=4", "replicates=2", f"out={tmp_path}", workers=workers)
    (comparison,) = result.comparisons
    assert comparison.verdict == "worse" and comparison.ci_pct[0] > 0
    assert "linear_qkv" in comparison.audit.findings[0].parameter
    (stored,) = tmp_path.glob("experiments/*/result.json")
    assert type(result).load(stored).comparisons[0].delta_pct == comparison.delta_pct
    assert capfd.readouterr() == ("", "")


def test_a_dry_run_is_refused_since_it_has_no_result(tmp_path):
    with pytest.raises(twinrun.InputError, match="A dry run has no result"):
        twinrun.run_experiment("dry_run=true", f"out={tmp_path}")


@pytest.mark.slow
def test_the_guard_in_the_docs_passes_on_sound_code_and_fails_on_the_fault(workers, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/reference.md").read_text()
    exec(re.search(r"```python\n(import twinrun\n\n+def test_.*?)```", page, re.DOTALL)[1], names := {})
    (guard,) = (value for name, value in names.items() if name.startswith("test_"))
    diff = twinrun.diff
    monkeypatch.setattr(
        twinrun, "diff", lambda *words: diff(*words, SMALL, *code, workers=workers), raising=False
    )
    code = []
    guard()
    code = ["code=megatron-0.19.2"]
    with pytest.raises(AssertionError, match="linear_qkv"):
        guard()
