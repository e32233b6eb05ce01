"""The comparison of recorded tensors, on traces made by hand."""

import numpy as np
import pytest

from twinrun.analysis.tensors.section import TracedArms
from twinrun.analysis.tensors.stages import compare_stages
from twinrun.errors import InputError
from twinrun.formats.trace import STAGES, Piece, Section, Trace

QKV, FC1 = "decoder.layers.0.self_attention.linear_qkv.weight", "decoder.layers.0.mlp.linear_fc1.weight"
SHAPE = (24, 16)
FACTS = {"qkv_rows": {"q": 8, "k": 2, "v": 2}, "degrees": {"the GTP degree": 2}}
K_ROWS = [8, 9, 20, 21]


def record(
    folder, edit=lambda stage, name, tensor, rank: tensor, *, replicated=False, names=(QKV, FC1), narrow=None
):
    """One step on two ranks, which each hold half of the rows or all of them."""
    trace = Trace(folder)
    for index, stage in enumerate(STAGES):
        for rank in range(2):
            pieces = []
            for name in names:
                tensor = np.random.default_rng([index, len(name)]).standard_normal(SHAPE).astype(np.float32)
                values = edit(stage, name, tensor, rank).astype(np.float32).ravel()
                positions = (
                    np.arange(values.size) if replicated else np.split(np.arange(values.size), 2)[rank]
                )
                shard = 0 if replicated else rank
                dtype = "bfloat16" if stage == narrow else "float32"
                piece = Piece(
                    shape=SHAPE, positions=positions, values=values[positions], dtype=dtype, shard=shard
                )
                pieces.append((name, piece))
            trace.write(Section(int(stage != "init"), stage), rank, pieces)
    return trace


def only(where, which, change):
    return lambda stage, name, tensor, rank: (
        change(tensor, rank) if (stage, name) == (where, which) else tensor
    )


def noisy(size, seed):
    return only(
        "update", QKV, lambda tensor, _: tensor + size * np.random.default_rng(seed).standard_normal(SHAPE)
    )


@pytest.fixture
def compare(tmp_path):
    def run(edit, *, reruns=(), is_drawn_alike=True, **layout):
        baseline, candidate = record(tmp_path / "a"), record(tmp_path / "b", edit, **layout)
        arms = TracedArms(baseline=baseline, candidate=candidate, facts=FACTS, is_drawn_alike=is_drawn_alike)
        return compare_stages(arms, 1, (record(tmp_path / "rerun", rerun) for rerun in reruns))

    return run


def test_equal_tensors_in_another_layout_are_bitwise_equal_and_need_no_rerun(compare):
    result = compare(noisy(0, 0), reruns=[noisy(0.01, 1)], replicated=True)
    assert (result.stage, result.reruns) == (None, 0)
    assert all(stage.bitwise_equal == stage.tensors == 2 for stage in result.stages)


@pytest.mark.parametrize(("rerun_noise", "stage"), [(0.01, None), (0.0001, "update")])
def test_the_reruns_decide_whether_one_difference_is_a_finding(compare, rerun_noise, stage):
    assert compare(noisy(0.01, 0), reruns=[noisy(rerun_noise, 1)]).stage == stage


def test_one_tensors_noise_does_not_excuse_another(compare):
    result = compare(only("update", FC1, lambda tensor, _: tensor * 1.01), reruns=[noisy(0.01, 1)])
    assert {finding.parameter for finding in result.findings} == {FC1}


def test_a_tolerance_that_could_hide_a_fault_is_listed_as_not_checked(compare):
    result = compare(noisy(0.1, 0), reruns=[noisy(0.1, 1)])
    assert result.stage is None
    assert [QKV in gap for gap in result.not_checked] == [True]


def test_only_the_first_stage_is_named(compare):
    result = compare(
        lambda stage, name, tensor, rank: tensor * 2 if stage in ("gradient", "update") else tensor
    )
    assert {finding.stage for finding in result.findings} == {"gradient"}
    assert result.findings[0].signature == "same direction, 2.00x the size, equal to the GTP degree"


