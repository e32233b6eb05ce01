"""What counts as having loaded the shared init."""

import hashlib
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

from twinrun.formats.spec import digest_of
from twinrun.harness import saved_weights

EMBEDDING, FC1, NORM = (
    "embedding.word_embeddings.weight",
    "decoder.layers.mlp.linear_fc1.weight",
    "norm.weight",
)


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {EMBEDDING: (40, 16), FC1: (3, 24, 16), NORM: (16,)}
    return {key: 0.02 * torch.randn(shape, generator=generator) for key, shape in shapes.items()}


def padded(tensor, value=0.0):
    return torch.nn.functional.pad(tensor, (0, 0, 0, 8), value=value)


def through_fp8(tensor):
    return tensor.to(torch.float8_e4m3fn).bfloat16()


def nudged(tensor, by):
    tensor.view(-1)[-1] += by
    return tensor


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_weights, "_PIECE_ELEMENTS", 100)

    def saved(name, tensors):
        with warnings.catch_warnings(action="ignore"):
            dcp.save(tensors, checkpoint_id=tmp_path / name, no_dist=True)
        return str(tmp_path / name)

    return saved


@pytest.mark.parametrize(
    ("key", "change", "quantized", "is_same"),
    [
        (FC1, torch.Tensor.bfloat16, None, True),
        (FC1, torch.Tensor.half, None, True),
        (FC1, padded, None, True),
        (FC1, through_fp8, "fp8", True),
        (EMBEDDING, lambda tensor: tensor[:32], None, True),
        (EMBEDDING, padded, None, True),
        (FC1, through_fp8, None, False),
        (FC1, lambda tensor: nudged(tensor, 1e-7), None, False),
        (FC1, lambda tensor: nudged(tensor, 1e-3).bfloat16(), None, False),
        (FC1, lambda tensor: through_fp8(nudged(tensor, 0.02)), "fp8", False),
        (FC1, lambda _: weights(seed=1)[FC1], "fp4", False),
        (FC1, lambda tensor: tensor[:, :16], None, False),
        (EMBEDDING, through_fp8, "fp8", False),
        (EMBEDDING, lambda tensor: padded(tensor, 0.01), None, False),
        (EMBEDDING, lambda tensor: tensor[8:], None, False),
    ],
)
def test_rounding_and_padding_are_the_same_weights_and_nothing_else_is(save, key, change, quantized, is_same):
    source, loaded = save("source", weights()), save("loaded", weights() | {key: change(weights()[key])})
    fingerprint = saved_weights.loaded_fingerprint(loaded, source, quantized)
    assert (fingerprint == saved_weights.fingerprint(source)) == is_same


def test_the_pieces_hash_to_what_stored_runs_have_from_whole_tensors(save):
    whole = {key: hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for key, tensor in weights().items()}
    assert saved_weights.fingerprint(save("a", weights() | {FC1: padded(weights()[FC1])})) == digest_of(whole)
