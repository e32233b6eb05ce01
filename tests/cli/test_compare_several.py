"""`twinrun compare` on one run of each arm, on several candidates and on several metrics."""

import json
from pathlib import Path

import pytest
from sample_logs import PUBLIC_DATA, needs_public_data
from synthetic_runs import arm, pct, with_guard, write_csv

from twinrun.cli import main

SMALL = PUBLIC_DATA / "small-logs"


@pytest.fixture
def compare(capsys):
    def call(*words):
        status = main(["compare", *map(str, words), "--json"])
        out, err = capsys.readouterr()
        return status, json.loads(out)["comparisons"] if out else err

    return call


def test_a_ranking_on_the_terminal_and_in_the_reports(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    words = ["compare", "-a", *write_csv(tmp_path, arm("old")), "--at", "end", "--require", "no-regression"]
    for name, shift in (("<slow>", 0.5), ("quick", -0.5)):
        words += ["--candidate", name, *write_csv(tmp_path, arm(name.strip("<>"), pct(shift)))]
    assert main([*words, "--report", str(tmp_path / "out")]) == 1
    out, err = capsys.readouterr()
    assert [line.split()[:5] for line in out.splitlines()[2:5]] == [
        ["1", "quick", "3", "2.69944", "better"],
        ["2", "<slow>", "3", "2.72657", "worse"],
        ["old", "3", "2.713", "baseline"],
    ]
    assert out.count("●") == 2 and "for <slow> failed" in err
    for report in ("report.html", "report.md"):
        text = (tmp_path / "out" / report).read_text()
        assert "candidates against old" in text and "2.69944 against 2.713" in text
    assert "<slow>" not in (tmp_path / "out/report.html").read_text()
    assert main(json.loads((tmp_path / "out/result.json").read_text())["command"][1:]) == 1
    assert capsys.readouterr().out == out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give one candidate"),
        (["-b", "new0.csv", "--candidate", "x", "new1.csv"], "Give one candidate"),
        (["--candidate", "x"], "a name and then the runs"),
        (["--candidate", "new0.csv", "new1.csv"], "a name and then the runs"),
        (["--candidate", "x", "new0.csv", "--candidate", "x", "new1.csv"], "Two candidates"),
        (["--candidate", "x", "new0.csv", "--candidate", "y", "new0.csv"], "given twice"),
        (["-b", "new0.csv", "--metric", "loss", "--metric", "Loss"], "asked for twice"),
        (["-b", "new0.csv", "--at", "end", "--window", "1:5"], "not both"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, compare, words, message):
    monkeypatch.chdir(tmp_path)
    write_csv(Path(), arm("old") + arm("new"))
    status, error = compare("-a", "old0.csv", *words)
    assert (status, message in error) == (2, True)


def test_other_metrics_on_request_and_for_one_run_against_one(tmp_path, compare):
    old, new = (
        write_csv(tmp_path, with_guard(arm(name), levels, "memory"))
        for name, levels in (("a", [8] * 3), ("b", [9] * 3))
    )
    both = compare("-a", *old, "-b", *new, "--metric", "loss", "--metric", "memory")[1]
    assert [(c["metric"], c["verdict"]) for c in both] == [("loss", "equivalent"), ("memory", "higher")]
    [single] = compare("-a", old[0], "-b", new[0])[1]
    assert [(movement["metric"], movement["delta_pct"]) for movement in single["also_moved"]] == [
        ("memory", 12.5)
    ]


@needs_public_data
def test_small_logs_of_one_run_each(compare):
    def against(baseline, candidate):
        return compare("-a", SMALL / f"{baseline}.log", "-b", SMALL / f"{candidate}.log")[1][0]

    exact = against("resume_full", "resume_exact")
    assert (exact["verdict"], exact["first_difference"], "all 5 shared" in exact["reason"]) == (
        "identical",
        None,
        True,
    )
    logged = against("resume_full", "resume_second_line")["first_difference"]
    assert (logged["step"], logged["pattern"], "mean of steps 6 and 7" in logged["suggests"]) == (
        7,
        "logging",
        True,
    )
    parted = against("one_v_one_a", "one_v_one_b")["first_difference"]
    assert (parted["step"], parted["delta_pct"]) == (4, pytest.approx(8, abs=0.01))
    broken = against("resume_full", "inf_grad_finite_loss")
    assert (broken["verdict"], "grad norm" in broken["reason"]) == ("diverged", True)


@needs_public_data
@pytest.mark.parametrize(
    ("old", "new", "status"), [("guard_maxtext_a", "guard_maxtext_b", 1), ("litgpt_1", "litgpt_4", 0)]
)
def test_small_logs_with_replicates(compare, old, new, status):
    ours, theirs = (sorted(SMALL.glob(f"{name}*")) for name in (old, new))
    code, [result] = compare("-a", *ours, "-b", *theirs, "--require", "equivalent")
    assert (code, result["verdict"], result["delta_pct"]) == (
        status,
        "equivalent",
        pytest.approx(0.002, abs=2e-4),
    )
