import pytest

from twinrun.analysis.checks.settings import compare_settings
from twinrun.analysis.curves.run import kind_of
from twinrun.formats.results import SettingDifference

BASE = {
    "hidden_size": "64",
    "data_path": "['/d/a']",
    "global_batch_size": "8",
    "lr": "0.1",
    "save": "/a",
    "seed": "1",
}


def compared(baseline, candidate):
    return compare_settings(*([BASE | settings for settings in arm] for arm in (baseline, candidate)))


def test_change_under_test_is_listed_without_noise_or_alarm():
    noise = {"save": "/b", "rank": "7", "tensorboard_dir": "/t", "wandb_exp_name": "b", "hf_token": "sesame"}
    result = compared([{"fn": "<f at 0x1a>"}], [{"lr": "0.2", "fn": "<f at 0x2b>", **noise}])
    assert (result.differences, result.warnings) == ([SettingDifference("lr", "0.1", "0.2")], [])


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("hidden_size", "model"),
        ("model.n_layers", "model"),
        ("kv_lora_rank", "model"),
        ("data_path", "data"),
        ("seq_length", "data"),
        ("global_batch_size", "batch size"),
    ],
)
def test_essential_difference_is_loud(name, subject):
    [warning] = compared([{name: "1"}], [{name: "2"}]).warnings
    assert warning.startswith(f"NOT A MATCHED PAIR: the arms differ in the {subject} ({name} 1 vs 2)")


def test_micro_batch_size_is_layout():
    assert not compared([{"micro_batch_size": "1"}], [{"micro_batch_size": "2"}]).warnings


def test_replicates_may_differ_in_seed_and_paths_only():
    assert not compared([{}, {"seed": "2", "save": "/b"}], [{}, {"seed": "2"}]).mixed_arms
    [warning] = compared([{}], [{}, {"lr": "0.2"}]).mixed_arms
    assert "within the candidate arm" in warning and "lr 0.1 | 0.2" in warning


def test_fingerprints_are_compared_as_sets():
    one, two = ({"twinrun.init_fingerprint": value} for value in "12")
    assert not compared([one, two], [two, one]).warnings
    assert "same weights" in compared([one], [two]).warnings[0]


def test_settings_of_one_arm_only():
    assert compared([{}], [{"new": "on", "unused": "None"}]).differences == [
        SettingDifference("new", "(not set)", "on")
    ]
    [counted] = compared([{}], [{f"new_{index}": "1" for index in range(100)}]).differences
    assert (counted.baseline, counted.candidate) == ("0", "100")


def test_arm_without_arguments_cannot_be_checked():
    assert "cannot check" in compare_settings([BASE], [{}]).warnings[0]
    assert not compare_settings([{}], [{}]).warnings


@pytest.mark.parametrize(
    ("kind", "metrics"),
    [
        ("training_loss", ["lm loss", "train/loss", "interval_loss", "loss_value", "latest_loss"]),
        ("validation_loss", ["val_loss", "eval/loss", "lm loss validation", "Loss/test"]),
        ("other", ["loss scale", "loss-scale", "lm loss validation ppl", "grad-norm", "glossary"]),
    ],
)
def test_kind_of(kind, metrics):
    assert {kind_of(metric) for metric in metrics} == {kind}
