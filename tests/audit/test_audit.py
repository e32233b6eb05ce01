import functools

import pytest

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.launch.plan.planner import plan
from twinrun.workflows.audit import audits_before_launch

QKV = "decoder.layers.[0-1].self_attention.linear_qkv.weight"
FC1 = "decoder.layers.[0-1].mlp.linear_fc1.weight"
OLD = "code=megatron-0.19.2"
NO_SPLIT = "+flags.muon-no-split-qkv=true"


def rules(answer):
    found = answer.json["findings"]
    return {
        (finding["parameter"], finding["rule"]): (finding["baseline"], finding["candidate"])
        for finding in found
    }


def test_the_study_fault_is_named_at_full_size(command):
    answer = command("audit", "model=qkv6528", "arm=gtp64", "optimizer=muon", OLD, "--json")
    assert answer.status == 1
    assert rules(answer) == {
        ("decoder.layers.[0-23].self_attention.linear_qkv.weight", "split"): (
            "3 matrices: 1 of 6144 x 2688, 2 of 192 x 2688",
            "not split: 6528 x 2688",
        )
    }
    (record,) = answer.json["records"]
    assert (record["arm"], record["level"], record["count"]) == ("candidate", "DEBUG", 24)


def test_the_fixed_release_has_no_finding_and_says_what_that_is_worth(command):
    answer = command("audit", "model=qkv6528", "arm=gtp64", "optimizer=muon")
    assert answer.status == 0
    assert "does not show that the arms train alike" in answer.stdout
    assert "Transformer Engine's layers" in answer.stdout.partition("Not checked:")[2]


def test_tensor_parallelism_above_the_query_groups_loses_the_split(command):
    answer = command("audit", "model=tiny", "arm=tp2", "optimizer=muon")
    assert answer.status == 1
    assert QKV in answer.stdout
    assert "QKV split skipped" in answer.stdout


def test_a_scale_from_the_local_shape_is_seen(command):
    found = rules(command("audit", "arm=gtp2", "+flags.optimizer=adaptive_muon", "--json"))
    assert found.keys() == {(QKV, "scale"), (FC1, "scale")}
    for baseline, candidate in found.values():
        assert float(candidate) / float(baseline) == pytest.approx(0.5**0.5, rel=1e-4)


def test_padding_is_a_finding_only_where_it_changes_the_update(command):
    padded = ("audit", "arm=gtp64", "code.pad_for_alignment=16", NO_SPLIT, "--json")
    found = rules(command(*padded, OLD))
    assert found[QKV, "padding"] == ("none", "960 rows, orthogonalized with the weight")
    assert [float(scale) for scale in found[QKV, "scale"]] == pytest.approx(
        [0.2 * 1088**0.5, 0.2 * 2048**0.5], rel=1e-5
    )
    fixed = command(*padded).json
    assert fixed["findings"] == []
    assert f"The candidate pads {QKV} with 960 rows." in fixed["notes"]


def test_a_distributed_orthogonalization_counts_as_one_matrix(command):
    answer = command("audit", "arm=gtp2", "+flags.muon-tp-mode=distributed", "--json")
    assert rules(answer).keys() == {(QKV, "split")}
    assert [record["level"] for record in answer.json["records"]] == ["WARNING"]


def test_hyperparameters_are_named_only_for_the_weights_that_they_reach(command):
    changed = ("+arm.flags.muon-num-ns-steps=5", "+arm.flags.adam-beta2=0.9")
    found = rules(command("audit", "arm=tp1", *changed, "--json"))
    assert found[QKV, "Newton-Schulz steps"] == ("16", "5")
    assert found["output_layer.weight", "betas"] == ("(0.9, 0.999)", "(0.9, 0.9)")
    assert (QKV, "betas") not in found


