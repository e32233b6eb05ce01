"""`twinrun init`: job scripts as people write them, and Megatron's own argument dump."""

import shlex

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sample_logs import PUBLIC_DATA, needs_public_data

from twinrun.cli import main
from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.formats.megatron_output import parse_arguments
from twinrun.frameworks.megatron.recipe.config import Recipe
from twinrun.frameworks.megatron.recipe.job_script import read_job_script
from twinrun.launch.plan.planner import plan
from twinrun.launch.plan.resolve import resolve

SHARED_LOG = PUBLIC_DATA / "megatron-0.21/tp1_log1/rank0.log"

JOB = r"""#!/bin/bash
#SBATCH --nodes=2 --job-name="it's mine"
set -euo pipefail
export CUDA_DEVICE_MAX_CONNECTIONS=1 WANDB_API_KEY=0123abcd PATH=/opt/bin:$PATH
touch {marker}
LAYERS=${{LAYERS:-2}}
GBS=$((8 * LAYERS))
DATA="/data/my corpus"
MODEL_ARGS=(
    --num-layers $LAYERS  # shallow
    --hidden-size=64
)
echo "python old.py --num-layers 9"
srun --nodes 2 torchrun --nproc_per_node 8 "$HOME/Megatron LM/pretrain_gpt.py" \
    "${{MODEL_ARGS[@]}}" --global-batch-size "$GBS" \
    --data-path 0.5 "$DATA/a" 0.5 "${{DATA}}/b" --split 98,2,0 \
    --lr 3e-4 --bf16 $EXTRA_ARGS \
    --save "$(touch {marker})/ckpt" --tensorboard-dir $TB --hf-token hunter2 \
    --tokenizer-model $TOKENIZER 2>&1 | tee out.log
"""


@pytest.fixture
def init(tmp_path, capsys):
    def run(text, source="--from-args", name="mine"):
        (tmp_path / "input").write_bytes(text if isinstance(text, bytes) else text.encode())
        status = main(
            ["init", source, str(tmp_path / "input"), "--name", name, "--out", str(tmp_path / "my dir")]
        )
        return status, "".join(capsys.readouterr())

    return run


def flags_in(script):
    recipe = Recipe()
    recipe.add_flags(read_job_script(script).words)
    return recipe


