"""The stand-ins' arithmetic, held to torch's own kernels and to recurrences written out step by step."""

import ast
import itertools
import os
import types
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from twinrun.errors import InputError
from twinrun.harness.cpu import linear, norms, recurrences
from twinrun.harness.cpu.attention import DotProductAttention, thd_get_partitioned_indices
from twinrun.harness.cpu.fused_adam import FusedAdam
from twinrun.harness.cpu.lacking import placeholder

HEADS, GROUPS, CHANNELS = 4, 2, 8
TAGS = ("tensor_model_parallel", "partition_dim", "partition_stride", "sequence_parallel")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def qkv(queries, keys, batch=2):
    shapes = ((queries, HEADS), (keys, GROUPS), (keys, GROUPS))
    return [torch.randn(tokens, batch, heads, CHANNELS, requires_grad=True) for tokens, heads in shapes]


def by_torch(query, key, value, visible):
    heads_first = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
    output = functional.scaled_dot_product_attention(*heads_first, visible, enable_gqa=True)
    return output.permute(2, 0, 1, 3).flatten(2)


def assert_same_with_gradients(ours, expected, inputs):
    torch.testing.assert_close(ours, expected)
    outer = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(tensor, inputs, outer) for tensor in (ours, expected)))


@pytest.mark.parametrize(
    ("mask", "window", "queries", "visible"),
    [
        ("no_mask", None, 6, lambda ones: ones),
        ("no_mask", (1, 2), 6, lambda ones: ones.tril(2).triu(-1)),
        ("causal", None, 6, lambda ones: ones.tril()),
        ("causal", (2, 0), 6, lambda ones: ones.tril().triu(-2)),
        ("causal", None, 4, lambda ones: ones.tril()),
        ("causal_bottom_right", None, 4, lambda ones: ones.tril(2)),
    ],
)
def test_attention_masks_and_windows(mask, window, queries, visible):
    inputs = qkv(queries, 6)
    ours = DotProductAttention(HEADS, CHANNELS, GROUPS, attn_mask_type=mask, window_size=window)(*inputs)
    assert_same_with_gradients(ours, by_torch(*inputs, visible(torch.ones(queries, 6).bool())), inputs)


def test_attention_under_an_arbitrary_mask_and_under_padding():
    inputs, attention = qkv(6, 6), DotProductAttention(HEADS, CHANNELS, GROUPS)
    hidden = (torch.rand(2, 1, 6, 6) < 0.5) & ~torch.eye(6).bool()
    torch.testing.assert_close(
        attention(*inputs, hidden, attn_mask_type="arbitrary"), by_torch(*inputs, ~hidden)
    )

    padding = torch.arange(6) >= torch.tensor([4, 6]).view(2, 1, 1, 1)
    padded = attention(*inputs, padding, attn_mask_type="padding")
    torch.testing.assert_close(padded[:4, :1], by_torch(*(tensor[:4, :1] for tensor in inputs), None))
    assert not padded[4:, 0].any()


def test_packed_sequences_attend_as_they_would_alone():
    inputs, attention = qkv(10, 10, batch=1), DotProductAttention(HEADS, CHANNELS, GROUPS)
    ends, padded_ends = torch.tensor([0, 3, 9]), torch.tensor([0, 4, 10])
    packed = attention(
        *(tensor[:, 0] for tensor in inputs),
        qkv_format="thd",
        attn_mask_type="padding_causal",
        **{f"cu_seqlens_{side}": ends for side in ("q", "kv")},
        **{f"cu_seqlens_{side}_padded": padded_ends for side in ("q", "kv")},
    )
    for start, end in ((0, 3), (4, 10)):
        alone = by_torch(
            *(tensor[start:end] for tensor in inputs), torch.ones(end - start, end - start).bool().tril()
        )
        torch.testing.assert_close(packed[start:end], alone[:, 0])


def test_an_offset_in_the_softmax_is_a_key_of_zeros_with_no_value():
    query, key, value = qkv(5, 5)
    ours = DotProductAttention(HEADS, CHANNELS, GROUPS, attn_mask_type="no_mask", softmax_type="off-by-one")
    longer = (functional.pad(tensor, (0, 0, 0, 0, 0, 0, 0, 1)) for tensor in (key, value))
    torch.testing.assert_close(ours(query, key, value), by_torch(query, *longer, None))


