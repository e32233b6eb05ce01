"""Fixtures for the tests that train. They share one import of each Megatron, which takes seconds."""

import contextlib
import gc
import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from twinrun.cli import main
from twinrun.configs.compose import compose
from twinrun.formats.store import RunFolder
from twinrun.frameworks.megatron.arms.pairs import first_runs
from twinrun.processes.programs import Call
from twinrun.processes.ranks import Ranks
from twinrun.processes.workers import Workers

RANK_SECONDS = 300
DRAWN = {}

# Many images set this, and each of the tests' thousands of processes would then compile twinrun anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_xdist_auto_num_workers(config):
    """Two, since each holds its own Megatrons and up to four ranks. The SLURM tests share one controller."""
    return 2 if "not slurm" in config.option.markexpr else 0


def pytest_collection_finish():
    """Spare the garbage collector the millions of objects that importing torch and the tests has made."""
    gc.freeze()
    gc.set_threshold(20_000)


@dataclass
class Launched:
    status: int
    stdout: str
    stderr: str
    out: Path

    @property
    def result(self):
        (path,) = self.out.glob("experiments/*/result.json")
        return json.loads(path.read_text())

    @property
    def comparison(self):
        return self.result["comparisons"][0]

    def runs(self, arm=None):
        folders = [RunFolder(path.parent) for path in self.out.glob("runs/*/manifest.json")]
        chosen = [folder for folder in folders if arm in (None, folder.manifest().arm)]
        return sorted(chosen, key=lambda folder: (folder.manifest().arm, folder.manifest().replicate))


@pytest.fixture(scope="session")
def workers():
    with pytest.MonkeyPatch.context() as patch, Workers() as shared:
        # So that a test can run its own functions in a rank.
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        yield shared


@pytest.fixture(autouse=True)
def charts_drawn_once_for_each_kind(request, monkeypatch):
    """Tests that train do not look at a page's charts, which can take longer than their runs."""
    if not {"workers", "project"} & set(request.fixturenames):
        return
    from twinrun.report.documents import page

    draw = page._pictures

    def drawn_once(c, svg):
        points = c.curves and len(c.curves.baseline[0].x)
        kind = c.verdict, c.metric, c.paired, bool(c.stopped_early), len(c.baseline), points
        if kind not in DRAWN:
            DRAWN[kind] = draw(c, svg)
        return DRAWN[kind]

    monkeypatch.setattr(page, "_pictures", drawn_once)


@pytest.fixture
def launch(workers, tmp_path, monkeypatch, capsys):
    """Run `twinrun launch` in this process, with `out` in the test's own folder."""
    monkeypatch.setattr("twinrun.workflows.experiment.started", lambda _: contextlib.nullcontext(workers))
    monkeypatch.setenv("COLUMNS", "200")

    def run(*overrides, out=tmp_path / "out"):
        status = main(["launch", *overrides, f"out={out}"])
        return Launched(status, *capsys.readouterr(), out)

    return run


@pytest.fixture(scope="session")
def in_ranks(workers):
    """Call `module:function(spec, rendezvous, **arguments)` in the candidate arm's ranks."""

    def call(target, *overrides, **arguments):
        _, candidate = first_runs(compose(overrides).shared)
        logs = [workers.scratch / "ranks.log"] * candidate.processes
        return Ranks(workers, candidate, Call(target, arguments), logs=logs).results(RANK_SECONDS)

    return call


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The overrides for a user's own folder, which is the working one."""
    folder = tmp_path / "my project"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("little_trainer.py"), folder / "train.py")
    (folder / "text.txt").write_text("It was the best of times, it was the worst of times. " * 50)
    monkeypatch.chdir(folder)
    command = f"trainer.command={sys.executable} train.py --seed {{seed}} --iters {{steps}}"
    return "trainer=command", command, "steps=60"
