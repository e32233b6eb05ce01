from pathlib import Path

import pytest
from histories import History
from tensor_commands import command  # noqa: F401


@pytest.fixture
def history(project, tmp_path, monkeypatch):
    """The user's own folder as a repository, with one commit."""
    monkeypatch.setenv("TWINRUN_CACHE", str(tmp_path / "cache"))
    made = History(Path.cwd())
    Path(".gitignore").write_text("outputs\n")
    made.commit("Start")
    return made
