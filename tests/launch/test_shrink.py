"""What a shrunken recipe keeps, and what a recipe needs before it can run here."""

import pytest

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.frameworks.megatron.arms import corpus, sources
from twinrun.frameworks.megatron.probes.diff_plan import plan_diffs
from twinrun.launch.plan.planner import plan
from twinrun.workflows.init import init

RECIPE = """
ENV_VARS:
  CUDA_DEVICE_MAX_CONNECTIONS: 32
MODEL_ARGS:
  --num-layers: 24
  --hidden-size: 4096
  --num-attention-heads: 32
  --multi-latent-attention: true
  --q-lora-rank: 1536
  --qk-layernorm: true
  --mtp-num-layers: 1
  --position-embedding-type: rope
  --normalization: RMSNorm
  --swiglu: true
  --disable-bias-linear: true
  --untie-embeddings-and-output-weights: true
  --num-experts: 64
  --moe-router-topk: 6
  --moe-ffn-hidden-size: 1408
  --moe-layer-freq: ([0]*2+[1]*22)
  --moe-grouped-gemm: true
  --moe-permute-fusion: true
  --moe-token-dispatcher-type: flex
  --attention-dropout: 0.0
  --hidden-dropout: 0.0
  --pipeline-model-parallel-size: 4
  --expert-model-parallel-size: 16
  --use-distributed-optimizer: true
  --bf16: true
  --fp8-format: hybrid
  --seq-length: 4096
  --max-position-embeddings: 4096
  --micro-batch-size: 1
  --global-batch-size: 2048
  --train-samples: 1000000
  --lr-warmup-samples: 10000
  --lr: 2.0e-4
  --data-path: ${DATA}
  --tokenizer-type: HuggingFaceTokenizer
  --tokenizer-model: ${TOKENIZER}
"""
AGAINST_ONE_RANK = ("model=recipe", "arm=recipe", "baseline=single")
STUDY = ("model=qkv6528", "optimizer=muon", "shrink=true")


@pytest.fixture
def configs(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    init("recipe", tmp_path / "configs", file=tmp_path / "recipe.yaml")
    return tmp_path / "configs"


@pytest.fixture
def shrunken(configs):
    def pairs(*overrides):
        planned = plan(compose([*AGAINST_ONE_RANK, "shrink=true", *overrides], config_dir=configs), [])
        return [tuple(comparison.runs(1)) for comparison in planned.comparisons]

    return pairs


def arms(*overrides):
    (comparison,) = plan(compose(overrides), []).comparisons
    return tuple(comparison.runs(1))


def test_switches_and_one_layer_of_each_kind_on_each_stage_are_kept(shrunken):
    ((single, recipe),) = shrunken()
    assert (single.world_size, recipe.world_size) == (1, 4)
    assert (recipe.flags["pipeline-model-parallel-size"], recipe.flags["expert-model-parallel-size"]) == (
        2,
        2,
    )
    assert not any("parallel" in name for name in single.flags)
    for run in (single, recipe):
        assert run.flags["moe-layer-freq"] == "[0,1,0,1]"
        assert run.flags.keys() >= {"multi-latent-attention", "mtp-num-layers", "bf16", "moe-grouped-gemm"}
    assert single.flags["micro-batch-size"] == recipe.flags["micro-batch-size"]
    assert "--fp8-format" in recipe.caveats[1]


def test_kinds_of_parallelism_that_do_not_fit_together_take_several_passes(shrunken):
    degrees = ("tensor-model-parallel-size", "context-parallel-size", "pipeline-model-parallel-size")
    passes = shrunken(*(f"+flags.{degree}=8" for degree in degrees))
    assert len(passes) > 1 and all(recipe.world_size <= 4 for _, recipe in passes)
    for degree in (*degrees, "expert-model-parallel-size"):
        assert any(recipe.flags.get(degree) == 2 for _, recipe in passes), degree


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (
            "num-layers-per-virtual-pipeline-stage=3",
            {"num-layers": 8, "num-layers-per-virtual-pipeline-stage": 2},
        ),
        ("decoder-last-pipeline-num-layers=3", {"num-layers": 5, "decoder-last-pipeline-num-layers": 2}),
        ("account-for-loss-in-pipeline-split=true", {"num-layers": 5}),
        (
            "pipeline-model-parallel-layout='Et*6|(tttttt|)*2t*6mL'",
            {"pipeline-model-parallel-layout": "Ett|ttmL"},
        ),
    ],
)
def test_a_pipeline_keeps_its_shape(shrunken, override, expected):
    ((_, recipe),) = shrunken(f"+flags.{override}")
    assert {name: recipe.flags[name] for name in expected} == expected


