"""Run the commands that start Megatron in the test's own process, on the session's workers."""

import contextlib
import json
from dataclasses import dataclass

import pytest

from twinrun.cli import main


@dataclass
class Answer:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def command(workers, monkeypatch, capsys):
    for module in ("audit", "diff", "newton_schulz", "check", "bisect_commits", "bisect_settings"):
        monkeypatch.setattr(f"twinrun.workflows.{module}.started", lambda _: contextlib.nullcontext(workers))
    return lambda *words: Answer(main(list(map(str, words))), *capsys.readouterr())
