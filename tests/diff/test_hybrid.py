"""A GPTModel against the HybridModel that should replace it."""

import pytest

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.launch.plan.planner import plan

SIZES = "num-layers=2 num-attention-heads=4 kv-channels=16 global-batch-size=8 micro-batch-size=8"
ARMS = (
    "trainer=megatron",
    "arm=hybrid",
    "baseline=recipe",
    "optimizer=adam",
    *(f"+flags.{flag}" for flag in SIZES.split()),
)


@pytest.mark.slow
def test_a_dense_model_passes_from_the_same_weights_and_another_epsilon_names_the_module(command, tmp_path):
    ran = command("check", *ARMS, "shrink=true", "steps=10", "replicates=1", f"out={tmp_path}", "--json")
    assert (ran.status, ran.json["passed_as"]) == (0, "equivalent"), ran.json["checks"]
    other = command("diff", *ARMS, "+arm.flags.norm-epsilon=1e-3", "--json")
    assert (other.status, other.json["stage"]) == (1, "forward")
    assert other.json["findings"][0]["parameter"] == "decoder.layers.0.self_attention"


def test_blocks_with_experts_become_layers_with_experts_and_what_cannot_be_translated_is_refused():
    def candidate(*more):
        return plan(compose([*ARMS, *more]), []).comparisons[0].candidate[0]

    assert (
        candidate("+flags.num-experts=2", "+flags.moe-layer-freq='[0,1]'").flags["hybrid-layer-pattern"]
        == "*-*E"
    )
    with pytest.raises(InputError, match="cannot translate --mtp-num-layers"):
        candidate("+flags.mtp-num-layers=1")
    with pytest.raises(InputError, match="needs trainer=megatron"):
        candidate("trainer=builtin")