def test_the_block_is_named_across_query_groups(compare):
    in_k = np.isin(np.arange(SHAPE[0]), K_ROWS)[:, None]
    result = compare(only("update", QKV, lambda tensor, _: tensor + in_k), replicated=True)
    assert [finding.block for finding in result.findings] == [None, "k"]
    assert result.findings[0].signature is None


def test_the_shard_is_named(compare):
    result = compare(only("update", FC1, lambda tensor, rank: tensor + rank))
    assert [finding.block for finding in result.findings] == [None, "shard 1"]


def test_one_wrong_replica_is_found_though_the_other_is_right(compare):
    result = compare(only("gradient", FC1, lambda tensor, rank: tensor + (rank == 0)), replicated=True)
    assert "its replicas disagree" in result.findings[0].signature


def test_a_nan_is_a_finding_without_a_size(compare):
    finding = compare(only("gradient", FC1, lambda tensor, _: tensor * np.nan)).findings[0]
    assert (finding.relative_difference, finding.signature.split(";")[0]) == (None, "not finite")


def test_a_baseline_that_is_not_finite_gives_no_answer(tmp_path):
    broken = record(tmp_path, only("forward", FC1, lambda tensor, _: tensor * np.nan))
    with pytest.raises(InputError, match="baseline is not finite"):
        compare_stages(TracedArms(baseline=broken, candidate=broken, facts=FACTS, is_drawn_alike=True), 1, [])


@pytest.mark.parametrize(("factor", "stage"), [(1, None), (2, "init")])
def test_other_draws_must_still_have_the_same_spread(compare, factor, stage):
    redrawn = only("init", FC1, lambda *_: factor * np.random.default_rng(9).standard_normal(SHAPE))
    assert compare(redrawn, is_drawn_alike=False).stage == stage


@pytest.mark.parametrize(("earlier", "following"), [(1.001, [QKV]), (1.5, [])])
def test_a_faint_error_before_a_wrong_gradient_only_follows_from_it(compare, earlier, following):
    factors = {("gradient", QKV): earlier, ("gradient", FC1): 2}
    result = compare(lambda stage, name, tensor, rank: tensor * factors.get((stage, name), 1))
    assert result.following == following


def test_updates_of_zero_are_not_taken_for_equal_ones(tmp_path):
    still = record(tmp_path, lambda stage, name, tensor, rank: tensor * (stage != "update"))
    result = compare_stages(
        TracedArms(baseline=still, candidate=still, facts=FACTS, is_drawn_alike=True), 1, []
    )
    assert ["no weight of the baseline moved" in gap for gap in result.not_checked] == [True]


def test_reruns_stop_once_every_tensor_is_within_its_tolerance(compare):
    assert compare(noisy(0.01, 0), reruns=[noisy(1e-4, 1), noisy(0.01, 2), noisy(0.01, 3)]).reruns == 2


def test_a_layer_that_one_arm_lacks_is_named_before_what_else_differs(compare):
    other = FC1.replace(".0.", ".1.")
    result = compare(only("init", QKV, lambda tensor, _: tensor * 2), names=(QKV, other))
    assert (result.stage, result.parameters, result.following) == ("init", [FC1, other], [QKV])
    assert ["a layer with this number" in finding.signature for finding in result.findings] == [False, True]


@pytest.mark.parametrize(("factor", "stage"), [(1, "gradient"), (2, "update")])
def test_a_narrow_sum_of_gradients_is_a_finding_that_hides_no_larger_one(compare, factor, stage):
    result = compare(only("update", FC1, lambda tensor, _: tensor * factor), narrow="gradient")
    assert result.stage == stage
    assert "summed in bfloat16" in (result.not_checked[0] if factor > 1 else result.findings[0].signature)
