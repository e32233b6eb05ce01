"""`twinrun init` on recipes in the YAML form of Megatron-LM's functional tests."""

import pytest

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.workflows.init import init as make_config

RECIPE = r"""
ENV_VARS:
  CUBLAS_WORKSPACE_CONFIG: :4096:8
  NVTE_FUSED_ATTN: 0
  WIDTH: 64
  WANDB_API_KEY: 0123abcd
SHARED: &shared
  --num-layers: 9
  --lr: 3e-4
MODEL_ARGS:
  <<: *shared
  --num-layers: 2  # shallow
  --hidden-size: ${WIDTH}
  --seq-length: ${LENGTH:-128}
  --bf16: true
  --swiglu: "true"
  --fp16: false
  --tag: no
  --split: 949,50,1
  --recompute-modules: "[mlp moe_act]"
  --window-size: [4, 0]
  --hierarchical-context-parallel-sizes: 2 2
  --moe-layer-freq: ([0]*1+[1]*1)
  --pipeline-model-parallel-layout: Et\\|\\(t\\)*1L
  --step-batch-size-schedule: "0:8 1B:16"
  --data-path: ${DATA_PATH}/text
  --save: ${SAVE}
MODEL_ARGS_2:
  --num-layers: 3
"""


def init(tmp_path, text, file="model_config.yaml"):
    (tmp_path / file).write_text(text)
    return make_config("mine", tmp_path / "out", file=tmp_path / file).recipe


@pytest.mark.parametrize("file", ["model_config.yaml", "recipe"])
def test_a_yaml_recipe_gives_the_flags_of_megatrons_runner(tmp_path, capsys, file):
    recipe = init(tmp_path, RECIPE.replace("\\\\", "\\"), file)
    assert (recipe.missing, recipe.script) == (["data-path"], "pretrain_gpt.py")
    assert capsys.readouterr() == ("", "")
    assert {"--fp16", "--save", "MODEL_ARGS_2", "WANDB_API_KEY"} <= {
        name for names in recipe.dropped.values() for name in names
    }
    model = compose(["model=mine", "model.flags.data-path=d"], config_dir=tmp_path / "out").shared.model
    assert model.env == {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NVTE_FUSED_ATTN": "0"}
    assert model.flags == {
        "num-layers": 2,
        "lr": 3e-4,
        "hidden-size": 64,
        "seq-length": 128,
        "bf16": True,
        "swiglu": True,
        "tag": "no",
        "split": "949,50,1",
        "recompute-modules": ["mlp", "moe_act"],
        "window-size": [4, 0],
        "hierarchical-context-parallel-sizes": [2, 2],
        "moe-layer-freq": "([0]*1+[1]*1)",
        "pipeline-model-parallel-layout": "Et|(t)*1L",
        "step-batch-size-schedule": "0:8 1B:16",
        "data-path": "d",
    }


def test_a_hybrid_recipe_names_its_own_script(tmp_path):
    assert init(tmp_path, "MODEL_ARGS:\n  --hybrid-layer-pattern: M*-\n").script == "pretrain_hybrid.py"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  command: python t.py --a 1\n", "needs MODEL_ARGS.*--from-log"),
        ("MODEL_ARGS:\n", "no flags"),
        ("MODEL_ARGS:\n  --a: 1\n --b: 2\n", "Line 3 is not valid YAML"),
        ("MODEL_ARGS: [--a, 1]\n", "one `name: value`"),
        ("MODEL_ARGS:\n  trainer.devices: 8\n", "is no flag"),
        ("MODEL_ARGS:\n  --a: {b: 1}\n", "nests"),
    ],
)
def test_other_yaml_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        init(tmp_path, text)
    assert not (tmp_path / "out").exists()
