"""Recordings of real jobs: what is found, what is not, and that the job stays as it was."""

import re
import shutil

import pytest

from twinrun.errors import InputError
from twinrun.workflows.diff_records import diff_records

WITH_AND_WITHOUT_RERUNS = pytest.mark.parametrize("reruns", [0, 2], ids=["by-precision", "by-reruns"])


@pytest.fixture
def compared(job):
    def compare(baseline, change, reruns=0):
        nudged = [job(baseline, nudge=1 + each).folder for each in range(reruns)]
        result = diff_records(job(baseline).folder, job(f"{baseline} {change}".strip()).folder, nudged)
        assert result.reruns == reruns
        return result

    return compare


@pytest.mark.parametrize("words", ["dropout", "bf16", "muon", "closure", "ddp", "fsdp2", "tp"])
def test_a_recorded_job_has_bitwise_the_losses_of_a_plain_one(job, words):
    recorded = job(words)
    assert len(recorded.losses) == 4
    assert recorded.losses == job(words, steps=0).losses
    assert "twinrun" not in recorded.stderr


@pytest.mark.slow
def test_a_compiled_model_keeps_its_graphs_losses_and_names(job, compared):
    assert job("compiled").losses == job("compiled", steps=0).losses
    result = compared("", "compiled")
    assert (result.findings, result.stages[1].bitwise_equal) == ([], 2)


@WITH_AND_WITHOUT_RERUNS
@pytest.mark.parametrize(
    ("baseline", "change"),
    [
        *[("", change) for change in ("accumulated", "closure", "evaluated", "ddp", "fsdp2")],
        *[(baseline, "accumulated") for baseline in ("bf16", "muon", "sgd")],
        ("unclipped", "tp"),
        ("sgd", "new-optimizers"),
    ],
)
def test_a_harmless_change_has_no_finding(compared, baseline, change, reruns):
    result = compared(baseline, change, reruns)
    assert result.findings == []
    tensors = {each.stage: each.tensors for each in result.stages}
    assert (tensors["batch"], tensors["gradient"], tensors["update"]) == (2, 22, 22)


@WITH_AND_WITHOUT_RERUNS
@pytest.mark.parametrize(
    ("baseline", "change", "stage", "step", "guilty", "signature"),
    [
        ("", "other-init", "init", 0, ".", ""),
        ("", "unshifted", "batch", 1, "^labels$", "8 were not read"),
        ("", "ddp same-data", "batch", 1, "^(inputs|labels)$", "4 were not read, and 0 others"),
        ("", "doubled", "gradient", 1, ".", "2.00x the size"),
        ("", "fsdp2 doubled", "gradient", 1, ".", "equal to the number of ranks"),
        ("", "ddp unreduced", "gradient", 1, r"^head\.weight$", "replicas disagree"),
        ("", "nan", "gradient", 1, r"^head\.weight$", "not finite"),
        ("", "tighter-clip", "clip", 1, ".", "0.50x"),
        ("", "faster", "update", 1, ".", "1.20x"),
        ("", "less-momentum", "update", 2, ".", ""),
        ("bf16", "accumulated faster", "update", 1, ".", r"1\.(19|20)\d?x"),
        ("muon", "accumulated faster", "update", 1, r"^blocks\..*weight$", r"1\.(19|20)\d?x"),
        ("", "decayed", "state", 1, r"^head\.weight$", "0.99"),
    ],
)
def test_a_fault_is_named_at_its_stage(compared, baseline, change, stage, step, guilty, signature, reruns):
    result = compared(baseline, change, reruns)
    assert (result.stage, result.findings[0].step) == (stage, step)
    assert all(re.search(guilty, name) for name in result.parameters)
    assert re.search(signature, " ".join(each.signature or "" for each in result.findings))


def test_a_block_of_a_fused_weight_is_named_with_its_size(compared):
    whole, block = compared("", "ddp halved-keys").findings
    assert (whole.stage, whole.parameter) == ("gradient", "blocks.1.qkv.weight")
    assert (block.block, block.relative_difference) == ("k", pytest.approx(0.5, rel=1e-3))