@pytest.mark.slow
def test_another_optimizer_is_named(command):
    found = rules(command("audit", "arm=tp1", "+arm.flags.optimizer=adam", "--json"))
    assert found[QKV, "optimizer"] == ("TensorParallelMuon", "AdamW")
    assert ("output_layer.weight", "optimizer") not in found


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "arm=tp1 arm.code=megatron-0.19.2",
        "arm=tp2 +flags.num-query-groups=2 +flags.muon-split-qkv-per-head=true",
        "arm=gtp2 world_size=8 +flags.bf16=true +flags.use-distributed-optimizer=true",
        "arm=tp1 +flags.num-experts=4 +arm.flags.expert-model-parallel-size=2 "
        "+arm.flags.pipeline-model-parallel-size=2 +flags.untie-embeddings-and-output-weights=false",
    ],
)
def test_layouts_that_keep_the_rules_have_no_finding(command, overrides):
    answer = command("audit", *overrides.split(), "--json")
    assert (answer.status, answer.json["findings"]) == (0, [])
    assert not any("cannot be followed" in gap for gap in answer.json["not_checked"])


@pytest.mark.slow
def test_experts_that_are_orthogonalized_shard_by_shard_are_named(command):
    layout = ("+flags.num-experts=4", "+arm.flags.expert-tensor-parallel-num-weight-shards=2")
    found = rules(command("audit", "arm=tp1", *layout, "+flags.muon-tp-mode=blockwise", "--json"))
    experts = "decoder.layers.[0-1].mlp.experts.local_experts.[0-3]"
    assert found.keys() == {(f"{experts}.linear_fc{n}.weight", "split") for n in (1, 2)}


def test_fused_weights_that_neither_arm_splits_are_reported(command):
    mla = "+flags.multi-latent-attention=true +flags.group-query-attention=false +flags.num-query-groups=null"
    answer = command("audit", "arm=tp2", *mla.split(), "--json")
    # Muon takes the ranks' copies of this one weight for its shards.
    assert rules(answer).keys() == {
        ("decoder.layers.[0-1].self_attention.linear_kv_down_proj.weight", "split")
    }
    assert any("linear_kv_up_proj.weight fuses" in note for note in answer.json["notes"])


@pytest.mark.parametrize(
    ("overrides", "missing"),
    [
        ("arm=tp1 +arm.flags.fp8-format=hybrid", "differ in --fp8-format"),
        ("arm=tp2 +flags.use-torch-fsdp2=true", "needs FSDP"),
        ("experiment=muon_qkv", "takes one"),
    ],
)
def test_what_cannot_be_audited_is_an_error(command, overrides, missing):
    answer = command("audit", *overrides.split(), "--json")
    assert (answer.status, answer.stdout) == (2, "")
    assert missing in answer.stderr


def test_a_recipe_needs_neither_its_data_nor_its_tokenizer(command):
    absent = "+flags.data-path=/absent/text +flags.tokenizer-type=HuggingFaceTokenizer +flags.vocab-size=null"
    answer = command("audit", "model=qkv6528", "arm=gtp2", "+flags.num-layers=1", *absent.split(), "--json")
    assert answer.status == 0
    assert any("vocabulary's size" in gap for gap in answer.json["not_checked"])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_that_cannot_be_built_here_blocks_only_a_launch_that_would_run_here(
    workers, tmp_path, device
):
    lacking = "+flags.moe-single-grouped-weight=true +flags.moe-grouped-gemm=true +flags.num-experts=2"
    experiment = plan(compose(["arm=tp1", "ranks=real", f"device={device}", *lacking.split()]), [])
    audits = functools.partial(audits_before_launch, workers, experiment, experiment.folder(tmp_path))
    if device == "cpu":
        with pytest.raises(InputError, match=r"single.grouped.weight"):
            audits()
    else:
        (result,) = audits().values()
        assert result.parameters_compared == 0 and "cannot be built here" in result.not_checked[0]


@pytest.mark.slow
def test_an_optimizer_that_cannot_step_a_shard_is_a_finding_of_audit_and_of_diff(command):
    overrides = ("arm=tp2", "code=megatron-0.17.1", "--json")
    baseline, candidate = rules(command("audit", *overrides))[QKV, "step"]
    assert baseline == "runs" and "invalid for input" in candidate
    found = command("diff", *overrides)
    assert (found.status, found.json["stage"], len(found.json["findings"])) == (1, "update", 2)
