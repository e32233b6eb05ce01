"""Recordings of real jobs: what is found, what is not, and that the job stays as it was."""

import re

import pytest

from twinrun.analysis.recordings.comparison import could_be_rounding
from twinrun.analysis.recordings.facts import compare_facts
from twinrun.analysis.recordings.recording import Recording
from twinrun.cli import main
from twinrun.errors import InputError
from twinrun.formats.facts import JobFacts, compare_batches
from twinrun.workflows.audit_records import audit_records
from twinrun.workflows.diff_records import diff_records


@pytest.fixture
def compared(job):
    def compare(baseline, change, reruns=0):
        nudged = [job(baseline, nudge=1 + number).folder for number in range(reruns)]
        result = diff_records(job(baseline).folder, job(f"{baseline} {change}".strip()).folder, nudged)
        assert result.reruns == reruns
        return result

    return compare


def stage(result, name):
    return next(summary for summary in result.stages if summary.stage == name)


@pytest.mark.parametrize(
    "words", ["dropout", "bf16", "muon", "closure", "checkpointed", "ddp", "fsdp2", "tp"]
)
def test_a_recorded_job_has_bitwise_the_losses_of_a_plain_one(job, words):
    recorded = job(words)
    assert len(recorded.losses) == 4
    assert recorded.losses == job(words, steps=None).losses
    assert "twinrun" not in recorded.stderr


@pytest.mark.slow
def test_a_compiled_model_keeps_its_graphs_losses_names_and_precision(job, compared):
    assert job("inner-bf16 compiled").losses == job("inner-bf16 compiled", steps=None).losses
    assert Recording(job("inner-bf16 compiled").folder).bits == 7
    result = compared("inner-bf16", "compiled")
    assert (result.findings, result.incomplete, stage(result, "batch").bitwise_equal) == ([], None, 1)


@pytest.mark.parametrize(
    ("baseline", "change", "reruns"),
    [
        *[("", change, reruns) for change in ("accumulated", "ddp", "fsdp2") for reruns in (0, 2)],
        *[(baseline, "accumulated", reruns) for baseline in ("bf16", "muon") for reruns in (0, 2)],
        *[("muon adaptive", "accumulated", reruns) for reruns in (0, 2)],
        ("rotated", "accumulated", 2),
        *[("", change, 0) for change in ("closure", "evaluated", "checkpointed", "reentrant", "regrouped")],
        *[("", change, 0) for change in ("warmed", "dummy", "fused-loss", "fsdp1", "fsdp1 original")],
        *[("", change, 0) for change in ("masters", "masters flat")],
        *[("ragged", change, 0) for change in ("accumulated", "packed", "ddp")],
        ("inner-bf16", "accumulated", 1),
        ("", "rehearsed", 0),
        ("transformed", "accumulated", 0),
        ("bf16", "unseen-clip", 0),
        ("unclipped", "tp", 0),
        ("sgd", "new-optimizers", 0),
        ("fp16 overflowing steps=8", "fused", 0),
    ],
)
def test_a_harmless_change_has_no_finding(compared, baseline, change, reruns):
    result = compared(baseline, change, reruns)
    assert (result.findings, result.incomplete) == ([], None)
    assert [stage(result, name).tensors for name in ("batch", "gradient", "update")] == [1, 22, 22]
    assert stage(result, "forward").tensors >= 3


