"""`diff` on real Megatron. benchmarks/faults.py runs the whole catalogue, and ten seeds."""

import json

import planted_faults
import pytest
from planted_faults import HARMLESS, PLANTED, PP2, RELEASED, TP2, signatures, small

from twinrun.configs.compose import compose
from twinrun.errors import RunFailedError
from twinrun.frameworks.megatron.probes.diff_plan import overrides_without_each_parallelism, plan_diff
from twinrun.workflows.diff_reduction import reduced_diff

CASES = {case.kind: case for case in (*RELEASED, *PLANTED, *HARMLESS)}


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return planted_faults.plant(tmp_path_factory.mktemp("megatron"))


def test_the_split_that_tensor_parallelism_loses_is_named(command, tmp_path):
    answer = command("diff", "arm=tp2", "optimizer=muon", "--json", "--report", tmp_path)
    result = answer.json
    assert (answer.status, result["stage"]) == (1, "update")
    assert {finding["parameter"] for finding in result["findings"]} == {
        f"decoder.layers.{n}.self_attention.linear_qkv.weight" for n in (0, 1)
    }
    assert {"q", "k", "v"} <= {finding["block"] for finding in result["findings"]}
    (update,) = (stage for stage in result["stages"] if stage["stage"] == "update")
    assert update["bitwise_equal"] == update["tensors"] - 2
    assert [(finding["stage"], finding["layer"]) for finding in result["layers"] if finding["differing"]][
        :2
    ] == [("update", f"decoder.layers.{n}") for n in (0, 1)]
    assert result["reproduce"] == "twinrun diff arm=tp2 optimizer=muon"
    assert json.loads((tmp_path / "diff.json").read_text()) == result
    assert "linear_qkv.weight" in (tmp_path / "report.html").read_text()


def test_another_micro_batch_size_has_no_finding_and_says_what_that_is_worth(command):
    answer = command("diff", "arm=tp1", "optimizer=adam", "+arm.flags.micro-batch-size=16")
    assert answer.status == 0
    for words in ("does not show that the arms train alike", "bitwise equal", "Not checked:"):
        assert words in answer.stdout
    assert "Saving and resuming" not in answer.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "Init tied to the layout",
        "The dataset's last label is not shifted",
        "Data position lost on the second resume",
        "One module's output 0.1 % too large",
        "Tied gradient not reduced",
        "In bf16, one expert's gradient 10 % too large",
        "Local clip norm",
        "One weight's step 1 % too long",
        "Low-precision masters",
        "Momentum lost on resume",
    ],
)
def test_a_fault_is_found_at_its_stage_and_nothing_innocent_is_named(workers, copy, kind):
    case = CASES[kind]
    result = case.run(workers, copy)
    assert (result.stage, case.innocent(result)) == (case.stage, [])
    assert case.signature in signatures(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["Another summation order, Muon, in fp32", "Activation recomputation, in bf16", "GTP2, in bf16"]
)
def test_a_harmless_change_has_no_finding(workers, copy, kind):
    result = CASES[kind].run(workers, copy)
    assert result.findings == []
    assert not any("resuming" in gap or "too far apart" in gap for gap in result.not_checked)
    assert all(stage.largest_tolerance < 0.03 for stage in result.stages if stage.stage == "gradient")


@pytest.mark.slow
def test_a_command_is_reduced_to_the_flags_that_its_finding_needs(workers):
    needed = "arm=tp1", "optimizer=adam", "+arm.flags.adam-beta1=0.5"
    result = reduced_diff(*needed, "+flags.seq-length=4", workers=workers)
    assert result.reproduce == f"twinrun diff {' '.join(needed)}"


def test_each_kind_of_parallelism_can_be_taken_away_by_itself():
    given = small("", f"{TP2} {PP2} context-parallel-size=1").split()
    assert list(overrides_without_each_parallelism(compose(given).shared)) == [
        ["+arm.flags.sequence-parallel=null", "+arm.flags.tensor-model-parallel-size=null"],
        ["+arm.flags.pipeline-model-parallel-size=null"],
    ]


@pytest.mark.parametrize(
    ("overrides", "ranks", "with_fewer_shards"),
    [
        ("arm=gtp2", ("real", 2), False),
        ("arm=gtp2 world_size=4096 +flags.global-batch-size=4096", ("real", 2), False),
        ("arm=gtp2 ranks=emulated", ("emulated", 2), False),
        (
            "arm=gtp64 +arm.flags.tensor-parallel-num-weight-shards=4096 +flags.global-batch-size=4096",
            ("emulated", 4096),
            True,
        ),
    ],
)
def test_ranks_are_real_wherever_they_fit(overrides, ranks, with_fewer_shards):
    plan = plan_diff(compose([*overrides.split(), "device=cpu"]).shared)
    candidate = plan.arms.runs[1]
    assert (candidate.ranks, candidate.world_size) == ranks
    assert (plan.fewer_shards is not None) == with_fewer_shards


@pytest.mark.slow
def test_a_resume_that_fails_is_no_answer(workers, copy):
    with pytest.raises(RunFailedError, match=r"saving and resuming failed.*unreadable"):
        planted_faults.Case("", "arm=tp1", "failing-load").run(workers, copy)


def test_random_routing_is_left_out_unless_it_is_the_change():
    for where, kept in (("flags", False), ("arm.flags", True)):
        arms = plan_diff(compose(["arm=tp1", f"+{where}.moe-input-jitter-eps=0.1"]).shared).arms
        assert ("moe-input-jitter-eps" in arms.runs[1].flags) == kept
        assert any("jitter" in gap for gap in arms.not_checked) != kept


def test_dropout_is_turned_off_unless_it_is_the_change():
    both = plan_diff(compose(["arm=tp1", "+flags.hidden-dropout=0.1"]).shared).arms
    assert [run.flags["hidden-dropout"] for run in both.runs] == [0, 0]
    assert any("Dropout" in gap for gap in both.not_checked)
    one = plan_diff(compose(["arm=tp1", "+arm.flags.hidden-dropout=0.1"]).shared).arms
    assert [run.flags["hidden-dropout"] for run in one.runs] == [0, 0.1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model=qkv6528 arm=gtp2 shrink=false", "`twinrun audit` works at full size"),
        ("arm=tp1 +flags.num-layers=1 +arm.flags.use-flash-attn=true", "differ in --use-flash-attn"),
        ("arm=tp2 --checkpoints a b", "takes no overrides"),
    ],
)
def test_what_cannot_be_compared_is_an_error(command, words, message):
    answer = command("diff", *words.split())
    assert (answer.status, answer.stdout) == (2, "")
    assert message in answer.stderr
