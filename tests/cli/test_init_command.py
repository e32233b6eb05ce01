"""`twinrun init -- COMMAND`: a command that the user's shell has expanded."""

import os
import shlex

import pytest

from twinrun.cli import main
from twinrun.configs.compose import compose

FLAGS = "--num-layers 2 --name other --out=x --bf16 --tag '$HOME *' --save ckpt --hf-token hunter2"


@pytest.fixture
def init(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_ALGO": "Ring", "NCCL_VERSION": "2", "HF_TOKEN": "hunter2"})

    def run(command):
        status = main(["init", "--name", "mine", "--out", str(tmp_path), "--", *shlex.split(command)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    "command",
    [
        FLAGS,
        f"python pretrain_gpt.py {FLAGS}",
        f"srun --nodes 2 -- torchrun --nproc-per-node 8 '/my code/pretrain_gpt.py' {FLAGS}",
        f"python bind.py --cores 4 pretrain_gpt.py {FLAGS}",
        f"srun bash -c {shlex.quote(f'cd / && torchrun --rank $RANK pretrain_gpt.py {FLAGS} | tee log')}",
    ],
)
def test_a_launcher_in_front_makes_no_difference(init, tmp_path, command):
    status, printed = init(command)
    assert status == 0, printed
    model = compose(["model=mine"], config_dir=tmp_path).shared.model
    assert model.flags == {"num-layers": 2, "name": "other", "out": "x", "bf16": True, "tag": "$HOME *"}
    assert model.env == {"NCCL_ALGO": "Ring"}
    assert "hunter2" not in printed


def test_the_first_commands_to_try_need_no_paths(init, tmp_path):
    _, printed = init("bash -c 'python pretrain_gpt.py --data-path $DATA --num-layers $N'")
    audit, shrunken, real = (line.partition("model=mine ")[2] for line in printed.splitlines()[-3:])
    assert audit == "arm=recipe baseline=single model.flags.num-layers=VALUE"
    assert shrunken == f"{audit} shrink=true"
    assert "model.flags.data-path=VALUE" in real


@pytest.mark.parametrize("command", ["bash train.sh --size 7b", "python pretrain_gpt.py"])
def test_a_command_without_a_scripts_flags_is_refused(init, tmp_path, command):
    status, printed = init(command)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert "give the training command" in printed


@pytest.mark.parametrize("source", [[], ["--from-args", "job.sh", "--", "python", "t.py", "--a"]])
def test_exactly_one_source_is_needed(tmp_path, source):
    with pytest.raises(SystemExit, match="2"):
        main(["init", "--name", "mine", "--out", str(tmp_path), *source])