@pytest.mark.parametrize(
    ("baseline", "change", "expected", "signature"),
    [
        ("", "other-init", ("init", 0, "embedding.weight", None), "and so for"),
        ("", "unshifted", ("batch", 1, "labels", "labels"), "candidate's label is the input itself"),
        ("", "masked", ("batch", 1, "labels", "labels"), "88 are trained on, and 96"),
        ("fused-loss", "masked", ("batch", 1, "labels", "labels"), "88 are trained on"),
        ("ragged", "packed unended", ("batch", 1, "labels", "labels"), "of the same inputs"),
        ("ragged", "prefixed", ("batch", 1, "batch", None), "other tokens"),
        ("ragged", "packed truncated", ("batch", 1, "batch", None), "other tokens"),
        ("", "ddp same-data", ("batch", 1, "batch", None), "ranks 0 and 1 read the same"),
        ("steps=8", "other-batch=7", ("batch", 7, "batch", None), "other tokens"),
        ("", "epsilon", ("forward", 1, "blocks.1.norm", None), "first module"),
        ("ragged", "packed crossing", ("forward", 1, "blocks.0", None), "hands to blocks.0.out"),
        ("inner-bf16", "epsilon", ("forward", 1, "blocks.1.norm", None), "first module"),
        ("zeroed", "epsilon", ("forward", 1, "blocks.1.norm", None), "first module"),
        ("dropout", "eval-mode", ("forward", 1, "dropout", "random state"), "only the baseline draws"),
        ("ragged", "accumulated mean-of-means", ("forward", 1, "loss", "token weights"), "some tokens 1"),
        ("ragged bf16", "accumulated mean-of-means", ("forward", 1, "loss", "token weights"), "all tokens"),
        ("ragged fused-loss", "accumulated mean-of-means", ("forward", 1, "loss", "token weights"), ""),
        ("", "smoothed", ("forward", 1, "loss", None), "outputs agree"),
        ("", "wrong-backward", ("gradient", 1, "blocks.1.gelu", None), "its backward pass"),
        ("", "fsdp2 factor=2", ("gradient", 1, "embedding.weight", "loss scale"), "2.00x .* number of ranks"),
        ("bf16", "accumulated factor=0.94", ("gradient", 1, "embedding.weight", "loss scale"), r"0\.9[34]"),
        ("", "accumulated erased", ("gradient", 1, "zero_grad", "lost gradients"), "1 backward pass"),
        ("", "stale", ("gradient", 2, "zero_grad", None), "candidate did not call zero_grad"),
        ("", "detached", ("gradient", 1, "head.weight", "no gradient"), "all zeros"),
        ("", "frozen", ("gradient", 1, "head.weight", "no gradient"), "frozen in the candidate"),
        ("offset", "unregistered", ("gradient", 1, "offset", "no gradient"), "only the baseline has it"),
        ("", "ddp unreduced", ("gradient", 1, "head.weight", "replicas"), "replicas disagree"),
        ("ragged", "ddp bypassed", ("gradient", 1, ".*", "replicas"), "replicas disagree"),
        ("ddp unreduced", "", ("gradient", 1, "head.weight", "replicas"), "replicas disagree"),
        ("", "nan", ("gradient", 1, "head.weight", None), "not finite"),
        ("", "tighter-clip", ("clip", 1, ".*", None), "0.50x"),
        ("", "faster", ("update", 1, "embedding.weight", "learning rate"), "0.012, and 0.01 .* 21 other"),
        ("muon", "faster", ("update", 1, "blocks.0.qkv.weight", "learning rate"), "7 other"),
        ("", "masters flat shuffled faster", ("update", 1, "optimizer", "learning rate"), "0.012"),
        ("scheduled steps=10", "dip=9", ("update", 9, "embedding.weight", "learning rate"), "0.005"),
        ("", "undecayed", ("update", 1, "head.weight", "weight decay"), "weight_decay is 0, and 0.01"),
        ("", "less-momentum", ("update", 1, "embedding.weight", None), "beta1 is 0.5"),
        ("", "new-optimizers", ("update", 2, ".*", "optimizer state"), ""),
        ("own-rule", "new-optimizers", ("update", 2, ".*", "optimizer state"), ""),
        ("own-rule", "less-momentum", ("update", 2, ".*", None), "another update rule"),
        ("muon adaptive", "less-momentum", ("update", 2, "blocks.*", None), "another update rule"),
        ("", "forgotten", ("update", 1, "head.weight", None), "no optimizer of the candidate"),
        ("muon", "halting", ("update", 2, "embedding.weight", None), "only the baseline steps"),
        ("", "decayed", ("state", 1, "head.weight", None), "0.99"),
        ("buffer", "keep=0.5", ("state", 2, "average", None), ""),
    ],
)
def test_a_fault_leads_with_its_cause(compared, baseline, change, expected, signature):
    result = compared(baseline, change)
    first = result.findings[0]
    assert (result.stage, first.step, first.cause) == (*expected[:2], expected[3])
    assert re.fullmatch(expected[2], first.parameter)
    assert re.search(signature, first.signature or "")
    if first.cause not in (None, "replicas"):
        assert [finding.cause for finding in result.findings].count(first.cause) == 1


