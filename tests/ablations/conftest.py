import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    """Drawing takes seconds. `test_promises.py` draws a stored ablation."""
    monkeypatch.setattr("twinrun.workflows.publish.write_report", lambda *_: None)


@pytest.fixture
def formula(launch, tmp_path, monkeypatch):
    """Launch `formula_trainer.py` with more words in its command."""
    (folder := tmp_path / "project").mkdir()
    shutil.copy(Path(__file__).parents[1] / "formula_trainer.py", folder / "train.py")
    monkeypatch.chdir(folder)

    def run(words, *overrides, **more):
        command = f"trainer.command={sys.executable} train.py --seed {{seed}} --steps {{steps}} {words}"
        return launch("trainer=command", command, "steps=8", *overrides, **more)

    return run
