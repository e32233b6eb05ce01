"""Newton-Schulz on a CPU gives the bits of the plain rule: widen, multiply, round."""

import pytest
import torch

from twinrun.harness.cpu.wide_matmuls import widened


@pytest.fixture(autouse=True)
def muons_precision():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision(before)


def step(x):
    gram = x @ x.mT
    return torch.addmm(x, torch.addmm(gram, gram, gram, alpha=2.0315, beta=-4.775), x, beta=3.4445)


def plain_step(x):
    gram = (x.float() @ x.mT.float()).bfloat16()
    mixed = torch.addmm(gram.float(), gram.float(), gram.float(), alpha=2.0315, beta=-4.775).bfloat16()
    return torch.addmm(x.float(), mixed.float(), x.float(), beta=3.4445).bfloat16()


@pytest.mark.parametrize("shape", [(1, 8192), (32, 64), (64, 128), (64, 1024), (100, 1500)], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_no_shortcut_changes_a_bit(shape, is_transposed):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    ours = plain = (x / x.norm()).bfloat16()
    if is_transposed:
        ours = plain = plain.mT.contiguous().mT
    random_state = torch.get_rng_state()
    for _ in range(8):
        ours, plain = widened(step)(ours), plain_step(plain)
        assert torch.equal(ours, plain)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.backends.mkldnn.enabled


def test_a_matrix_that_changes_in_place_is_widened_again():
    def twice(x):
        return x @ x, x.mul_(2) @ x

    first, second = widened(twice)(torch.ones(4, 4, dtype=torch.bfloat16))
    assert torch.equal(second, 4 * first)