def test_what_follows_from_a_cause_is_listed_apart_and_reruns_are_asked_for_only_where_they_help(compared):
    result = compared("", "epsilon", reruns=2)
    assert (result.parameters, len(result.following) > 10) == (["blocks.1.norm"], True)
    assert could_be_rounding(result)
    assert not any(
        could_be_rounding(compared("", change)) for change in ("faster", "unshifted", "accumulated")
    )


def test_a_weight_that_changes_what_the_model_computes_makes_another_model(compared):
    with pytest.raises(InputError, match="different models"):
        compared("", "offset")


def test_weights_that_lost_their_masters_are_found(job):
    first = diff_records(job("pure-bf16 masters").folder, job("pure-bf16").folder).findings[0]
    assert (first.stage, first.signature.partition(";")[0]) == (
        "update",
        "stepped on in bf16, and in fp32 by the baseline",
    )


def test_a_block_of_a_fused_weight_is_named_with_its_size(compared):
    whole, block = compared("", "ddp halved-keys").findings
    assert (whole.stage, whole.parameter) == ("gradient", "blocks.1.qkv.weight")
    assert (block.block, block.relative_difference) == ("k", pytest.approx(0.5, rel=1e-3))


@pytest.fixture(scope="module")
def checkpoint(job, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "step-2.pt"
    job(f"dropout steps=2 save={path}", steps=None)
    return path


@pytest.mark.parametrize(
    ("lost", "expected"),
    [
        ("nothing", []),
        ("random", [("forward", 3, "random state")]),
        ("optimizer", [("update", 3, "optimizer state")]),
        ("data", [("batch", 3, None)]),
        ("model", [("init", 0, None)]),
    ],
)
@pytest.mark.parametrize("window", [{"steps": 5}, {"start": 3}], ids=["from-1", "from-3"])
def test_a_resumed_job_is_aligned_with_the_whole_one(job, checkpoint, window, lost, expected):
    whole, resumed = job("dropout steps=6", **window), job(f"dropout steps=6 load={checkpoint} lost={lost}")
    result = diff_records(whole.folder, resumed.folder)
    assert [(finding.stage, finding.step, finding.cause) for finding in result.findings[:1]] == expected
    assert result.incomplete is None


def test_recordings_with_no_step_in_common_say_where_to_start(job, checkpoint, capsys):
    folders = (
        job("dropout steps=6", steps=2).folder,
        job(f"dropout steps=6 load={checkpoint} lost=nothing").folder,
    )
    assert main(["diff", "--records", *map(str, folders)]) == 2
    assert "--start 3" in " ".join(capsys.readouterr().out.split())


def test_a_step_after_the_warm_up_is_compared_too(job, compared):
    assert Recording(job("scheduled steps=10").folder).steps == [1, 2, 3, 7]
    result = compared("scheduled steps=10", "accumulated")
    assert (result.findings, "Sketches of 4 steps, and the facts of 10" in result.method) == ([], True)
    assert not any("warm-up" in gap for gap in result.not_checked)


def test_two_jobs_that_both_start_late_are_compared(job):
    folders = [job(f"steps=8 {change}", start=5).folder for change in ("", "accumulated", "tighter-clip")]
    assert diff_records(*folders[:2]).findings == []
    assert diff_records(*folders[::2]).findings


def test_masters_that_cannot_be_placed_leave_the_rest_compared_and_no_pass(job, compared):
    result = compared("", "masters flat shuffled")
    assert (result.findings, stage(result, "forward").differing) == ([], 0)
    assert "no module has" in result.incomplete
    assert compared("", "masters flat shuffled epsilon").parameters == ["blocks.1.norm"]
    assert compared("", "masters flat shuffled other-init").stage == "init"
    assert compared("", "masters flat shuffled sgd").stage == "update"
    assert compared("pure-bf16 masters", "flat shuffled accumulated").findings == []


@pytest.mark.parametrize("words", ["ddp masters halved", "ddp masters halved flat"])
def test_a_ranks_share_of_the_masters_is_not_taken_for_other_weights_of_equal_values(job, compared, words):
    result = compared("unclipped", words)
    assert (result.findings, "no module has" in result.incomplete) == ([], True)
    assert audit_records(job(f"unclipped {words}").folder).findings == []


def test_an_overflow_is_no_step(job):
    by_hand = JobFacts(job("own-scaler").folder)
    assert (by_hand.iterations, audit_records(by_hand.folder).findings) == ({1: 1, 2: 3, 3: 4}, [])
    facts = JobFacts(job("fp16 overflowing steps=8").folder)
    assert 0 < facts.steps < len(facts.batches) == 8
    result = diff_records(job("fp16 steps=8").folder, job("fp16 overflowing steps=8").folder)
    assert (result.findings, "overflow" in result.incomplete) == ([], True)


@pytest.mark.parametrize("words", ["", "ddp"])
def test_a_job_is_stopped_after_a_step(job, words):
    stopped = job(f"{words} steps=50", steps=2, stop_after=2)
    assert (len(stopped.losses), JobFacts(stopped.folder).steps) == (2, 2)


def test_the_facts_of_running_jobs_are_compared_as_they_grow(job, tmp_path):
    baseline = JobFacts(job("ragged steps=8", steps=0).folder)
    (source,) = job("ragged steps=8 packed other-batch=6", steps=0).folder.glob("facts-*")
    growing, content = JobFacts(tmp_path), source.read_bytes()
    assert compare_batches(baseline, growing) == (0, None)
    (tmp_path / source.name).write_bytes(b"\n".join(content.split(b"\n")[:6])[:-9])
    assert compare_batches(baseline, growing.refresh()) == (4, None)
    (tmp_path / source.name).write_bytes(content)
    assert [
        (finding.stage, finding.step) for finding in compare_facts(baseline, growing.refresh()).findings
    ] == [("batch", 6)]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        *[
            (words, [])
            for words in ("", "bf16", "muon", "ragged ddp", "fsdp2", "unclipped tp", "warmed", "masters")
        ],
        ("fp16 overflowing steps=8", []),
        ("closure lbfgs", []),
        ("ragged accumulated mean-of-means", [("token weights", "loss")]),
        ("unshifted", [("labels", "labels")]),
        ("log-softmax unshifted", [("labels", "labels")]),
        ("ddp unreduced", [("replicas", "head.weight")]),
        ("ddp same-data", [("same data", "batch")]),
        ("fsdp2 same-data", [("same data", "batch")]),
        ("accumulated erased", [("lost gradients", "zero_grad")]),
        ("detached", [("no gradient", "head.weight")]),
        ("forgotten", [("no update", "head.weight")]),
    ],
)
def test_one_job_shows_some_faults_by_itself(job, words, expected):
    folder = job(words).folder
    assert [(finding.rule, finding.parameter) for finding in audit_records(folder).findings] == expected
    assert main(["audit", "--records", str(folder)]) == bool(expected)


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
    assert stage(diff_records(job(words).folder, nudged), "gradient").bitwise_equal == 0


