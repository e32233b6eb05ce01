"""The CUDA paths, on one GPU, with or without Transformer Engine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from plain_command import preflight_error

pytestmark = pytest.mark.gpu

SMALL = ("arm=tp1", "+flags.num-layers=1", "replicates=1", "steps=6", "ranks=real")
SCRIPTED = ("trainer=megatron", "+flags.tokenizer-type=NullTokenizer", "+flags.vocab-size=256")
OWN_LAYERS = (
    *("+flags.transformer-impl=local", "+flags.no-gradient-accumulation-fusion=true"),
    "+flags.no-persist-layer-norm=true",
)
UNFUSED = ("+flags.no-rope-fusion=true", "+flags.no-masked-softmax-fusion=true")


def losses(launched):
    assert launched.status == 0, launched.stderr
    return [[row["loss"] for row in run.metrics()] for run in launched.runs()]


def test_the_built_in_trainer_gives_the_cpus_losses_under_muon_and_adam(launch, tmp_path):
    arms = (*SMALL, "optimizer=muon", "+arm.flags.optimizer=adam")
    on_gpu, on_cpu = (launch(*arms, f"device={device}", out=tmp_path / device) for device in ("cuda", "cpu"))
    assert on_gpu.comparison["arms"]["candidate"]["device"] == "cuda"
    for ours, expected in zip(losses(on_gpu), losses(on_cpu), strict=True):
        assert ours == pytest.approx(expected, rel=5e-3)
    assert losses(on_gpu)[0] != pytest.approx(losses(on_gpu)[1], rel=5e-3)


def test_a_script_trains_bf16_against_fp32_and_resumes_at_a_change_of_batch_size(
    launch, in_ranks, has_transformer_engine, tmp_path
):
    in_ranks("rank_probes:write_indexed_dataset", prefix=str(tmp_path / "text"))
    ran = launch(
        *(*SMALL, *SCRIPTED, *UNFUSED, *OWN_LAYERS * (not has_transformer_engine)),
        *("device=cuda", "optimizer=muon", "+arm.flags.bf16=true", "+flags.num-workers=0"),
        *(f"+flags.data-path={tmp_path}/text", "+flags.split='100,0,0'"),
        *("+flags.global-batch-size=null", "+flags.step-batch-size-schedule='0:4 128:8'"),
    )
    fp32, bf16 = losses(ran)
    assert bf16 != fp32 and bf16 == pytest.approx(fp32, rel=2e-2)
    for run in ran.runs():
        assert run.attempts() == [1, 2]
        assert [row["samples"] for row in run.metrics()] == [4, 8, 12, 16, 24, 32]


def test_without_transformer_engine_gtp_is_refused_by_name(has_transformer_engine, tmp_path):
    if has_transformer_engine:
        pytest.skip("Transformer Engine is installed")
    assert "GTP needs transformer_engine" in preflight_error(tmp_path, "arm=gtp2")


def test_the_stand_ins_give_transformer_engines_numbers_and_tags(has_transformer_engine):
    if not has_transformer_engine:
        pytest.skip("Transformer Engine is not installed")
    # Its matrix products would otherwise round to TF32.
    env = {**os.environ, "NVIDIA_TF32_OVERRIDE": "0", "RANK": "0"}
    script = Path(__file__).with_name("layer_errors.py")
    printed = subprocess.check_output([sys.executable, script], env=env, text=True, timeout=300)
    found = json.loads(printed.splitlines()[-1])

    assert found.pop("planted")["error"] > 1e-2
    assert {name: layer["error"] for name, layer in found.items() if not layer["error"] < 1e-4} == {}
    assert {
        name: layer["tags"] for name, layer in found.items() if layer["tags"][0] != layer["tags"][1]
    } == {}
