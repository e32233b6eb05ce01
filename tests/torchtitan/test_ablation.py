"""A tuned ablation under torchtitan's own trainer and validator."""

import pytest

RATE = "optimizer.param_groups.0.optimizer_kwargs.lr"
DOUBLED = "+arm.args=[--training.local_batch_size,4]"


@pytest.mark.slow
def test_another_batch_size_is_tuned_and_judged_on_held_out_text_at_equal_tokens(titan):
    ran = titan(
        "ablation=true", DOUBLED, "steps=4", "replicates=1", f"+arm.tune.{RATE}=[1e-6,3e-3]", "tune_beyond=0"
    )
    assert ran.status == 0, ran.stderr
    comparison = ran.comparison
    assert comparison["metric"] == "validation_loss" and comparison["tuned"]["candidate"] == {RATE: 3e-3}
    baseline, candidate = (comparison["ablation"][arm] for arm in ("baseline", "candidate"))
    assert (baseline["steps"], candidate["steps"]) == (4, 2) and baseline["tokens"] == candidate[
        "tokens"
    ] == 128
    assert baseline["parameters"] == candidate["parameters"] > 0


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ([DOUBLED], "or add ablation=true"),
        (["ablation=true", "+arm.args=[--training.seq_len,32]"], "--validator.steps,-1"),
        (
            ["ablation=true", "+args=[--validator.dataloader.dataset,c4_test]"],
            "trains on the validation data",
        ),
        (["+tune.lr=[1e-3,3e-3]"], "torchtitan refused its arguments"),
    ],
)
def test_arms_that_cannot_be_judged_alike_are_refused(titan, overrides, reason):
    ran = titan(*overrides)
    assert (ran.status, ran.runs()) == (2, []) and reason in ran.stderr
