"""Which arms count as matched, and which are refused before they train."""

import math

import pytest

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.frameworks.trainers import trainer_named
from twinrun.launch.plan.planner import plan

SHORT = ("arm=tp1", "steps=4", "replicates=2", "+flags.num-layers=1", "+arm.flags.bf16=true")


def check(trainer, baseline, candidate):
    (planned,) = plan(compose([f"trainer={trainer}", "arm=gtp2"]), []).comparisons
    runs = list(planned.runs(1))
    trainer_named(trainer).check_pair(*runs, {runs[0].id: baseline, runs[1].id: candidate}, workers=None)


def test_bf16_against_fp32_gets_a_verdict_from_the_built_in_trainer_and_other_weights_do_not(launch):
    comparison = launch(*SHORT).comparison
    assert comparison["delta_pct"] != 0
    assert not any("MATCHED" in warning for warning in comparison["warnings"])
    refused = launch(*SHORT, "+arm.flags.init-method-std=0.021")
    assert refused.status == 2 and "did not start from the same weights" in refused.stderr


@pytest.mark.parametrize(
    "name", ["pipeline_model_parallel_size", "expert_model_parallel_size", "fp16", "fp8_param_gather"]
)
def test_arms_that_need_a_shared_init_are_sent_to_the_script_trainer(name):
    with pytest.raises(InputError, match=f"differ in {name} .* Use trainer=megatron"):
        check("builtin", {name: "1"}, {name: "2"})
    check("builtin", {name: "2"}, {name: "2"})
    check("builtin", {}, {name: "2"})
    check("megatron", {name: "1"}, {name: "2"})


@pytest.mark.parametrize("name", ["step_batch_size_schedule", "iterations_to_skip", "micro_batch_size"])
def test_arms_that_would_see_other_data_are_refused(name):
    cyclic = {"dataloader_type": "cyclic"}
    with pytest.raises(InputError, match=f"would not see the same data in the same order, since {name}"):
        check("megatron", {**cyclic, name: "1"}, {**cyclic, name: "2"})
    check("megatron", {**cyclic, name: "1"}, {**cyclic, name: "1"})


def test_the_usual_loader_gives_any_micro_batch_size_the_same_data():
    check("megatron", {"micro_batch_size": "1"}, {"micro_batch_size": "2"})


@pytest.mark.slow
def test_one_rank_against_four_with_a_padded_vocabulary_differs_by_the_padding(launch, in_ranks, tmp_path):
    in_ranks("rank_probes:write_indexed_dataset", prefix=str(tmp_path / "text"))
    ran = launch(
        *("trainer=megatron", "optimizer=adam", "baseline=recipe", "arm=single", "vary=rounding"),
        *("replicates=1", "steps=4", "+flags.tensor-model-parallel-size=4", "+flags.num-query-groups=4"),
        *("+flags.tokenizer-type=NullTokenizer", "+flags.vocab-size=50257", "+flags.num-layers=1"),
        *("+flags.global-batch-size=2", f"+flags.data-path={tmp_path}/text", "+flags.split='100,0,0'"),
    )
    assert ran.status == 0, ran.stderr
    assert {run.manifest().settings["tensor_model_parallel_size"] for run in ran.runs()} == {"1", "4"}
    # Megatron pads the vocabulary further under TP and masks no padding, which an untrained model pays for.
    padding_pct = 100 * (math.log(50304) / math.log(50688) - 1)
    assert ran.comparison["delta_pct"] == pytest.approx(padding_pct, rel=0.02)