@pytest.mark.parametrize(("arm", "groups"), [("gtp64", 1), ("gtp2", 2), ("tp2", 2)])
def test_a_shard_holds_whole_query_groups_only_if_it_did(arm, groups):
    assert arms(*STUDY, f"arm={arm}")[1].flags["num-query-groups"] == groups


@pytest.mark.parametrize(("size", "padding"), [(131072, (0, 0)), (50257, (7, 15)), (50200 + 128 * 1, (7, 7))])
def test_a_vocabulary_is_padded_only_if_it_was(size, padding):
    small = arms(*STUDY, "arm=tp2", f"+flags.vocab-size={size}")[0].flags["vocab-size"]
    assert (-small % 8, -small % 16) == padding


def test_arms_that_differ_only_in_a_degree_still_differ():
    baseline, candidate = arms(*STUDY, "baseline=gtp8", "arm=gtp64")
    assert [run.flags["tensor-parallel-num-weight-shards"] for run in (baseline, candidate)] == [2, 4]


def test_the_arms_differ_in_every_pass(shrunken):
    passes = shrunken("arm=gtp2", "baseline=recipe")
    assert len(passes) > 1
    assert all(candidate.flags.get("tensor-parallel-num-weight-shards") == 2 for _, candidate in passes)


def test_a_difference_in_the_learning_rate_keeps_its_ratio():
    baseline, candidate = arms(*STUDY, "arm=tp1", "+arm.flags.lr=2e-3")
    assert candidate.flags["lr"] == pytest.approx(2 * baseline.flags["lr"])


@pytest.mark.parametrize("flag", ["hidden-size=4096", "num-layers=12", "data-path=/other/text"])
def test_a_difference_that_shrinking_would_erase_is_refused(flag):
    with pytest.raises(InputError, match=f"differ in .*--{flag.partition('=')[0]}"):
        arms(*STUDY, "arm=tp1", f"+arm.flags.{flag}")


def test_a_launch_needs_the_paths_that_diff_and_shrink_do_not(configs):
    composed = compose([*AGAINST_ONE_RANK, "device=cpu"], config_dir=configs)
    with pytest.raises(InputError, match=r"model\.flags\.data-path=VALUE"):
        plan(composed, [])
    assert [diff.shrunken.layout for diff in plan_diffs(composed.shared)] == ["PP2 x EP2 x DP2"]
    assert plan_diffs(compose(["arm=tp2", "device=cpu"]).shared)[0].shrunken is None


def test_the_tiny_model_keeps_its_own_layers_until_a_flag_needs_more():
    assert [(run.flags["transformer-impl"], run.stand_in) for run in arms()] == [("local", False)] * 2
    for run in arms("arm=tp1", "+arm.flags.context-parallel-size=2", "device=cpu"):
        assert (run.flags.get("transformer-impl"), run.stand_in, run.ranks) == (None, True, "real")


def test_arms_with_experts_get_one_micro_batch_size_unless_they_set_their_own():
    pipeline = ("arm=tp1", "ranks=real", "+arm.flags.pipeline-model-parallel-size=2")

    def sizes(*more):
        return [run.flags["micro-batch-size"] for run in arms(*pipeline, *more)]

    assert sizes() == [32, 64]
    assert sizes("+flags.num-experts=4") == [32, 32]
    assert sizes("+flags.num-experts=4", "+arm.flags.micro-batch-size=8") == [8, 8]


