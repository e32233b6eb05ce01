"""`trainer=bridge` on the real Megatron-Bridge. benchmarks/bridge.py also runs a recipe with experts."""

import pytest
from tensor_commands import command  # noqa: F401

from twinrun.cli import main
from twinrun.configs.compose import compose

SMALL = "model.num_layers=1,model.hidden_size=64,model.num_attention_heads=4"
VANILLA = "trainer=bridge", "trainer.recipe=vanilla_gpt_pretrain_config", f"+args=[{SMALL}]", "shrink=true"


@pytest.fixture
def twinrun(command, workers, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    with workers.lent():
        yield command


@pytest.mark.slow
def test_a_resumed_recipe_passes_and_another_norm_epsilon_is_named(twinrun):
    ran = twinrun("check", *VANILLA, "steps=8", "arm.resume_at=4", "+arm.args=[]", "replicates=1", "--json")
    assert [check["outcome"] for check in ran.json["checks"]][1:] == ["no findings", "passed"], ran.json[
        "checks"
    ]
    assert ran.json["loss"]["comparisons"][0]["verdict"] == "identical"
    other = twinrun("diff", *VANILLA, "steps=8", "+arm.args=[model.layernorm_epsilon=1e-3]", "--json")
    assert (other.status, other.json["stage"]) == (1, "forward"), other.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("model.tensor_paralel=2", "model.tensor_paralel"),
        ("+model.nothing=2", "no setting model.nothing"),
        ("model.masked_softmax_fusion=false", "on a CPU or shrunken they would not"),
        ("train.global_batch_size=64", "see the same batches"),
        ("checkpoint.load=/elsewhere", "twinrun sets checkpoint.load itself"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused_before_anything_runs(twinrun, override, said, tmp_path):
    ran = twinrun("launch", *VANILLA, f"+arm.args=[{override}]")
    assert (ran.status, said in ran.stderr) == (2, True), ran.stderr
    assert not (tmp_path / "outputs").exists()


def test_init_reads_a_command_of_run_recipe(tmp_path, capsys):
    def init(name, words):
        return main(
            [
                "init",
                "--name",
                name,
                "--out",
                str(tmp_path),
                "--",
                "torchrun",
                "s/run_recipe.py",
                *words.split(),
            ]
        )

    assert init("mine", "--model llama32_1b --mode pretrain -tp 2 --save_dir /x optimizer.lr=1e-4") == 0
    assert "checkpoint.save" in capsys.readouterr().out
    config = compose(["model=mine", "baseline=single"], config_dir=tmp_path).shared
    assert (config.trainer.name, config.trainer.recipe) == ("bridge", "llama32_1b_pretrain_config")
    assert config.args == ["model.tensor_model_parallel_size=2", "optimizer.lr=1e-4"]
    assert not (config.arm.flags or config.optimizer.flags or config.baseline.parallel)
    for words in ("--model llama32_1b --mode lora", "--recipe r --step-func vlm_step", "-tp 2"):
        assert init("other", words) == 2
    assert not (tmp_path / "model/other.yaml").exists()
