"""Recordings of Megatron's `pretrain()` on real ranks."""

import dataclasses

import pytest
from recorded_megatron import Recorder

from twinrun.workflows.audit_records import audit_records
from twinrun.workflows.diff_records import diff_records

pytestmark = pytest.mark.slow

SIZES = "num-attention-heads=4 num-query-groups=2 kv-channels=16 global-batch-size=8 micro-batch-size=2"
DISTRIBUTED = "use-distributed-optimizer=true overlap-grad-reduce=true overlap-param-gather=true"
TIED = "untie-embeddings-and-output-weights=false"
EXPERTS = "num-experts=4 moe-token-dispatcher-type=alltoall moe-aux-loss-coeff=0"


def small(both, candidate):
    shared = (f"+flags.{flag}" for flag in f"{SIZES} swiglu=true {both}".split())
    arm_flags = (f"+arm.flags.{flag}" for flag in candidate.split())
    return ["arm=recipe", "baseline=single", "optimizer=adam", *shared, *arm_flags]


@pytest.fixture(scope="module")
def recorder(workers, tmp_path_factory):
    return Recorder(workers, tmp_path_factory.mktemp("recordings"))


def test_the_lost_split_of_0_19_2_is_named_and_0_21_0_has_no_finding(recorder):
    faulty = recorder.compared(["arm=gtp2", "optimizer=muon", "code=megatron-0.19.2"], reruns=0)
    assert faulty.stage == "update"
    assert faulty.parameters == [
        f"decoder.layers.{layer}.self_attention.linear_qkv.weight" for layer in (0, 1)
    ]
    assert {finding.block for finding in faulty.findings} == {None, "q", "k", "v"}
    fixed = recorder.compared(["arm=gtp2", "optimizer=muon"], reruns=1)
    assert (fixed.findings, fixed.reruns) == ([], 1)


@pytest.mark.parametrize(
    ("both", "layout"),
    [
        (TIED, "tensor-model-parallel-size=2"),
        (TIED, "pipeline-model-parallel-size=2"),
        (EXPERTS, "expert-model-parallel-size=2"),
    ],
)
def test_a_layout_is_placed_as_one_rank_has_it(recorder, both, layout):
    result = recorder.compared(small(both, layout), reruns=0)
    assert result.findings == []
    stages = {summary.stage: summary for summary in result.stages}
    assert stages.keys() >= {"init", "batch", "gradient", "clip", "update", "state"}
    assert stages["gradient"].largest_within_tolerance < 1e-4


def test_the_distributed_optimizers_masters_are_placed_and_no_bit_changes(recorder):
    baseline, candidate = recorder.arms([*small("bf16=true", DISTRIBUTED), "world_size=2"])
    recorded = recorder.trained(candidate)
    assert (candidate.world_size, len(recorded.losses)) == (2, 3)
    assert recorded.losses == recorder.trained(candidate, steps=0).losses
    assert diff_records(recorder.trained(baseline).folder, recorded.folder).findings == []
    # The first step has a rate of 0, and copies the masters over the weights.
    nudged = recorder.trained(candidate, nudge=1)
    assert nudged.losses[1] != recorded.losses[1]
    assert diff_records(recorded.folder, nudged.folder).findings == []


def test_a_step_that_is_bound_before_the_first_pass_is_recorded(recorder):
    run, _ = recorder.arms(small(TIED, "tensor-model-parallel-size=2"))
    plain = recorder.trained(run).folder
    flags = {**run.flags, "pretend-optimizer-graph": True}
    bound, faster = (
        recorder.trained(dataclasses.replace(run, flags=flags | more)).folder for more in ({}, {"lr": 0.1})
    )
    result = diff_records(plain, bound)
    assert (result.findings, result.incomplete) == ([], None)
    assert diff_records(bound, faster).findings[0].cause == "learning rate"
    assert audit_records(bound).findings == []