def test_diff_gives_a_distributed_optimizer_ranks_to_shard_among():
    (planned,) = plan_diffs(compose(["arm=tp1", "+arm.flags.use-distributed-optimizer=true"]).shared)
    assert planned.arms.runs[1].world_size == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("code.release=0.15.3", "too old: twinrun supports 0.16.1 to 0.21.0"),
        ("code.release=0.16.1", "tag core_v0.16.1"),
        ("+arm.flags.fp8-format=hybrid", "differ in --fp8-format"),
        ("+arm.env.NCCL_ALGO=Ring", "differ in NCCL_ALGO"),
        ("+flags.use-megatron-fsdp=true", "needs FSDP"),
        ("shrink=sometimes", "true, false or auto"),
    ],
)
def test_what_cannot_run_here_is_named(override, message):
    with pytest.raises(InputError, match=message):
        arms("arm=tp1", "device=cpu", override)


def test_a_checkout_that_is_too_old_gets_the_supported_range(tmp_path):
    (tmp_path / "megatron/core").mkdir(parents=True)
    (tmp_path / "megatron/core/package_info.py").write_text("MAJOR = 0\nMINOR = 15\nPATCH = 3\n")
    with pytest.raises(
        InputError, match=r"0\.15\.3, which is too old: twinrun supports 0\.16\.1 to 0\.21\.0"
    ):
        arms(f"code.path={tmp_path}")


def test_nudged_runs_may_not_share_dropout_masks_that_the_other_layout_lacks():
    assert all(run.nudged for run in arms(*STUDY, "arm=gtp64", "vary=rounding"))
    with pytest.raises(InputError, match="dropout masks"):
        arms(*STUDY, "arm=gtp64", "vary=rounding", "+flags.hidden-dropout=0.1")


@pytest.mark.slow
def test_megatron_reads_the_corpus_as_one_document_a_paragraph(in_ranks, tmp_path):
    (tmp_path / "text").write_text("ab\n\nc")
    prefix = corpus.indexed(sources.text(str(tmp_path / "text")), 256)
    assert in_ranks("rank_probes:documents_of", "arm=tp1", prefix=prefix) == [
        [[97, 98, 10, 10, 255], [99, 255]]
    ]


@pytest.mark.slow
def test_an_installed_transformer_engine_is_never_imported_on_a_cpu(in_ranks, tmp_path):
    (tmp_path / "transformer_engine.py").write_text("raise OSError('libcuda.so.1 is not there')")
    path = f"+arm.env.PYTHONPATH='{tmp_path}:{__file__.rpartition('/launch/')[0]}'"
    assert in_ranks("rank_probes:finds_transformer_engine", "arm=tp1", path) == [False]


@pytest.mark.slow
def test_a_production_recipe_gets_a_verdict_that_says_what_stood_in(launch, configs):
    ran = launch("--config-dir", str(configs), *AGAINST_ONE_RANK, "shrink=true", "steps=4", "replicates=1")
    assert ran.status == 0, ran.stderr
    single, recipe = ([row["loss"] for row in run.metrics()] for run in ran.runs())
    assert recipe == pytest.approx(single, rel=0.01) and single[-1] < single[0]
    assert "num-layers 24 -> 4" in ran.stdout
    for words in ("shrunken recipe", "kernels and fp8 were not exercised"):
        assert any(words in warning for warning in ran.comparison["warnings"])


@pytest.mark.slow
def test_the_study_shrunken_trains_from_nudged_inits_and_its_recording_names_the_fault(launch):
    """`benchmarks/shrunken_study.py` trains it to its verdicts."""
    ran = launch(
        *STUDY, "arm=gtp64", "vary=rounding", "code=megatron-0.19.2", "steps=4", "record=3", "replicates=2"
    )
    assert ran.status == 0, ran.stderr
    first_losses = [run.metrics()[0]["loss"] for run in ran.runs("tp1")]
    assert len(set(first_losses)) == 2 and max(first_losses) == pytest.approx(min(first_losses), rel=1e-3)
    assert any("nudged" in warning for warning in ran.comparison["warnings"])
    named = [finding["parameter"] for finding in ran.comparison["diff"]["findings"]]
    assert named and all("linear_qkv" in name for name in named)
