"""The stand-ins under real Megatron: each kind of layer and of parallelism, against an independent answer."""

import pytest

from twinrun.workflows.diff import diff

SMALL = "optimizer=adam +flags.num-attention-heads=4 +flags.num-query-groups=2 +flags.kv-channels=16"
SMALL += " +flags.global-batch-size=8 +flags.micro-batch-size=2 +flags.seq-length=16"
ENGINE = "transformer-impl=transformer_engine"
EXPERTS = "num-experts=4 moe-aux-loss-coeff=0.01 swiglu=true moe-token-dispatcher-type=alltoall"
MLA = "multi-latent-attention=true group-query-attention=false num-query-groups=null qk-layernorm=true"
MLA += " q-lora-rank=16 kv-lora-rank=16 qk-head-dim=8 qk-pos-emb-head-dim=8 v-head-dim=16"
TP2 = "tensor-model-parallel-size=2 sequence-parallel=true"
MAMBA = "hybrid-layer-pattern='M*-' num-layers=null mamba-state-dim=8 mamba-head-dim=16 mamba-num-groups=2"
MAMBA += " spec=[megatron.core.models.hybrid.hybrid_layer_specs,hybrid_stack_spec]"
DELTA_NET = "experimental-attention-variant=gated_delta_net linear-attention-freq=2 normalization=RMSNorm"
DELTA_NET += " swiglu=true"
DELTA_NET += " linear-key-head-dim=8 linear-value-head-dim=8 linear-num-key-heads=2 linear-num-value-heads=4"


def difference(workers, both, candidate, *more):
    overrides = [
        *("arm=recipe", "baseline=single", *SMALL.split(), *more),
        *(f"+flags.{flag}" for flag in both.split()),
        *(f"+arm.flags.{flag}" for flag in candidate.split()),
    ]
    return diff(*overrides, workers=workers)


def assert_equal_to_rounding(result):
    assert result.findings == []
    stages = {each.stage: each for each in result.stages}
    assert stages["forward"].tensors >= 7
    assert max(stages[stage].largest_within_tolerance for stage in ("forward", "gradient")) < 2e-5
    assert any("stand-ins in plain torch" in gap for gap in result.not_checked)


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("both", "candidate"),
    [
        pytest.param("disable-bias-linear=false", ENGINE, id="dense"),
        slow(
            f"{EXPERTS} normalization=RMSNorm transformer-impl=local window-size='4,0'",
            f"{ENGINE} moe-grouped-gemm=true",
            id="experts",
        ),
    ],
)
def test_the_stand_in_gives_the_loss_and_gradients_of_megatrons_own_layers(workers, both, candidate):
    result = difference(workers, both, candidate)
    assert_equal_to_rounding(result)
    # Arms that ran the very same code would be equal to the bit.
    assert any(each.largest_within_tolerance for each in result.stages)


@pytest.mark.parametrize(
    ("both", "candidate"),
    [
        pytest.param("", "context-parallel-size=2", id="CP"),
        slow(f"{MLA} mtp-num-layers=1", f"{TP2} pipeline-model-parallel-size=2", id="MLA, MTP, TP, PP"),
        slow(f"{EXPERTS} moe-grouped-gemm=true", f"{TP2} expert-model-parallel-size=2", id="experts, TP, EP"),
        slow(ENGINE, "tensor-parallel-num-weight-shards=2", id="GTP"),
        slow(
            f"{ENGINE} use-distributed-optimizer=true overlap-grad-reduce=true overlap-param-gather=true",
            "",
            id="distributed optimizer",
        ),
        slow(MAMBA, TP2, id="Mamba, TP"),
        slow(DELTA_NET, TP2, id="delta-net, TP"),
    ],
)
def test_a_parallel_layout_gives_the_loss_and_gradients_of_one_rank(workers, both, candidate):
    result = difference(workers, both, candidate)
    assert_equal_to_rounding(result)
    assert "on 1 real rank" not in result.method


@pytest.mark.slow
def test_a_change_of_the_model_on_the_stand_in_is_found(workers):
    result = difference(workers, "", "window-size='4,0'")
    assert (result.stage, result.findings[0].parameter) == (
        "forward",
        "decoder.layers.0.self_attention",
    )


@pytest.mark.slow
def test_a_mask_of_the_loss_is_run_and_not_left_out(workers):
    result = difference(workers, "", "eod-mask-loss=true", "+flags.seq-length=128")
    assert result.stage == "forward"


@pytest.mark.slow
@pytest.mark.parametrize("codes", ["code=megatron-0.17.1", "code=megatron-0.18.2 arm.code=megatron-0.21.0"])
def test_older_releases_and_two_releases_are_compared(workers, codes):
    result = diff("arm=tp2", *SMALL.split(), *codes.split(), workers=workers)
    assert result.findings == []
    assert all(each.tensors for each in result.stages)
