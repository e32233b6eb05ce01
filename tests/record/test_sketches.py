"""Shards of any form add up to the whole's sketch, and sketches estimate distances."""

import itertools
import math
import weakref
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate
from torch.distributed.tensor import Shard as Cut
from torch.distributed.tensor.placement_types import _StridedShard

from twinrun.analysis.recordings.recording import Recording
from twinrun.harness.record.twinrun_recorder.batch import row_fingerprints
from twinrun.harness.record.twinrun_recorder.holdings import Holdings
from twinrun.harness.record.twinrun_recorder.precision import nudge
from twinrun.harness.record.twinrun_recorder.shards import Shard, UnplacedError, _distributed
from twinrun.harness.record.twinrun_recorder.sketch import sketch
from twinrun.harness.record.twinrun_recorder.tokens import TrainedTokens, summary


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def of_whole(tensor, size=32):
    return sketch(tensor, Shard.all_of(tensor.shape), size)


def assert_adds_up(parts, whole):
    assert (sum(parts) - of_whole(whole)).norm() < 1e-6 * of_whole(whole).norm()


@pytest.mark.parametrize(
    ("shape", "placements", "shard"),
    [
        ((7, 10), (Cut(0), Cut(1)), lambda x, a, b: x.chunk(2)[a].chunk(2, 1)[b]),
        ((12,), (Cut(0), Cut(0)), lambda x, a, b: x.chunk(2)[a].chunk(2)[b]),
        ((12, 5), (_StridedShard(0, split_factor=2), Cut(0)), lambda x, a, b: x.chunk(2)[b].chunk(2)[a]),
        ((4, 6, 50), (Cut(1), Cut(0)), lambda x, a, b: x.chunk(2, 1)[a].chunk(2)[b]),
        ((50, 4, 6), (Cut(2), Partial()), lambda x, a, b: x.chunk(2, 2)[a] * (0.25, 0.75)[b]),
        ((1, 9), (Cut(0), Partial("avg")), lambda x, a, b: x[a:]),
        ((7, 10), (Replicate(), Cut(1)), lambda x, a, b: x.chunk(2, 1)[b] / 2),
    ],
)
def test_the_shards_of_a_dtensor_on_four_ranks_add_up(shape, placements, shard):
    whole, parts = drawn(*shape), []
    for coordinate in itertools.product(range(2), repeat=2):
        place, factor = _distributed(shape, placements, (2, 2), coordinate)
        parts.append(factor * sketch(shard(whole, *coordinate), place, 32))
    assert_adds_up(parts, whole)


def test_a_placement_that_is_no_sum_is_named():
    with pytest.raises(UnplacedError, match="max"):
        _distributed((4,), (Partial("max"),), (2,), (0,))


def test_flat_slices_of_padded_shards_add_up_block_by_block():
    whole, blocks, parts = drawn(12, 10), (("q", 4), ("k", 2)), []
    for rows in ((range(0, 3), range(6, 9)), (range(3, 6), range(9, 12))):
        padded = torch.cat([whole[[*rows[0], *rows[1]]], torch.ones(2, 10)]).flatten()
        for start, stop in itertools.pairwise([0, 3, 7, 45, 65, 80]):
            place = Shard((12, 10), (rows, (range(10),)), range(start, stop), blocks)
            parts.append(sketch(padded[start:stop], place, 32))
    is_k = (torch.arange(12) % 6 >= 4)[:, None]
    total = sum(parts)
    for found, expected in ((total[:32], whole * ~is_k), (total[32:64], whole * is_k)):
        assert torch.allclose(found, of_whole(expected)[:32], atol=1e-4)
    assert torch.allclose(total[64:], of_whole(whole)[32:], atol=1e-4)


def test_a_tall_matrix_is_sketched_in_parts_and_a_small_sketch_is_a_corner():
    whole = drawn(20000, 8)
    halves = [Shard(whole.shape, ((rows,), (range(8),))) for rows in (range(9000), range(9000, 20000))]
    assert_adds_up([sketch(whole[:9000], halves[0], 32), sketch(whole[9000:], halves[1], 32)], whole)
    assert torch.allclose(of_whole(whole, 16)[:16], of_whole(whole)[:16, :16], atol=1e-2)


def test_a_sketch_has_the_norm_of_its_matrix_and_sees_a_permutation():
    for seed in range(20):
        whole = drawn(300, 200, seed=seed)
        assert of_whole(whole)[:32].norm() / 32 == pytest.approx(whole.norm().item(), rel=0.1)
    apart = (of_whole(whole) - of_whole(whole.roll(1, 0))).norm() / of_whole(whole).norm()
    assert apart == pytest.approx(math.sqrt(2), rel=0.15)


def test_the_jobs_autocast_and_random_numbers_are_left_alone():
    whole, state = drawn(64, 64), torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        inside = of_whole(whole)
        assert torch.is_autocast_enabled("cpu")
    assert torch.equal(inside, of_whole(whole))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 23), (torch.float32, 7), (torch.bfloat16, 7)])
def test_a_nudge_moves_the_last_bit_of_one_value_in_sixteen(dtype, bits):
    old = torch.cat([drawn(20000), torch.ones(99), torch.zeros(99)]).to(dtype)
    nudge(new := old.clone(), 1, bits)
    assert 0.04 < (new != old).float().mean() < 0.09
    assert torch.equal(new[20000:], old[20000:])
    assert 2.0 ** -(bits + 1) < ((new - old).double() / old).nan_to_num().abs().max() <= 2.0**-bits


def test_the_signs_and_fingerprints_are_those_of_format_1():
    """Or else a new recording could not be compared with an old one."""
    stored = Recording(Path(__file__).parents[1] / "frozen/recording-v1/old")
    for name, weight in {"0.weight": torch.arange(48.0).view(6, 8) / 48, "0.bias": torch.arange(6.0)}.items():
        assert stored.sketches(1, "weights")[name].numbers[0] == pytest.approx(
            of_whole(weight)[: 32 if weight.ndim > 1 else 1].numpy(), abs=1e-4
        )
    rows = row_fingerprints([{"argument 1": torch.arange(16.0).view(2, 8)}])
    assert rows["inputs"]["fingerprints"] == stored.rows(1)["inputs"].fingerprints


def test_a_model_that_the_script_drops_is_freed():
    model = torch.nn.Linear(2, 2)
    holdings, alive = Holdings(list), weakref.ref(model.weight)
    assert [holding.name for holding in holdings.of(model.parameters())] == ["weight", "bias"]
    del model
    assert alive() is None


def test_the_signs_and_hashes_of_tokens_are_those_of_format_2():
    stored = Recording(Path(__file__).parents[1] / "frozen/recording-v2/old")
    tokens = (torch.arange(18).view(2, 9) * 3 % 11).long()
    keys, labels = tokens[:, :-1], tokens[:, 1:].flatten()
    found = summary([TrainedTokens(keys, torch.ones(16, dtype=torch.bool), (labels, torch.ones(16)))])
    assert tuple(found["inputs"]) == stored.batch(1).given
    assert found["targets"]["signs"] == stored.tokens(1).targets.signs
