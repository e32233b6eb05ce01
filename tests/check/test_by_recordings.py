"""`diff`, `check` and `bisect` on a user's own PyTorch loop."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from twinrun.analysis.curves.logging_noise import bound_within_logging_noise

ACCUMULATED = "+arm.args=[--accumulate,4]"
RESUMED = "arm.resume_at=20", "+arm.resume_args=[--resume,{out}/{step}.pt]"


@pytest.fixture
def loop(project):
    shutil.copy(Path(__file__).parents[1] / "little_torch_trainer.py", "train.py")
    words = "train.py --iters {steps} --out {out}"
    return "trainer=command", f"trainer.command={sys.executable} {words}", "steps=40"


def outcomes(answer):
    return [check["outcome"] for check in answer.json["checks"]]


def cause(diff):
    return diff["findings"][0]["cause"]


def test_a_fault_fails_at_the_diff_with_its_cause_and_no_run_goes_past_it(loop, command):
    ran = command("check", *loop, "+arm.args=[--decay,0]", "record=3", "--json", "--report", "outputs/report")
    assert (ran.status, outcomes(ran)) == (1, ["cannot run", "differs", "not needed"])
    assert cause(ran.json["diff"]) == "weight decay"
    assert "The cause is weight decay" in Path("outputs/report/report.md").read_text().split("\n\n")[1]
    logs = [log.read_text() for log in Path("outputs").glob("*/*/attempt-*.log")]
    assert [log.count(" loss ") for log in logs] == [3, 3]


@pytest.mark.slow
def test_accumulation_passes_within_noise_though_only_its_last_loss_is_logged(loop, command):
    ran = command("check", *loop, ACCUMULATED, "replicates=2", "--json")
    assert (ran.status, ran.json["passed_as"]) == (0, "within noise"), ran.json["checks"]
    assert ran.json["largest_regression"] > 0.1
    strict = command("check", *loop, ACCUMULATED, "replicates=2", "--require", "equivalent", "--json")
    assert (strict.status, strict.json["passed_as"]) == (1, None)
    summed = command("diff", *loop, "+arm.args=[--accumulate,4,--fault,sum]", "--json")
    assert (summed.status, cause(summed.json), summed.json["reruns"]) == (1, "loss scale", 2)


def test_logging_noise_hides_no_drift_and_excuses_no_twins():
    random = np.random.default_rng(0)
    loss, noise = np.linspace(4, 2, 200), np.exp(random.normal(0, 0.02, (200, 200)))
    bounds = [bound_within_logging_noise(loss, loss * factor) for factor in noise]
    assert sum(bound is not None for bound in bounds) >= 180
    assert not any(
        bound_within_logging_noise(loss, loss * factor * np.linspace(1, 1.02, 200)) for factor in noise
    )
    late = np.where(np.arange(200) < 50, 1, noise[0])
    assert bound_within_logging_noise(loss, loss * late) is None


@pytest.mark.slow
def test_what_differs_only_late_is_found_in_the_facts_of_the_whole_runs(loop, command):
    ran = command(
        "check", *loop, "+arm.args=[--fault,late-rate]", "replicates=1", "--json", "--report", "outputs/late"
    )
    assert (ran.status, outcomes(ran)[1:]) == (1, ["no findings", "differs"])
    assert (cause(ran.json["diff"]), ran.json["diff"]["findings"][0]["step"]) == ("learning rate", 37)
    assert "The cause is learning rate" in Path("outputs/late/report.md").read_text()
    other = command("launch", *loop, "+arm.args=[--fault,late-data]", "replicates=1")
    assert (other.status, "other tokens at step 6" in other.stderr) == (2, True)


@pytest.mark.slow
def test_a_resume_passes_unless_it_loses_something(loop, command):
    ran = command("check", *loop, *RESUMED, "--json")
    assert (ran.status, ran.json["passed_as"]) == (0, "equivalent"), ran.json["checks"]
    assert list(Path("outputs/runs").glob("*/attempt-002.log"))
    lossy = command("diff", *loop, *RESUMED, "+arm.args=[--fault,moments]", "--json")
    assert (lossy.status, cause(lossy.json)) == (1, "optimizer state")


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "status"), [(0.1, 0), (0.2, 1)])
def test_other_dropout_masks_are_no_finding_and_another_rate_is(loop, command, rate, status):
    arms = "+args=[--dropout,0.1]", f"+arm.args=[--accumulate,4,--dropout,{rate}]"
    ran = command("diff", *loop, *arms, "--json")
    assert ran.status == status, ran.stderr
    assert any("Dropout" in gap for gap in ran.json["not_checked"]) == (not status)


@pytest.mark.slow
def test_a_script_that_does_not_repeat_itself_has_no_diff(loop, command):
    ran = command("diff", *loop, "+args=[--fault,unseeded]", ACCUMULATED)
    assert (ran.status, "does not repeat itself" in ran.stderr) == (2, True), ran.stderr


@pytest.mark.slow
def test_bisect_names_a_commit_by_recordings_alone(loop, history, command):
    good = history.commit("Harmless")
    guilty = history.commit("Decay less", "train.py", "default=0.1", "default=0.01")
    history.commit("Harmless too")
    ran = command("bisect", "--good", good, "--bad", "main", *loop, "--json")
    assert (ran.status, ran.json["first_bad"], ran.json["decided_by"]) == (0, guilty, "diff"), ran.stderr
    assert not list(Path("outputs").glob("runs/*"))


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (RESUMED[:1], "give the words that make it resume"),
        (RESUMED[1:], "never resumes"),
        (("arm.resume_at=40", RESUMED[1]), "between steps 0 and 40"),
    ],
)
def test_a_resume_that_cannot_be_made_is_refused(loop, command, overrides, said):
    ran = command("launch", *loop, *overrides)
    assert (ran.status, said in ran.stderr) == (2, True), ran.stderr
