import pickle
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

QKV = "decoder.layers.self_attention.linear_qkv.weight"
EXPERTS = "decoder.layers.mlp.experts.experts.linear_fc1.weight"
MOMENTUM = f"optimizer.state.momentum_buffer.{QKV}"


def model():
    generator = torch.Generator().manual_seed(0)
    shapes = {
        QKV: (2, 24, 16),
        EXPERTS: (2, 3, 32, 16),
        MOMENTUM: (2, 24, 16),
        "output_layer.weight": (40, 16),
    }
    return {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}


@pytest.fixture
def diff(command, tmp_path):
    def run(tensors):
        with warnings.catch_warnings(action="ignore"):
            for name, saved in (("a", model()), ("b", tensors)):
                dcp.save(saved, checkpoint_id=tmp_path / name, no_dist=True)
        return command("diff", "--checkpoints", tmp_path / "a", tmp_path / "b", "--json")

    return run


def found(answer):
    return [(finding["parameter"], finding["block"]) for finding in answer.json["findings"]]


def test_padding_is_no_difference(diff):
    padded = {key: torch.nn.functional.pad(tensor, (0, 0, 0, 8)) for key, tensor in model().items()}
    answer = diff(padded)
    assert (answer.status, answer.json["stage"]) == (0, None)
    assert answer.json["stages"][0]["bitwise_equal"] == 11


def test_the_layer_the_expert_and_the_optimizer_state_are_named_largest_weight_first(diff):
    changed = model()
    changed[EXPERTS][1, 2] *= 1.5
    changed[QKV][0] *= 1.01
    changed[MOMENTUM][1] *= 3
    answer = diff(changed)
    assert answer.status == 1
    assert found(answer) == [
        ("decoder.layers.1.mlp.experts.local_experts.2.linear_fc1.weight", None),
        ("decoder.layers.0.self_attention.linear_qkv.weight", None),
        ("decoder.layers.1.self_attention.linear_qkv.weight", "momentum_buffer"),
    ]
    assert answer.json["findings"][0]["relative_difference"] == pytest.approx(0.5)
    assert answer.json["findings"][0]["signature"] == "same direction, 1.50x the size"


def test_rows_in_another_order_are_called_that(diff):
    answer = diff({**model(), "output_layer.weight": model()["output_layer.weight"].roll(4, 0)})
    assert answer.json["findings"][0]["signature"] == "nearly the same rows, in another order"


@pytest.mark.parametrize("shape", [(3, 24, 16), (2, 32, 16), (2, 24, 8)])
def test_different_models_are_refused(diff, shape):
    answer = diff({**model(), QKV: torch.ones(shape)})
    assert (answer.status, answer.stdout) == (2, "")
    assert "different models" in answer.stderr


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_an_index_cannot_run_code(command, tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touching(tmp_path / "ran")))
    assert command("diff", "--checkpoints", tmp_path, tmp_path).status == 2
    assert not (tmp_path / "ran").exists()


def test_saved_arguments_cannot_run_code(diff, tmp_path):
    (tmp_path / "b").mkdir()
    torch.save({"args": Touching(tmp_path / "ran")}, tmp_path / "b" / "common.pt")
    assert diff(model()).status == 0
    assert not (tmp_path / "ran").exists()


def test_a_cut_file_and_a_missing_folder_are_bad_input(diff, command, tmp_path):
    diff(model())
    (shard,) = (tmp_path / "b").glob("*.distcp")
    shard.write_bytes(shard.read_bytes()[:1000])
    for other, message in (("b", "not a readable"), ("absent", "not a checkpoint")):
        answer = command("diff", "--checkpoints", tmp_path / "a", tmp_path / other)
        assert (answer.status, message in answer.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(("more", "differs"), [("+flags.lr=0", False), ("+flags.lr=0.01", True)])
def test_megatrons_checkpoints_of_two_layouts(launch, command, more, differs):
    layout = ("arm=tp2", "+arm.flags.tensor-parallel-num-weight-shards=4", "ranks=real", "+flags.swiglu=true")
    runs = launch(*layout, "steps=2", "replicates=1", "+flags.lr-warmup-fraction=0", more).runs()
    findings = command("diff", "--checkpoints", *(run.path for run in runs), "--json").json["findings"]
    weights = [finding for finding in findings if finding["block"] in (None, "q", "k", "v")]
    assert bool(weights) == differs
    if differs:
        assert weights[0]["parameter"].endswith("linear_qkv.weight")
        assert [finding["block"] for finding in weights[:4]] == [None, "q", "k", "v"]
