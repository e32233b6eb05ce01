"""Recordings of Hugging Face's Trainer and of Lightning, with faults like those that they once had."""

import pytest
from forked_jobs import forked_jobs

from twinrun.workflows.audit_records import audit_records
from twinrun.workflows.diff_records import diff_records

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with forked_jobs("recorded_trainers", tmp_path_factory.mktemp("trainers")) as run:
        yield run


def lead(result):
    assert result.incomplete is None
    return [(first.stage, first.parameter, first.cause) for first in result.findings[:1]]


@pytest.mark.parametrize(
    ("baseline", "fixed", "fault", "expected"),
    [
        ("", "accumulated", "mean-of-means", ("forward", "loss", "token weights")),
        ("bf16", "bf16 accumulated", "mean-of-means", ("forward", "loss", "token weights")),
        ("", "packed", "crossing", ("forward", "model.layers.0.self_attn", None)),
        ("", "eager", "theta", ("forward", "model.rotary_emb", None)),
        ("gpt2 eager", "gpt2", "unscaled", ("forward", "transformer.h.1.attn", None)),
        ("", "own", "rotary", ("forward", "stack.1.mixer.rotary", None)),
        ("", "own", "norm", ("forward", "stack.1.before_widening", None)),
        ("", "own", "mask", ("forward", "stack.1.mixer", None)),
        ("eager", "own", "rotary", ("forward", "stack.1.mixer.rotary", None)),
    ],
)
def test_a_fault_leads_with_its_cause_and_the_fixed_pair_has_no_finding(
    job, baseline, fixed, fault, expected
):
    assert lead(diff_records(job(baseline).folder, job(fixed).folder)) == []
    assert lead(diff_records(job(baseline).folder, job(f"{fixed} {fault}").folder)) == [expected]


def test_a_resume_that_forgets_the_random_state_is_told_from_a_perfect_one(job, tmp_path):
    whole = job(f"gpt2 dropout out={tmp_path}", steps=5).folder
    resumed = f"gpt2 dropout load={tmp_path}/checkpoint-2"
    assert lead(diff_records(whole, job(resumed).folder)) == []
    assert lead(diff_records(whole, job(f"{resumed} forgetful").folder))[0][2] == "random state"


def test_a_step_that_goes_past_the_ddp_wrapper_leads_with_the_replicas(job):
    assert lead(diff_records(job("lightning").folder, job("lightning ddp").folder)) == []
    assert (
        lead(diff_records(job("lightning").folder, job("lightning ddp bypassed").folder))[0][2] == "replicas"
    )


@pytest.mark.parametrize(
    ("words", "rules"),
    [
        ("accumulated", set()),
        ("lightning ddp", set()),
        ("accumulated mean-of-means", {"token weights"}),
        ("lightning ddp bypassed", {"replicas"}),
    ],
)
def test_one_job_alone(job, words, rules):
    assert {finding.rule for finding in audit_records(job(words).folder).findings} == rules
