"""From overrides to planned runs, without training."""

import shutil

import pytest

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.frameworks.megatron.arms import sources
from twinrun.launch.plan.planner import plan


def planned(*overrides, **options):
    return plan(compose(overrides, **options), overrides)


def arms(*overrides, **options):
    return tuple(planned(*overrides, **options).comparisons[0].runs(1))


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "a checkout, v=2 ${x}"
    for part in ("core", "training"):
        (folder / "megatron" / part).mkdir(parents=True)
        (folder / "megatron" / part / "__init__.py").write_text("")
    return folder


def test_the_default_is_the_main_job():
    baseline, candidate = arms()
    assert (baseline.arm, candidate.arm, candidate.code.name) == ("tp1", "gtp64", "megatron-0.21.0")
    assert (candidate.ranks, candidate.world_size, candidate.last_step) == ("emulated", 64, 100)
    assert (candidate.flags["optimizer"], candidate.flags["lr"]) == ("muon", 1e-2)
    assert arms("optimizer=adam")[1].flags["lr"] == 3e-3


def test_an_arm_can_add_change_and_remove_flags_and_have_its_own_code():
    baseline, candidate = arms(
        *("baseline=gtp2", "arm.code=megatron-0.19.2", "+arm.env.NCCL_ALGO=Ring"),
        *("+flags.clip_grad=2", "+arm.flags.lr=0.5", "+arm.flags.disable-bias-linear=null"),
    )
    assert (baseline.arm, baseline.code.name, baseline.env) == ("gtp2", "megatron-0.21.0", {})
    assert (candidate.code.name, candidate.pad_for_alignment) == ("megatron-0.19.2", 1)
    assert candidate.env == {"NCCL_ALGO": "Ring"}
    assert (baseline.flags["clip-grad"], baseline.flags["lr"], candidate.flags["lr"]) == (2, 1e-2, 0.5)
    assert "disable-bias-linear" in baseline.flags.keys() - candidate.flags.keys()


def test_a_later_flag_replaces_its_alternative():
    flags = arms("+flags.lr-warmup-iters=3")[0].flags
    assert flags["lr-warmup-iters"] == 3
    assert "lr-warmup-fraction" not in flags


def test_real_arms_share_a_world_size_and_a_global_batch():
    baseline, candidate = arms("arm=gtp4", "baseline=tp2", "ranks=real")
    assert (baseline.world_size, candidate.world_size) == (4, 4)
    assert (baseline.flags["micro-batch-size"], candidate.flags["micro-batch-size"]) == (32, 16)


def test_a_sweep_names_its_comparisons_and_shares_baselines():
    experiment = planned("arm=gtp8,gtp64", "optimizer=muon,adam", sweep=True)
    assert [comparison.name for comparison in experiment.comparisons] == [
        f"arm={arm} optimizer={optimizer}" for arm in ("gtp8", "gtp64") for optimizer in ("muon", "adam")
    ]
    runs = experiment.runs()
    assert len(runs) == 6 * 3
    assert [run.replicate for run in runs] == sorted(run.replicate for run in runs)


def test_the_study_has_its_five_comparisons_and_a_real_adam_control():
    experiment = planned("experiment=muon_qkv")
    by_name = {comparison.name: comparison for comparison in experiment.comparisons}
    assert list(by_name) == ["before", "after", "no_split_control", "adam_control", "no_split_cost"]
    assert by_name["adam_control"].candidate[0].ranks == "real"
    assert by_name["no_split_cost"].baseline[0].id == by_name["before"].baseline[0].id
    assert by_name["no_split_cost"].candidate[0].id == by_name["no_split_control"].baseline[0].id


def test_an_arm_against_itself_gets_runs_of_its_own():
    assert len({run.id for run in planned("arm=tp1").runs()}) == 6


def test_paired_seeds_are_equal_within_a_pair_and_differ_between_pairs():
    assert [run.flags["seed"] for run in planned("vary=seed", "seed=5").runs()] == [5, 5, 6, 6, 7, 7]
    assert {run.flags["seed"] for run in planned("seed=5").runs()} == {5}


@pytest.mark.parametrize(
    "change",
    [
        "seed=2",
        "steps=50",
        "+flags.lr=0.1",
        "code=megatron-0.19.2",
        "code.pad_for_alignment=2",
        "+arm.env.A=1",
    ],
)
def test_what_decides_the_result_changes_the_id(change):
    assert arms(change)[1].id != arms()[1].id


@pytest.mark.parametrize(
    "change",
    ["out=/elsewhere", "margin=1", "window=10:20", "replicates=5", "+flags.save-interval=3", "arm.name=x"],
)
def test_what_does_not_leaves_it(change):
    assert arms(change)[1].id == arms()[1].id


