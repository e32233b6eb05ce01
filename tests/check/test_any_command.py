"""`check` and `bisect` on a user's own command, where only the loss can tell."""

import json
from pathlib import Path

import pytest

from twinrun.workflows.bisect_settings import bisect_settings
from twinrun.workflows.question import Question
from twinrun.workflows.trials import Limits

RATE = "train.py", "default=20", "default=2"
BREAK, MEND = ("train.py", "import time", "import tme"), ("train.py", "import tme", "import time")


def outcomes(answer):
    return [check["outcome"] for check in answer.json["checks"]]


def test_checks_that_cannot_run_are_said_and_the_loss_decides(project, command):
    harmless = command("check", *project, "+arm.args=[--pieces,2]", "--json")
    assert (harmless.status, harmless.json["passed"], harmless.json["decided_by"]) == (0, True, "loss")
    assert outcomes(harmless) == ["cannot run", "cannot run", "passed"]
    assert "needs Megatron" in harmless.json["checks"][0]["reason"]
    assert "has no diff" in harmless.json["checks"][1]["reason"]

    worse = command("check", *project, "+arm.args=[--lr,2]", "arm.name='<b>*x*|'", "--report", "evidence")
    assert (worse.status, "failed at the loss" in worse.stdout) == (1, True)
    assert "60 training steps" in worse.stdout and "60 had been trained before" in worse.stdout
    assert json.loads(Path("evidence/check.json").read_text())["passed"] is False
    assert "<b>*x" not in Path("evidence/report.html").read_text()
    assert "<b>" not in Path("evidence/report.md").read_text().partition("<details>")[0]


@pytest.mark.parametrize(
    ("override", "status", "decided_by", "outcome"),
    [
        ("+arm.args=[--lr,2]", 1, "loss", "differs"),
        ("+arm.args=[--fault,crash]", 3, None, "failed"),
        ("window=500:600", 2, None, "cannot run"),
        ("+arm.env.NCCL_ALGO=Tree", 2, None, "cannot run"),
    ],
)
def test_nothing_but_equivalence_passes(override, status, decided_by, outcome, project, command):
    ran = command("check", *project, override, "+baseline.args=[--pieces,2]", "replicates=1", "--json")
    assert (ran.status, ran.json["passed"], ran.json["decided_by"]) == (status, False, decided_by)
    assert outcomes(ran)[-1] == outcome


@pytest.mark.slow
def test_bisect_resumes_skips_a_broken_commit_and_names_the_guilty_one(history, project, command):
    history.git("tag", "start")
    parent, guilty = history.commit("Harmless"), history.commit("Lower the <b>rate", *RATE)
    broken = [history.commit("Break it", *BREAK), history.commit("Mend it", *MEND)][0]
    history.commit("Harmless too")
    search = "bisect", "--good", "start", "--bad", "main", *project

    stopped = command(*search, "--max-trials", 1, "--json")
    assert (stopped.status, stopped.json["first_bad"]) == (1, None)
    assert [commit["subject"] for commit in stopped.json["candidates"]] == ["Harmless", "Lower the <b>rate"]
    assert "budget of 1 trial" in stopped.json["unfinished"]

    ran = command(*search, "--max-trials", 1, "--json", "--report", "outputs/evidence")
    assert (ran.status, ran.json["first_bad"], ran.json["parent"]) == (0, guilty, parent)
    assert ran.json["check"]["commits"] == {"baseline": parent, "candidate": guilty}
    assert ran.json["check"]["training"]["steps_trained"] == 0
    assert "Lower the &lt;b&gt;rate" in Path("outputs/evidence/report.html").read_text()

    assert not any("search again" in note for note in ran.json["notes"])

    most_guilty = history.commit("Lower it further", "train.py", "default=2)", "default=0.1)")
    partly = command("bisect", "--good", parent, "--bad", "main", *project, "--json").json
    assert (partly["first_bad"], "search again" in partly["notes"][-1]) == (most_guilty, True)

    bad_end = command("bisect", "--good", parent, "--bad", broken, *project)
    assert (bad_end.status, "Could not compare" in bad_end.stderr, "'tme'" in bad_end.stderr) == (
        2,
        True,
        True,
    )