def test_a_context_rank_holds_two_mirrored_chunks_of_each_sequence():
    assert thd_get_partitioned_indices(torch.tensor([0, 4, 12]), 12, 2, 0).tolist() == [0, 3, 4, 5, 10, 11]


@pytest.mark.parametrize(("fused", "delayed"), list(itertools.product([False, True], repeat=2)))
def test_a_weights_gradient_arrives_whichever_way_it_is_handed_over(fused, delayed):
    layer = linear.GroupedLinear(
        2, 3, 5, device="cpu", fuse_wgrad_accumulation=fused, delay_wgrad_compute=delayed
    )
    weights, hidden = [layer.weight0, layer.weight1], torch.randn(7, 3, requires_grad=True)
    torch.nn.init.normal_(layer.bias1)
    for weight in weights:
        weight.main_grad = torch.ones(5, 3)
    parts = zip(hidden.split([3, 4]), weights, [layer.bias0, layer.bias1], strict=True)
    expected = torch.cat([functional.linear(*operands) for operands in parts])
    gradients = torch.autograd.grad(expected.square().sum(), [hidden, *weights])

    layer(hidden, [3, 4]).square().sum().backward()
    assert (layer.weight0.grad is None and bool(layer.weight0.main_grad.eq(1).all())) == delayed
    layer.backward_dw()
    arrived = [weight.main_grad - 1 if fused else weight.grad for weight in weights]
    torch.testing.assert_close((hidden.grad, *arrived), gradients)


@pytest.mark.parametrize(("is_first", "kept"), [(True, 0), (False, 1), (None, 1)])
def test_the_first_micro_batch_overwrites_main_grad(is_first, kept):
    layer = linear.Linear(3, 5, device="cpu", fuse_wgrad_accumulation=True)
    layer.weight.main_grad = torch.ones(5, 3)
    layer(torch.ones(2, 3), is_first_microbatch=is_first).sum().backward()
    assert layer.weight.main_grad.unique().tolist() == [2 + kept]


def test_fused_adam_counts_the_step_of_an_empty_group():
    optimizer = FusedAdam([{"params": [torch.zeros(1)]}, {"params": []}])
    optimizer.step()
    assert [group["step"] for group in optimizer.param_groups] == [1, 1]


def test_a_zero_centred_gain_starts_as_a_gain_of_one():
    hidden, centred = torch.randn(3, 8), norms.RMSNorm(8, zero_centered_gamma=True, device="cpu")
    assert not centred.weight.any()
    torch.testing.assert_close(centred(hidden), functional.rms_norm(hidden, (8,), eps=1e-5))


@pytest.mark.parametrize(("is_decoupled", "peer"), [(True, torch.optim.AdamW), (False, torch.optim.Adam)])
def test_fused_adam_takes_torchs_steps(is_decoupled, peer):
    ours, theirs = (torch.nn.Parameter(torch.linspace(-1, 1, 9)) for _ in range(2))
    settings = {"lr": 0.1, "betas": (0.8, 0.95), "weight_decay": 0.3}
    optimizers = FusedAdam([ours], adam_w_mode=is_decoupled, **settings), peer([theirs], **settings)
    for _ in range(5):
        ours.grad = theirs.grad = torch.randn(9)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
    assert optimizers[0].param_groups[0]["step"] == 5


def test_the_causal_convolution_is_torchs_and_starts_again_with_each_sequence():
    x, weight, bias = torch.randn(1, 3, 7), torch.randn(3, 4), torch.randn(3)

    def expected(part):
        return functional.silu(functional.conv1d(part, weight[:, None], bias, padding=3, groups=3)[..., :-3])

    sequences = torch.tensor([[0, 0, 0, 1, 1, 1, 1]])
    torch.testing.assert_close(recurrences.causal_conv1d_fn(x, weight, bias, activation="silu"), expected(x))
    torch.testing.assert_close(
        recurrences.causal_conv1d_fn(x, weight, bias, sequences, activation="silu"),
        torch.cat([expected(x[..., :3]), expected(x[..., 3:])], 2),
    )