def test_code_and_text_count_by_content_not_by_place(checkout, tmp_path):
    def run_id(code, text):
        return arms(f"code.path={code}", f"data.path={text}")[1].id

    (text := checkout / "my text.txt").write_text("some text " * 20)
    copy = shutil.copytree(checkout, tmp_path / "copy")
    first = run_id(checkout, text)
    assert run_id(copy, copy / text.name) == first
    (copy / "megatron/core/__init__.py").write_text("changed = True")
    (copy / text.name).write_text("other text " * 20)
    assert len({first, run_id(copy, text), run_id(checkout, copy / text.name)}) == 3


def test_a_config_dir_adds_arms(tmp_path):
    (tmp_path / "my configs/arm").mkdir(parents=True)
    (tmp_path / "my configs/arm/wide.yaml").write_text("name: wide\nflags:\n  muon-momentum: 0.8\n")
    assert arms("arm=wide", config_dir=tmp_path / "my configs")[1].flags["muon-momentum"] == 0.8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("replicate=3", "Unknown key `replicate`"),
        ("+replicate=3", "replicate"),
        ("+arm.flag.lr=1", "Unknown key `flag`"),
        ("arm=gtp3", "arm/gtp3.*gtp64"),
        ("steps=many", "steps"),
        ("steps=0", "steps must be 1 or more"),
        ("arm", "arm"),
        ("ranks=fake", "ranks must be real or emulated"),
        ("arm=gtp2,gtp4", "Add -m"),
        ("+flags.global-batch-size=96", "Arm gtp64: A global batch of 96 cannot be divided among 64"),
        ("+flags.global-batch-size=null", "global-batch-size is not set"),
        ("+arm.flags.tensor-parallel-num-weight-shards=0", "whole number"),
        ("arm=gtp4 ranks=real world_size=2", "multiple of 4 ranks"),
        ("code.path=/no/such/folder", "has no megatron/core"),
        ("data.path=/no/such/file", "is not a file"),
        ("+flags.save=/tmp/x", "twinrun sets --save itself"),
        ("+flags.finetune=true", "twinrun sets --finetune itself"),
        ("steps=5 +flags.train-iters=6", "set twice"),
        ("+arm.env.HF_TOKEN=abc", "holds a secret"),
        ("experiment=muon_qkv optimizer=adam", "sets `optimizer` itself"),
        ("replicates=4 max_replicates=3", "replicates <= max_replicates"),
        ("trainer=megatron ranks=emulated", "Use ranks=real"),
        ("branch_from=/tmp", "need trainer=megatron"),
    ],
)
def test_bad_input_says_what_is_wrong(overrides, message):
    with pytest.raises(InputError, match=message):
        planned(*overrides.split(" "))


@pytest.mark.parametrize(("more", "is_said"), [((), True), (("+flags.tokenizer-type=NullTokenizer",), False)])
def test_the_plan_says_when_our_script_lacks_a_tokenizer(more, is_said):
    (comparison,) = planned("trainer=megatron", "arm=gtp2", *more).comparisons
    assert any("without a tokenizer" in note for note in comparison.notes) == is_said


def test_a_sweep_past_the_limit_is_refused():
    with pytest.raises(InputError, match="between 1 and 1000"):
        planned("seed=range(1,1000000000)", sweep=True)


def test_a_release_is_installed_once_with_one_line(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "twinrun")
    monkeypatch.setenv("TWINRUN_CACHE", str(tmp_path))
    code = compose(["code=megatron-0.19.2"]).shared.code
    assert sources.megatron(code).path == str(tmp_path / "megatron-core-0.19.2")
    sources.megatron(code)
    assert len(caplog.messages) == 1


def test_a_history_stands_for_its_floor(tmp_path):
    (tmp_path / "floor.json").write_text("{}")
    experiment = plan(compose([f"floor={tmp_path}"]), [])
    declared = experiment.declare(folder := experiment.folder(tmp_path / "out"), anew=True)
    assert folder.floor(declared.comparisons[0].analysis.floor_digest).read_text() == "{}"


@pytest.mark.parametrize(("steps", "is_said"), [(10, False), (10**6, True)])
def test_steps_past_a_recipes_length_are_said_to_change_its_schedule(steps, is_said):
    overrides = ["trainer=megatron", "arm=tp2", "+model.flags.train-iters=100", f"steps={steps}"]
    (planned,) = plan(compose(overrides), []).comparisons
    assert any("stretches its learning-rate schedule" in note for note in planned.notes) == is_said


def test_a_config_that_is_composed_again_shows_edits_and_nothing_of_the_last_one(tmp_path, monkeypatch):
    compose(["arm=tp2"]).shared.arm.flags.clear()
    assert compose(["arm=tp2"]).shared.arm.flags
    (tmp_path / "arm").mkdir()
    for name in ("first", "second"):
        (tmp_path / "arm/mine.yaml").write_text(f"name: {name}")
        monkeypatch.setenv("ARM", name)
        assert compose(["arm=mine"], config_dir=tmp_path).shared.arm.name == name
        assert compose(["arm.name=${oc.env:ARM}"]).shared.arm.name == name