def test_gradients_that_fsdp_keeps_after_an_evaluation_are_found(job, compared):
    """The root then holds gathered copies, and `model.zero_grad()` misses its shards."""
    assert job("fsdp2 evaluated", steps=None).losses != job("fsdp2", steps=None).losses
    found = {
        (finding.stage, finding.step, finding.parameter)
        for finding in compared("fsdp2", "evaluated").findings
    }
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


def test_a_job_that_ends_before_the_other_gives_no_answer(job):
    assert diff_records(job("").folder, job("", steps=1).folder).incomplete is None
    assert "steps after step 1" in diff_records(job("").folder, job("steps=1").folder).incomplete


def test_a_recorder_that_cannot_write_does_not_stop_the_job(job, tmp_path):
    (tmp_path / "file").touch()
    failed = job("", out=tmp_path / "file" / "recording")
    assert failed.losses == job("").losses
    assert failed.stderr.count("the recorder stopped, and the job goes on") == 1


def test_a_restarted_job_adds_its_facts_and_leaves_the_sketches_whole(job, checkpoint, tmp_path):
    job("dropout steps=3", out=tmp_path)
    job(f"dropout steps=6 load={checkpoint}", out=tmp_path)
    result = diff_records(job("dropout steps=6", steps=5).folder, tmp_path)
    assert (result.findings, "the facts of 6" in result.method) == ([], True)
