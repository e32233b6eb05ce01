"""`pytest -m gpu` needs one GPU. With PRETEND_GPU=1 the CPU acts as one, which tests only these tests."""

import functools
import importlib.util
import os
from pathlib import Path

import pytest

from twinrun.processes import machine

IS_PRETENDED = bool(os.environ.get("PRETEND_GPU"))


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    if IS_PRETENDED:
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "pretend_gpu"), prepend=os.pathsep)
    elif not machine.gpus():
        pytest.skip("nvidia-smi shows no GPU here")
    monkeypatch.setattr(machine, "gpus", functools.partial(tuple, machine.gpus()[:1] or ["0"]))


@pytest.fixture
def has_transformer_engine():
    if IS_PRETENDED:
        return os.environ.get("PRETEND_ABSENT") != "transformer_engine"
    return importlib.util.find_spec("transformer_engine") is not None
