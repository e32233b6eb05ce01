"""Ablations and tuning under Megatron's two trainers."""

import json
import random
from pathlib import Path

import pytest

from twinrun.cli import main
from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.frameworks.megatron.arms import corpus, flags, sources
from twinrun.launch.plan.planner import plan

SHORT = ("model=small", "optimizer=adam", "steps=4", "+flags.num-layers=1", "+flags.global-batch-size=8")
SCRIPT = ("trainer=megatron", "+flags.tokenizer-type=NullTokenizer", "+flags.vocab-size=256")


@pytest.fixture
def texts(tmp_path, monkeypatch):
    """English to train on, other English that is held out, and noise. Each is also an indexed dataset."""
    english = Path(sources.text(None).path).read_bytes()
    noise = bytes(random.Random(0).choices(range(128, 255), k=20_000))
    monkeypatch.chdir(tmp_path)
    for name, content in {"english": english[:40_000], "held": english[-2_000:], "noise": noise}.items():
        Path(f"{name}.txt").write_bytes(content)
        for suffix in ("idx", "bin"):
            Path(f"{name}.{suffix}").symlink_to(
                f"{corpus.indexed(sources.text(f'{name}.txt'), 256)}.{suffix}"
            )


def planned(*overrides):
    return plan(compose([*SHORT, *overrides]), []).comparisons[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared", "other_corpus"),
    [
        pytest.param(
            ("data.path=english.txt", "data.held_out=held.txt"), "arm.data.path=noise.txt", id="builtin"
        ),
        pytest.param(
            (*SCRIPT, "+flags.data-path=english", "+flags.valid-data-path=held"),
            "+arm.flags.data-path=noise",
            id="script",
        ),
    ],
)
def test_another_depth_batch_size_and_corpus_each_get_a_verdict(launch, texts, shared, other_corpus):
    changes = {
        "depth": ["+arm.flags.num-layers=2"],
        "batch": ["+arm.flags.global-batch-size=4"],
        "corpus": [other_corpus],
    }
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/three.yaml").write_text(json.dumps({"name": "three", "comparisons": changes}))
    ran = launch(
        "--config-dir", "configs", "experiment=three", *SHORT, *shared, "ablation=true", "replicates=2"
    )
    assert ran.status == 0, ran.stderr
    depth, batch, other = ran.result["comparisons"]
    assert len(ran.runs()) == 8
    for comparison in (depth, batch, other):
        assert comparison["metric"] == "validation_loss" and comparison["ci_pct"]
        assert not [warning for warning in comparison["warnings"] if "MATCHED" in warning]
        assert {comparison["ablation"][arm]["tokens"] for arm in ("baseline", "candidate")} == {4 * 8 * 16}

    shallow, deep = depth["ablation"]["baseline"], depth["ablation"]["candidate"]
    # A layer has two norms, the weights of q, k and v, a projection and an MLP.
    assert deep["parameters"] - shallow["parameters"] == 4 * 32 + 64 * 32 + 32 * 32 + 2 * 128 * 32
    assert deep["flops"] > shallow["flops"] > 0 and deep["step_seconds"] > 0
    assert batch["ablation"]["candidate"]["steps"] == 8
    assert other["delta_pct"] > 1


def test_any_batch_size_evaluates_the_same_weights_to_the_same_loss(launch, texts):
    frozen = ("+flags.lr=0", "+flags.weight-decay=0", "ablation=true", "replicates=1", "steps=3")
    ran = launch(
        *SHORT[:2],
        *SHORT[3:],
        *frozen,
        "data.path=english.txt",
        "data.held_out=held.txt",
        "+arm.flags.global-batch-size=24",
    )
    ours, theirs = (run.metrics()[-1]["validation_loss"] for run in ran.runs())
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_an_arm_takes_its_own_optimizer_and_model_and_the_baselines_layout():
    comparison = planned("arm.optimizer=muon", "arm.model=medium", "ablation=true")
    baseline, candidate = comparison.runs(1)
    assert comparison.name == "muon-medium vs adam-baseline"
    assert [
        (run.flags["optimizer"], run.flags["lr"], run.flags["hidden-size"]) for run in (baseline, candidate)
    ] == [
        ("adam", 3e-3, 32),
        ("muon", 1e-2, 64),
    ]
    assert candidate.world_size == 1 and candidate.flags["num-layers"] == 1


def test_every_tuned_value_of_a_script_starts_from_the_init_of_its_seed():
    experiment = plan(compose([*SHORT, *SCRIPT, "arm=tp2", "+tune.lr=[1e-3,3e-3]", "replicates=2"]), [])
    inits = {
        run.seed: run.id for phase in experiment.preparations() for run in phase if run.purpose == "init"
    }
    assert len(inits) == 3 and all(run.init == inits[run.seed] for run in experiment.runs())


