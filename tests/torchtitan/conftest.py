import contextlib

import pytest


@pytest.fixture(autouse=True)
def offline(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.getbasetemp() / "huggingface"))


@pytest.fixture
def titan(launch, workers, monkeypatch):
    """Launch the tiny config of `tiny_titan.py`, with one import of torchtitan for all tests."""
    for module in ("frameworks.torchtitan.arms", "launch.plan.planner"):
        monkeypatch.setattr(f"twinrun.{module}.started", lambda _: contextlib.nullcontext(workers))

    def run(*overrides, **more):
        tiny = ("trainer=torchtitan", "trainer.module=tiny_titan", "trainer.config=tiny", "device=cpu")
        return launch(*tiny, *overrides, **more)

    return run
