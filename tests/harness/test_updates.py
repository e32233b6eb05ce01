"""The same gradients in, and the weights out: across layouts, releases, and real and emulated ranks."""

import functools

import pytest

RELEASES = ["megatron-0.19.2", "megatron-0.21.0"]
# Clipping sums the norm in another order on real ranks, and warm-up starts at a rate of 0.
EXACT = ["+flags.clip-grad=0", "+flags.lr-warmup-fraction=0", "+flags.num-layers=1"]
QKV = "decoder.layers.0.self_attention.linear_qkv.weight"
STUDY_SHAPE = [
    *("+flags.num-layers=1", "+flags.hidden-size=2688", "+flags.num-attention-heads=64"),
    *("+flags.num-query-groups=2", "+flags.kv-channels=96"),
]


@pytest.fixture(scope="module")
def updated(in_ranks):
    @functools.cache
    def run(*overrides, shards=1):
        target = "rank_probes:weights_after_given_gradients"
        first, *others = in_ranks(target, *EXACT, *overrides, shards=shards)
        assert all(other == first for other in others)
        return first

    return run


def differing(first, second):
    assert first.keys() == second.keys()
    return [name for name in first if first[name] != second[name]]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("arm", ["gtp2", "gtp4"])
def test_emulated_ranks_give_the_update_of_real_ones(updated, release, arm):
    chosen = (f"arm={arm}", f"code={release}")
    assert differing(updated(*chosen, "ranks=real"), updated(*chosen, "ranks=emulated")) == []


@pytest.mark.parametrize(
    "chosen",
    [
        # Each rank works on its own rows, so no one rank knows the whole update.
        ("code=megatron-0.21.0", "+flags.muon-tp-mode=blockwise"),
        # A shard holds a whole query group, so this release gathers q, k and v one after another.
        ("code=megatron-0.19.2", "+flags.num-query-groups=2"),
        ("code=megatron-0.19.2", "code.pad_for_alignment=48"),
        ("code=megatron-0.21.0", "code.pad_for_alignment=48"),
        ("code=megatron-0.21.0", "+flags.bf16=true"),
    ],
    ids=" ".join,
)
def test_emulation_holds_off_the_usual_path(updated, chosen):
    real = updated("arm=gtp2", *chosen, "ranks=real")
    assert differing(real, updated("arm=gtp2", *chosen, "ranks=emulated")) == []


@pytest.mark.parametrize("padding", [1, 4])
def test_the_fixed_update_equals_tp1_shard_by_shard(updated, padding):
    sharded = updated("arm=gtp64", f"code.pad_for_alignment={padding}", shards=64)
    assert len(sharded[QKV]) == 64
    assert differing(updated("arm=tp1", shards=64), sharded) == []


def test_before_the_fix_only_qkv_differs_and_it_gets_the_whole_matrix_update(updated):
    sharded = updated("arm=gtp64", "code=megatron-0.19.2")
    assert differing(updated("arm=tp1", "code=megatron-0.19.2"), sharded) == [QKV]
    unsplit = updated("arm=tp1", "code=megatron-0.19.2", "+flags.muon-no-split-qkv=true")
    assert differing(unsplit, sharded) == []


def test_the_split_and_the_whole_matrix_update_differ(updated):
    assert differing(updated("arm=tp1"), updated("arm=tp1", "+flags.muon-no-split-qkv=true")) == [QKV]


def test_emulation_shows_the_padding_fault_of_the_old_release(updated):
    unsplit = ("code=megatron-0.19.2", "+flags.muon-no-split-qkv=true")
    padded = updated("arm=gtp4", *unsplit, "code.pad_for_alignment=32")
    assert QKV in differing(updated("arm=tp1", *unsplit), padded)


@pytest.mark.parametrize(
    ("release", "matrices"),
    [("megatron-0.19.2", [[6528, 2688]]), ("megatron-0.21.0", [[6144, 2688], [192, 2688], [192, 2688]])],
)
def test_the_studys_102_rows_a_shard_lose_the_split_until_the_fix(in_ranks, release, matrices):
    (seen,) = in_ranks("rank_probes:orthogonalized_shapes", "arm=gtp64", f"code={release}", *STUDY_SHAPE)
    assert seen.pop(QKV) == {"rows": 102, "matrices": matrices}
    assert len(seen) == 3
    assert all(len(weight["matrices"]) == 1 for weight in seen.values())


def test_a_weight_with_as_many_rows_as_qkv_is_not_split(in_ranks):
    (seen,) = in_ranks("rank_probes:orthogonalized_shapes", "arm=gtp64", "+flags.ffn-hidden-size=1088")
    assert seen["decoder.layers.0.mlp.linear_fc1.weight"] == {"rows": 17, "matrices": [[1088, 64]]}
    assert seen[QKV] == {"rows": 17, "matrices": [[1024, 64], [32, 64], [32, 64]]}