@pytest.mark.slow
def test_a_commit_behind_a_broken_one_is_given_as_a_range(history, project, command):
    good, harmless = history.git("rev-parse", "HEAD"), history.commit("Harmless")
    broken = history.commit("Break it", *BREAK)
    Path("train.py").write_text(Path("train.py").read_text().replace(*RATE[1:]))
    bad = history.commit("Mend it, and lower the rate", *MEND)

    ran = command("bisect", "--good", good, "--bad", bad, *project, "--json", "--report", "outputs/range")
    assert (ran.status, ran.json["first_bad"]) == (1, None)
    assert [commit["hash"] for commit in ran.json["candidates"]] == [broken, bad]
    (skipped,) = [
        row for row in Path("outputs/range/report.md").read_text().splitlines() if "| cannot run |" in row
    ]
    assert (broken[:7] in skipped, "'tme'" in skipped, "to resume" in skipped) == (True, True, False)
    nothing_runs = command("bisect", "--good", harmless, "--bad", bad, *project)
    assert (nothing_runs.status, "no commit between them runs" in nothing_runs.stderr) == (2, True)
    alike = command("bisect", "--good", good, "--bad", harmless, *project)
    assert (alike.status, "No check tells" in alike.stderr) == (2, True)


@pytest.mark.slow
def test_settings_are_searched_among_a_commands_options_and_variables(project, command):
    changes = "+arm.args=[--pieces,2,--lr,2]", "+arm.env.NOTE=1"
    ran = command("bisect", "--settings", *project, *changes, "--json")
    assert (ran.status, ran.json["settings"], ran.json["decided_by"]) == (0, ["lr"], "loss")
    assert ran.json["values"]["lr"] == ["(not set)", "--lr 2"]


@pytest.mark.slow
def test_a_search_stops_before_a_trial_that_its_gpu_hours_do_not_cover(project, monkeypatch):
    monkeypatch.setattr("twinrun.processes.machine.gpus", lambda: ("0", "1"))
    question = Question.of([*project, "+arm.args=[--lr,2,--pieces,2]"], None)
    a_run = 60 * 0.0031 / 3600
    # Only SLURM takes this key, and the private one has no GPUs.
    question.config.budget.gpu_hours = 3.5 * a_run
    found = bisect_settings(question, Limits())
    assert (found.settings, len(found.trials)) == (["lr"], 1)
    assert "budget.gpu_hours" in found.unfinished
    spent = found.check.training
    assert (spent.gpu_hours, spent.gpu_hours_saved) == pytest.approx((a_run, a_run))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--good nowhere --bad main", "no commit, branch or tag `nowhere`"),
        ("--good main --bad main~0", "the same commit"),
        ("--good main --bad main~1", "Swap them"),
        ("--good side --bad main", "git merge-base"),
        ("--good main~1", "Give --good REV and --bad REV"),
        ("--good main~1 --bad main --settings", "Give --good REV and --bad REV"),
        ("--good main~1 --bad main +baseline.args=[--lr,1]", "Leave `baseline` out"),
        ("--good main~1 --bad main arm.code.rev=main", "leave out code.rev"),
        ("--good main~1 --bad main max_replicates=5", "Leave max_replicates out"),
        ("--good main~1 --bad main --max-minutes 0", "must be above 0"),
        ("--settings", "the same settings"),
    ],
)
def test_a_search_that_cannot_answer_is_refused_before_any_run(words, said, history, project, command):
    history.git("checkout", "--quiet", "-b", "side")
    history.commit("On a branch")
    history.git("checkout", "--quiet", "main")
    history.commit("On main")
    ran = command("bisect", *words.split(), *project)
    assert (ran.status, said in ran.stderr) == (2, True), ran.stderr
    assert not Path("outputs").exists()
