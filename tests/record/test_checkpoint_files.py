"""`diff --checkpoints` on .pt and safetensors files."""

import argparse
import os

import pytest
import torch
from safetensors.torch import save_file

from twinrun.errors import InputError
from twinrun.workflows.diff_checkpoints import diff_checkpoints


def weights():
    generator = torch.Generator().manual_seed(0)
    return {
        "layers.0.weight": torch.randn(24, 16, generator=generator).bfloat16(),
        "layers.1.weight": torch.randn(24, 16, generator=generator),
        "mask": torch.full((4, 4), -torch.inf).triu(1),
        "count": torch.tensor(7),
        "empty": torch.zeros(0),
    }


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        (save_file if path.suffix == ".safetensors" else torch.save)(content, path)
        return path

    return save


@pytest.mark.parametrize("names", [("a.pt", "b.pt"), ("a.pt", "b.safetensors"), ("a.safetensors", "b.bin")])
def test_only_the_changed_weight_is_named(saved, names):
    changed = weights()
    assert diff_checkpoints(saved(names[0], weights()), saved(names[1], changed)).findings == []
    changed["layers.1.weight"] *= 1.5
    (finding,) = diff_checkpoints(saved(names[0], weights()), saved(names[1], changed)).findings
    assert (finding.parameter, finding.relative_difference) == ("layers.1.weight", pytest.approx(0.5))


def test_a_training_checkpoint_matches_the_shards_of_its_export(saved):
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in weights().items()}
    training = {"model": wrapped, "optimizer": {"state": [torch.ones(3)]}, "args": argparse.Namespace(lr=1)}
    shards = [saved(f"export/{name}.safetensors", {name: tensor}) for name, tensor in weights().items()]
    result = diff_checkpoints(saved("a.pt", training), shards[0].parent)
    assert (result.findings, result.stages[0].bitwise_equal) == ([], 4)
    assert all(word in " ".join(result.not_checked) for word in ("argparse.Namespace", ": optimizer"))


def test_the_optimizers_state_is_compared_where_both_have_it(saved):
    old, new = ({"model": weights(), "optimizer": {"state": [torch.ones(3) * size]}} for size in (1, 2))
    (finding,) = diff_checkpoints(saved("a.pt", old), saved("b.pt", new)).findings
    assert (finding.parameter, finding.block) == ("optimizer", "state.0")


def test_no_code_in_a_file_runs(saved, tmp_path):
    mark, plain = tmp_path / "ran", saved("plain.pt", weights())
    harmless = saved("a.pt", {"model": weights(), "hook": Calls(open, str(mark), "w")})
    assert "would make" in " ".join(diff_checkpoints(plain, harmless).not_checked)
    with pytest.raises(InputError, match="more than tensors"):
        diff_checkpoints(plain, saved("b.pt", {"model": weights(), "hook": Calls(os.mkdir, str(mark))}))
    assert not mark.exists()


def test_a_pickled_model_and_another_model_are_refused(saved):
    with pytest.raises(InputError, match=r"state_dict\(\)"):
        diff_checkpoints(saved("a.pt", weights()), saved("b.pt", torch.nn.Linear(2, 2)))
    with pytest.raises(InputError, match="different models"):
        diff_checkpoints(saved("a.pt", weights()), saved("b.pt", torch.nn.Linear(2, 2).state_dict()))


@pytest.mark.parametrize("name", ["cut.pt", "cut.safetensors"])
def test_a_file_that_is_cut_short_is_named(saved, name):
    cut = saved(name, weights())
    cut.write_bytes(cut.read_bytes()[:900])
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        diff_checkpoints(saved("a.pt", weights()), cut)


def test_the_optimizer_in_a_trainers_folder_is_compared(saved):
    folders = []
    for name, momentum in (("a", 1.0), ("b", 1.0), ("c", 2.0)):
        saved(f"{name}/model.safetensors", weights())
        state = {"state": {0: {"exp_avg": torch.full((24, 16), momentum)}}, "param_groups": [{"lr": 0.1}]}
        folders.append(saved(f"{name}/optimizer.pt", state).parent)
    assert diff_checkpoints(*folders[:2]).findings == []
    (finding,) = diff_checkpoints(*folders[::2]).findings
    assert (finding.parameter, finding.block) == ("optimizer", "state.0.exp_avg")
