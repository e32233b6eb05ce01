"""What the login node leaves to the GPUs, and what the job on an A100 (tests/pretend_gpu) makes of it."""

import os
from pathlib import Path

import pytest
from plain_command import preflight_error

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.launch.plan.planner import plan
from twinrun.launch.plan.resolve import resolve

pytestmark = pytest.mark.slow

SCRIPTED = ("trainer=megatron", "+flags.tokenizer-type=NullTokenizer", "+flags.vocab-size=256")
ON_BLACKWELL = (
    "arm=tp1",
    "+arm.flags.tensor-model-parallel-size=2",
    "+arm.env.CUDA_DEVICE_MAX_CONNECTIONS=32",
)


@pytest.fixture
def on_the_login_node(workers, tmp_path):
    def settings(*overrides):
        experiment = plan(compose(["device=cuda", *SCRIPTED, *overrides]), [])
        return resolve(experiment, experiment.folder(tmp_path), workers)[experiment.runs()[1].id]

    return settings


@pytest.fixture
def on_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "pretend_gpu"), prepend=os.pathsep)
    return lambda *overrides: preflight_error(tmp_path, *overrides)


@pytest.mark.parametrize(
    "flags",
    [
        "qk-clip=true",
        "fp4-format=e2m1 fp4-recipe=nvfp4 bf16=true",
        "cross-entropy-fusion-impl=te cross-entropy-loss-fusion=true",
    ],
)
def test_the_login_node_refuses_nothing_for_want_of_transformer_engine(on_the_login_node, flags):
    overrides = [f"+arm.flags.{flag}" for flag in flags.split()]
    assert on_the_login_node("arm=tp1", *overrides) != on_the_login_node("arm=tp1")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("no-such-flag=1", "unrecognized arguments"),
        ("qk-clip=true +arm.flags.qk-clip-alpha=2", "must be between"),
        ("use-megatron-fsdp=true", "--use-megatron-fsdp saves only in"),
    ],
)
def test_it_refuses_what_no_gpu_would_take(on_the_login_node, flag, message):
    with pytest.raises(InputError, match=message):
        on_the_login_node("arm=tp1", *f"+arm.flags.{flag}".split())


def test_a_script_that_needs_the_images_packages_is_left_to_the_gpus(on_the_login_node, on_a_gpu, tmp_path):
    (tmp_path / "train.py").write_text("import only_in_the_image")
    overrides = ("arm=tp1", f"trainer.script={tmp_path}/train.py", "+arm.flags.its-own-flag=1")
    assert on_the_login_node(*overrides)["seq_length"] == "8"
    assert "No module named 'only_in_the_image'" in on_a_gpu(*SCRIPTED, *overrides)


def test_blackwells_settings_are_refused_only_by_an_older_gpu(on_the_login_node, on_a_gpu):
    assert on_the_login_node(*ON_BLACKWELL)["tensor_model_parallel_size"] == "2"
    assert "CUDA_DEVICE_MAX_CONNECTIONS to 1" in on_a_gpu(*SCRIPTED, *ON_BLACKWELL)


def test_gtp_needs_transformer_engine_and_adam_no_emerging_optimizers(on_a_gpu):
    gtp = ("arm=gtp2", "optimizer=adam")
    assert on_a_gpu(*gtp, "+arm.env.PRETEND_ABSENT=emerging_optimizers") is None
    assert "GTP needs transformer_engine" in on_a_gpu(*gtp, "+arm.env.PRETEND_ABSENT=transformer_engine")