def test_mambas_scan_is_its_recurrence():
    x, dt = torch.randn(2, 6, 4, 3, requires_grad=True), torch.rand(2, 6, 4, requires_grad=True)
    decay, skip, into, out_of = -torch.rand(4), torch.randn(4), *torch.randn(2, 2, 6, 2, 5)
    state, outputs = torch.zeros(2, 4, 3, 5), []
    for token in range(6):
        step = dt[:, token, :, None, None]
        written, read = (tensor[:, token].repeat_interleave(2, 1)[:, :, None] for tensor in (into, out_of))
        state = (
            state * (token != 4) * (step * decay[:, None, None]).exp()
            + step * x[:, token, ..., None] * written
        )
        outputs.append((state * read).sum(3) + skip[:, None] * x[:, token])
    sequences = torch.tensor([0, 0, 0, 0, 1, 1]).expand(2, -1)
    ours = recurrences.mamba_chunk_scan_combined(x, dt, decay, into, out_of, 128, skip, seq_idx=sequences)
    assert_same_with_gradients(ours, torch.stack(outputs, 1), (x, dt))


@pytest.mark.slow
def test_the_gated_delta_rule_is_megatrons_own_chunked_form(in_ranks):
    (distance,) = in_ranks("rank_probes:delta_rule_against_megatrons", "+flags.apply-layernorm-1p=true")
    assert distance < 1e-5


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (lambda: placeholder("transformer_engine.pytorch.ops.Sequential")(), "ops.Sequential"),
        (lambda: linear.Linear(2, 2, device="cpu", ub_overlap_ag=True), "ub_overlap_ag"),
        (lambda: FusedAdam([torch.zeros(1)], exp_avg_dtype=torch.bfloat16), "bfloat16"),
        (
            lambda: DotProductAttention(HEADS, CHANNELS)(*qkv(2, 2), alibi_slopes=torch.ones(4)),
            "alibi_slopes",
        ),
    ],
)
def test_what_a_stand_in_lacks_is_named(use, named):
    with pytest.raises(InputError, match=named):
        use()


def layers(mode):
    options = {"device": "cpu", "parallel_mode": mode, "tp_size": 2 if mode else 1, "sequence_parallel": True}
    yield "linear", linear.Linear(4, 4, **options)
    yield "layernorm_linear", linear.LayerNormLinear(4, 4, **options)
    yield "grouped_linear", linear.GroupedLinear(2, 4, 4, device="cpu", parallel_mode=mode)
    yield "layernorm", norms.LayerNorm(4, sequence_parallel=bool(mode), device="cpu")
    yield "rmsnorm", norms.RMSNorm(4, sequence_parallel=bool(mode), device="cpu")


def tags(layer):
    named = layer.named_parameters()
    return {name: [vars(parameter).get(tag) for tag in TAGS] for name, parameter in named}


def test_the_tags_that_decide_reductions():
    assert tags(dict(layers("column"))["layernorm_linear"]) == {
        "layer_norm_weight": [None, None, None, True],
        "layer_norm_bias": [None, None, None, True],
        "weight": [True, 0, 1, None],
        "bias": [True, 0, 1, None],
    }
    assert tags(dict(layers("row"))["linear"]) == {
        "weight": [True, 1, 1, None],
        "bias": [None, None, None, True],
    }


@pytest.mark.skipif(
    "TRANSFORMER_ENGINE" not in os.environ, reason="TRANSFORMER_ENGINE names no checkout of it"
)
@pytest.mark.parametrize("mode", [None, "column", "row"])
def test_the_tags_are_those_that_transformer_engines_own_source_sets(mode):
    """Its `reset_parameters` does the tagging, and needs no GPU once its base class is taken away."""
    source = Path(os.environ["TRANSFORMER_ENGINE"], "transformer_engine/pytorch")

    def definition(file, *names):
        node = ast.parse((source / file).read_text())
        for name in names:
            node = next(child for child in node.body if getattr(child, "name", None) == name)
        return ast.unparse(node)

    for file, layer in layers(mode):
        ours = tags(layer)
        for parameter in layer.parameters():
            vars(parameter).clear()
        vars(layer).setdefault("sequence_parallel", bool(mode))
        scope = {
            "super": lambda: types.SimpleNamespace(reset_parameters=lambda **_: None),
            "_MODEL_PARALLEL_ATTRIBUTE_DEFAULTS": TAGS[:3],
        }
        tagging = definition("distributed.py", "set_tensor_model_parallel_attributes")
        reset = definition(f"module/{file}.py", type(layer).__name__, "reset_parameters")
        exec(f"from __future__ import annotations\n{tagging}\n{reset}", scope)
        scope["reset_parameters"](layer)
        assert tags(layer) == ours, file
