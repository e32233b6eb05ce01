"""The stand-in for FlexAttention, against attention written out."""

import itertools

import pytest


@pytest.mark.slow
def test_it_keeps_to_the_mask_the_scale_and_the_grouped_heads():
    import torch
    from torch.nn.attention import flex_attention as flex

    from twinrun.harness.torchtitan.cpu import dense_attention

    torch.manual_seed(0)
    q, k, v = torch.randn(2, 4, 8, 16), torch.randn(2, 2, 8, 16), torch.randn(2, 2, 8, 16)
    starts = torch.tensor([3, 5])

    def within_a_document(batch, head, query, key):
        return (query >= key) & ((query >= starts[batch]) == (key >= starts[batch]))

    mask = flex.create_block_mask(within_a_document, 2, None, 8, 8, "cpu")
    given = {"score_mod": None, "scale": 0.3, "enable_gqa": True, "return_aux": flex.AuxRequest(lse=True)}
    ours, our_extras = dense_attention(q, k, v, block_mask=mask, **given)
    scores = 0.3 * q @ k.repeat_interleave(2, 1).mT
    for batch, query, key in itertools.product(range(2), range(8), range(8)):
        if not within_a_document(batch, 0, torch.tensor(query), torch.tensor(key)):
            scores[batch, :, query, key] = -torch.inf
    expected = scores.softmax(-1) @ v.repeat_interleave(2, 1)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(our_extras.lse, scores.logsumexp(-1))