@pytest.mark.parametrize(
    "saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "windows"]
)
def test_a_job_script_becomes_a_config_and_is_never_run(init, tmp_path, saved):
    status, printed = init(saved(JOB.format(marker=tmp_path / "ran")))
    assert (status, (tmp_path / "ran").exists()) == (0, False)

    config = compose(["model=mine", "model.flags.tokenizer-model=t"], config_dir=tmp_path / "my dir").shared
    assert (config.trainer.name, config.optimizer.flags) == ("megatron", {})
    assert config.model.env == {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    assert config.model.flags == {
        "num-layers": 2,
        "hidden-size": 64,
        "global-batch-size": 16,
        "data-path": [0.5, "/data/my corpus/a", 0.5, "/data/my corpus/b"],
        "split": "98,2,0",
        "lr": 3e-4,
        "bf16": True,
        "tokenizer-model": "t",
    }
    for mention in (
        "$EXTRA_ARGS",
        "$TOKENIZER",
        "$TB",
        "--save",
        "--tensorboard-dir",
        "--hf-token",
        "WANDB_API_KEY",
    ):
        assert mention in printed
    written = printed + (tmp_path / "my dir/model/mine.yaml").read_text()
    assert "hunter2" not in written and "0123abcd" not in written
    following = shlex.split(printed.partition("Next: ")[2])
    assert following[:5] == ["twinrun", "launch", "--config-dir", str(tmp_path / "my dir"), "model=mine"]
    assert following[-1] == "model.flags.tokenizer-model=VALUE"


def test_a_value_that_is_still_unknown_stops_the_launch(init, tmp_path):
    init("python pretrain_gpt.py --global-batch-size 8 --train-iters 1 --lr $RATE")
    with pytest.raises(InputError, match=r"model\.flags\.lr=VALUE"):
        plan(compose(["model=mine", "arm=gtp2"], config_dir=tmp_path / "my dir"), [])


@pytest.mark.parametrize(
    "script",
    [
        "--a 1\n--b two\n--c",
        'ARGS="--a 1 \\\n --b two"\nARGS+=" --c"\npython t.py $ARGS',
        'O=" --a 1 --b two --c"\ncmd="python -u $DIR/t.py ${O}"\nsrun -l sh -c "${cmd} 2>&1 > log"',
        "python t.py --a 0 --a=1 > log --b 'two' --c",
        'A=(--a 1 --b two)\nX=x\nif [ "$X" = y ]; then A+=(--d); else A+=(--c); fi\npython t.py ${A[@]}',
        "S=s\ncase $S in l) N=9 ;; s|m) N=1 ;; *) exit 1 ;; esac\npython t.py --a $N --b two --c",
        ': "${N:=1}"\n[ -n "$N" ] && C=--c\nmain() {\n python t.py --a $N --b ${B-two} $C\n}\nmain',
        'if [ -n "$JOB" ]; then\nsrun t.py --a 1 --b two --c\nelse\npython t.py --a 1 --b two --c\nfi',
    ],
)
def test_other_ways_to_write_one_command_give_the_same_flags(script):
    recipe = flags_in(script)
    assert (recipe.flags, recipe.unresolved) == ({"a": 1, "b": "two", "c": True}, {})


@pytest.mark.parametrize(
    ("script", "flags", "variable"),
    [
        ('N=1\nif [ "$BIG" = 1 ]; then N=9; fi\npython t.py --a $N', {"a": "???"}, "$N"),
        ("for N in 1 2; do python t.py --a $N; done", {"a": "???"}, "$N"),
        ("N=$(nproc)\npython t.py --a $((N * 2))", {"a": "???"}, "$(nproc)"),
        ('O="--c"\n[ -d x ] && O="$O --d"\npython t.py $O', {"c": True, "d": "???"}, "$O"),
        ('python t.py --c "$@"', {"c": True}, "$@"),
    ],
)
def test_what_only_running_would_tell_is_named_and_never_guessed(script, flags, variable):
    recipe = flags_in(script)
    assert (recipe.flags, list(recipe.unresolved)) == (flags, [variable])


def test_values_stay_text_and_a_scripts_own_flags_keep_their_spelling(init, tmp_path):
    init("python t.py --global-batch-size 8 --train-iters 1 --my_flag '${oc.env:HOME}' --tag no")
    overrides = ["model=mine", "arm=gtp2"]
    flags = plan(compose(overrides, config_dir=tmp_path / "my dir"), []).runs()[0].flags
    assert (flags["my_flag"], flags["tag"]) == ("${oc.env:HOME}", "no")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("echo hello", {}, "No command gives a .py script any flags"),
        ("python t.py --a 1 \\ \n  --b 2", {}, "Line 2 begins with --b"),
        ("python t.py --a 1\npython t.py --a 2", {}, "Lines 1, 2"),
        (b"\0\1\2", {}, "binary"),
        ("A=xx\n" + "A=$A$A\n" * 40 + "python t.py --a $A", {}, "grows past"),
        ("python t.py --a 1", {"name": "../x"}, "--name must"),
        ("python t.py --a 1", {"name": "tiny"}, "of its own named tiny"),
        ("iteration 1/ 10 | lm loss: 2.0 |", {"source": "--from-log"}, "Rank 0 prints them"),
    ],
)
def test_bad_input_is_one_error_and_writes_nothing(init, tmp_path, content, options, message):
    status, printed = init(content, **options)
    assert (status, (tmp_path / "my dir").exists()) == (2, False)
    assert message in printed


def test_a_config_with_other_contents_is_not_overwritten(init):
    assert [init(f"python t.py --a {value}")[0] for value in (1, 1, 2)] == [0, 0, 2]


@settings(derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, len(JOB)), st.integers(0, 30), st.text("\"'$(){}[]\\\n `#|&;=<-aif", max_size=6))
def test_a_damaged_script_gives_flags_or_an_input_error(at, cut, inserted):
    text = JOB.format(marker="x")
    try:
        recipe = flags_in(text[:at] + inserted + text[at + cut :])
    except InputError:
        return
    assert "\0" not in recipe.yaml() and "\\0" not in recipe.yaml()


@pytest.mark.slow
@needs_public_data
def test_a_config_from_a_log_resolves_to_the_settings_of_that_log(init, tmp_path, workers):
    status, printed = init(SHARED_LOG.read_text(), "--from-log")
    assert status == 0, printed
    experiment = plan(compose(["model=mine", "arm=gtp2"], config_dir=tmp_path / "my dir"), [])
    resolved = resolve(experiment, experiment.folder(tmp_path), workers)[experiment.runs()[0].id]
    logged = parse_arguments(SHARED_LOG.read_text())
    shared = logged.keys() & resolved.keys()
    assert len(shared) > 900
    # Paths that twinrun owns, and the norm that it logs.
    expected = {"save", "load", "pretrained_checkpoint", "tensorboard_dir", "log_params_norm"}
    assert {name for name in shared if logged[name] != resolved[name]} == expected