def test_a_script_with_another_tokenizer_is_judged_in_bits_per_byte(texts):
    whole = Path("held.txt").read_bytes()
    Path("half.txt").write_bytes(
        b"\n\n".join(part[: len(part) // 2].strip() or b"." for part in whole.split(b"\n\n"))
    )
    other = f"+arm.flags.valid-data-path={corpus.indexed(sources.text('half.txt'), 256)}"
    asked = (*SCRIPT, "ablation=true", "+flags.data-path=english", "+flags.valid-data-path=held", other)
    with pytest.raises(InputError, match="so they are compared in bits per byte"):
        planned(*asked, "+arm.flags.tokenizer-type=ByteLevelTokenizer")
    runs = planned(*asked, "+arm.flags.tokenizer-type=ByteLevelTokenizer", "data.held_out=held.txt").runs(1)
    assert [run.held_out.bytes_per_token for run in runs] == pytest.approx([1, 2], rel=0.05)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["arm.data.path=noise.txt"], "no held-out set in common"),
        (["data.held_out=held.txt"], "held.txt is not held out"),
        ([*SCRIPT, "+flags.data-path=english", "+flags.split='100,0,0'"], "holds out no data"),
        (
            [*SCRIPT, "+flags.data-path=english", "+flags.split='9,1,0'", "+arm.flags.data-path=noise"],
            "other data",
        ),
        ([*SCRIPT, "+flags.data-path=english", "+flags.valid-data-path=english"], "also trains on it"),
        (["+arm.flags.global-batch-size=24"], "both batch sizes divide"),
        ([*SCRIPT, "+flags.data-args-path=held.txt", "+flags.valid-data-path=held"], "Megatron ignores"),
        (["+arm.flags.train-iters=8"], "judged at equal tokens"),
        (["+tune.muon-momentum=[0.9,0.95]"], "would change nothing in baseline"),
        (["+tune.save-interval=[5,10]"], "changes nothing in baseline"),
    ],
)
def test_arms_that_cannot_be_judged_alike_are_not_planned(texts, overrides, reason):
    with pytest.raises(InputError, match=reason):
        planned("ablation=true", *overrides)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["+arm.flags.num-layers=2"], "add ablation=true"),
        (["+arm.flags.global-batch-size=16"], "add ablation=true"),
        (["+tune.learning-rate=[1e-3,3e-3]"], "unrecognized arguments: --learning-rate"),
        (["+tune.log-interval=[1,2]"], "does not act"),
        (
            [
                "sizes=[small,medium]",
                *(f"+flags.{name}=32" for name in ("hidden-size", "ffn-hidden-size", "num-attention-heads")),
            ],
            "do not differ",
        ),
    ],
)
def test_what_megatron_must_be_asked_about_is_refused_before_anything_trains(launch, overrides, reason):
    ran = launch(*SHORT[1:], "arm=tp1", "tune_beyond=0", *overrides)
    assert (ran.status, ran.runs()) == (2, []) and reason in ran.stderr


def test_the_end_of_a_text_is_held_out_without_what_training_also_reads(tmp_path):
    lines = [f"This is line {number:05} of a text that is long enough.\n" for number in range(200)]
    (text := tmp_path / "text.txt").write_text("".join([*lines[:-2], lines[0], lines[-1]]))
    run = planned("ablation=true", f"data.path={text}").baseline[0]
    assert run.held_out.training_bytes == 190 * len(lines[0])
    assert Path(run.held_out_text.path).read_text() == "".join([*lines[190:-2], lines[-1]])


@pytest.mark.parametrize("command", ["audit", "diff", "check"])
def test_a_command_that_would_ignore_tuning_refuses_it(command, capsys):
    assert main([command, "arm=tp2", "+tune.lr=[1e-3,3e-3]"]) == 2
    assert "For tune, use `twinrun launch`" in capsys.readouterr().err


def test_a_smaller_batch_stretches_the_schedule_but_not_a_tuned_count():
    asked = ("ablation=true", "+arm.flags.global-batch-size=4", "+flags.lr-decay-iters=3")
    run = planned(*asked, "+tune.lr-warmup-iters=[1,2]").candidate[0]
    assert [run.flags[name] for name in ("train-iters", "lr-decay-iters", "lr-warmup-iters")] == [8, 6, 1]


def test_sizes_may_be_the_users_recipes_which_win_over_ours_of_that_name(tmp_path):
    for name, width in (("small", 16), ("wide", 64)):
        (script := tmp_path / "train.sh").write_text(f"torchrun pretrain_gpt.py --hidden-size {width}")
        assert main(["init", "--from-args", str(script), "--name", name, "--out", str(tmp_path)]) == 0
    composed = compose(["sizes=[small,wide]", "arm.optimizer=muon"], config_dir=tmp_path)
    for config, width in zip(composed.comparisons.values(), (16, 64), strict=True):
        ours, theirs = (flags.layered(config, arm) for arm in (config.baseline, config.arm))
        assert (config.trainer.name, ours["hidden-size"]) == ("megatron", width)
        assert theirs == ours | config.arm.optimizer.flags
