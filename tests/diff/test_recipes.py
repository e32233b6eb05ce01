"""The stand-ins under real Megatron: each kind of layer and of parallelism, against an independent answer."""

import pytest
from planted_faults import ENGINE, EXPERTS, MAMBA, MLA, TP2, small

from twinrun.workflows.diff import diff

DELTA_NET = "experimental-attention-variant=gated_delta_net linear-attention-freq=2 normalization=RMSNorm"
DELTA_NET += " swiglu=true"
DELTA_NET += " linear-key-head-dim=8 linear-value-head-dim=8 linear-num-key-heads=2 linear-num-value-heads=4"


def difference(workers, both, candidate, *more):
    return diff(*small(both, candidate, *more).split(), workers=workers)


def assert_equal_to_rounding(result):
    assert result.findings == []
    stages = {stage.stage: stage for stage in result.stages}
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
    # The ranks themselves report that they built other layers. On some CPUs the two agree to the bit.
    assert any("another kind of layers" in gap for gap in result.not_checked)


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


@pytest.mark.parametrize(
    "lookup", [slow(ENGINE, id="fused"), slow("deterministic-mode=true", id="by indexing")]
)
def test_the_embeddings_gradient_in_bf16_does_not_depend_on_the_micro_batch(workers, lookup):
    both = f"{lookup} bf16=true num-layers=1 seq-length=64 global-batch-size=32 micro-batch-size=4"
    fused = "no-gradient-accumulation-fusion=false" * (lookup == ENGINE)
    result = difference(workers, f"{both} {fused}", "micro-batch-size=32")
    # A running sum in bf16 errs by over 1 % here. One rounding for each micro-batch needs no rerun to pass.
    assert (result.findings, result.reruns) == ([], 0)


@pytest.mark.slow
def test_a_change_of_the_model_on_the_stand_in_is_found(workers):
    result = difference(workers, "", "window-size='4,0'")
    assert (result.stage, result.findings[0].parameter) == (
        "forward",
        "decoder.layers.0.self_attention",
    )


@pytest.mark.slow
def test_a_mask_of_the_loss_is_run_and_not_left_out(workers):
    result = difference(workers, "seq-length=128", "eod-mask-loss=true")
    assert (result.stage, result.parameters) == ("batch", ["loss mask"])


@pytest.mark.slow
def test_auxiliary_losses_are_tensors_of_their_own(workers):
    result = difference(workers, EXPERTS, "micro-batch-size=4")
    assert (result.stage, result.parameters) == ("forward", ["reported load_balancing_loss"])


@pytest.mark.slow
@pytest.mark.parametrize("codes", ["code=megatron-0.17.1", "code=megatron-0.18.2 arm.code=megatron-0.21.0"])
def test_older_releases_and_two_releases_are_compared(workers, codes):
    result = difference(workers, "", "tensor-model-parallel-size=2", *codes.split())
    assert result.findings == []
    assert all(stage.tensors for stage in result.stages)