@pytest.mark.parametrize(
    ("change", "stage"), [("", None), ("doubled", "gradient"), ("nan", "gradient"), ("unshifted", "batch")]
)
def test_sequences_that_are_cut_another_way_are_blamed_only_if_the_gradients_turn(
    job, tmp_path, change, stage
):
    index = shutil.copytree(job(change).folder, tmp_path / "cut") / "rank-000000.jsonl"
    index.write_text(
        index.read_text().replace('"length":12,', '"length":6,').replace('prints":[', 'prints":[1,')
    )
    result = diff_records(job("").folder, index.parent)
    assert result.stage == stage
    assert ("different forms" in result.not_checked[0]) == (stage != "batch")


def test_the_method_says_where_the_tolerances_come_from(compared):
    assert "from the precision, bf16" in compared("bf16", "accumulated").method
    assert "from 2 reruns" in compared("", "accumulated", 2).method


@pytest.mark.parametrize("words", ["", "fsdp2"])
def test_a_nudge_is_as_small_as_rounding_and_alike_in_every_layout(job, words):
    nudged = job(words, nudge=1).folder
    moved = diff_records(job("").folder, nudged)
    assert moved.findings == []
    assert 0 < moved.stages[0].largest_within_tolerance < 1e-6
    # A loss in fp32 can round to the same number, so the gradients show that the nudge is trained on.
    gradients = diff_records(job(words).folder, nudged).stages[2]
    assert (gradients.stage, gradients.bitwise_equal) == ("gradient", 0)


def test_gradients_that_fsdp_keeps_after_an_evaluation_are_found(job, compared):
    """The root then holds gathered copies, and `model.zero_grad()` misses its shards."""
    assert job("fsdp2 evaluated", steps=0).losses != job("fsdp2", steps=0).losses
    found = {(each.stage, each.step, each.parameter) for each in compared("fsdp2", "evaluated").findings}
    assert found == {("gradient", 2, "embedding.weight"), ("gradient", 2, "head.weight")}


def test_a_rerun_without_a_nudge_does_not_count(job):
    result = diff_records(job("").folder, job("accumulated").folder, [job("evaluated").folder])
    assert (result.findings, result.reruns) == ([], 0)
    assert "--nudge" in result.not_checked[0]


@pytest.mark.parametrize(
    ("words", "steps", "reason"),
    [("other-init", 3, "other weights"), ("unshifted", 3, "other data"), ("", 1, "1 step")],
)
def test_another_run_is_refused_as_a_rerun(job, words, steps, reason):
    with pytest.raises(InputError, match=f"is not a rerun of .*{reason}"):
        diff_records(job("").folder, job("faster").folder, [job(words, steps=steps).folder])


def test_steps_that_only_one_recording_has_are_not_checked(job):
    result = diff_records(job("").folder, job("less-momentum", steps=1).folder)
    assert result.findings == []
    assert "steps after step 1" in result.not_checked[0]


def test_a_layout_that_cannot_be_placed_is_named_and_the_job_goes_on(job):
    flattened = job("fsdp1")
    assert len(flattened.losses) == 4
    with pytest.raises(InputError, match=r"cannot place .*FSDP1"):
        diff_records(job("").folder, flattened.folder)


def test_a_recorder_that_cannot_write_does_not_stop_the_job(job, tmp_path):
    (tmp_path / "file").touch()
    failed = job("", out=tmp_path / "file" / "recording")
    assert failed.losses == job("").losses
    assert failed.stderr.count("the recorder stopped, and the job goes on") == 1


def test_a_restarted_job_leaves_the_first_recording_whole(job, tmp_path):
    job("", out=tmp_path)
    assert "already there" in job("faster", out=tmp_path).stderr
    assert diff_records(job("").folder, tmp_path).findings == []
