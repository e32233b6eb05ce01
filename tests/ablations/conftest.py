import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture
def formula(launch, tmp_path, monkeypatch):
    """Launch `formula_trainer.py` with more words in its command, and draw no report unless asked to."""
    (folder := tmp_path / "project").mkdir()
    shutil.copy(Path(__file__).parents[1] / "formula_trainer.py", folder / "train.py")
    monkeypatch.chdir(folder)

    def run(words, *overrides, report=False, **more):
        command = f"trainer.command={sys.executable} train.py --seed {{seed}} --steps {{steps}} {words}"
        with monkeypatch.context() as patch:
            if not report:
                patch.setattr("twinrun.workflows.publish.write_report", lambda *_: None)
            return launch("trainer=command", command, "steps=8", *overrides, **more)

    return run
