import json

import numpy as np
import pytest
from synthetic_runs import STEPS, arm, edited, pct, run, with_guard, write_csv

from twinrun.cli import main
from twinrun.formats import store


@pytest.fixture
def twinrun(tmp_path, capsys):
    def compare(baseline, candidate, *flags):
        status = main(
            ["compare", "-a", *write_csv(tmp_path, baseline), "-b", *write_csv(tmp_path, candidate), *flags]
        )
        return status, *capsys.readouterr()

    return compare


def test_json_is_all_that_is_printed(twinrun):
    tokens = STEPS * 16.8e6
    status, out, err = twinrun(
        arm("a", tokens=tokens), arm("b", pct(0.1731), tokens=tokens), "--window", "4B:16.8B", "--json"
    )
    result = json.loads(out)
    [comparison] = result["comparisons"]
    assert (status, err, result["format_version"]) == (0, "", 1)
    assert (comparison["metric"], comparison["verdict"], comparison["warnings"]) == ("loss", "worse", [])
    assert comparison["ci_pct"][0] < comparison["delta_pct"] == pytest.approx(0.1731)


@pytest.mark.parametrize(
    ("candidate", "flags", "verdict", "status"),
    [
        (arm("b"), ["--require", "equivalent"], "equivalent", 0),
        (arm("b", pct(0.3)), [], "worse", 0),
        (arm("b", pct(0.3)), ["--require", "not-worse"], "worse", 1),
        (arm("b", pct(0.3)), ["--require", "not-worse", "--margin", "0.5"], "equivalent", 0),
        (arm("b", pct(0.3)), ["--margin-abs", "0.05"], "equivalent", 0),
        (arm("b", pct(-0.3)), ["--require", "not-worse"], "better", 0),
        (arm("b", pct(-0.3)), ["--require", "equivalent"], "better", 1),
        (arm("b", sd=0.01), ["--require", "not-worse"], "inconclusive", 1),
        ([edited(run("b"), 5, np.nan)], [], "diverged", 0),
        ([edited(run("b"), 5, np.nan)], ["--require", "not-worse"], "diverged", 1),
    ],
)
def test_the_gate(twinrun, candidate, flags, verdict, status):
    result, out, err = twinrun(arm("a"), candidate, *flags)
    assert (result, out.split("\n")[0].split()[-1], "failed" in err) == (status, verdict, bool(status))


def test_a_guard_fails_the_gate(twinrun):
    arms = with_guard(arm("a"), [1, 1.1, 0.9]), with_guard(arm("b"), [8, 8.4, 9])
    status, _, err = twinrun(*arms, "--require", "equivalent")
    assert (status, "grad_norm moved" in err) == (1, True)


def test_the_design_reaches_the_result(twinrun):
    _, out, _ = twinrun(arm("a"), arm("b"), "--paired", "--varied", "seed", "--max-runs", "4", "--json")
    [result] = json.loads(out)["comparisons"]
    assert (result["method"], result["varied"], result["tests"]["level"]) == ("paired", "seed", 0.0213)


@pytest.mark.parametrize(
    ("candidate", "flags", "words"),
    [
        (arm("b"), ["--window", "5000:6000"], "holds no points"),
        (arm("b"), ["--margin", "nan"], "margin"),
        (arm("b"), ["--floor", "missing.json"], "no floor file"),
        (arm("b", steps=STEPS + 2000), [], "b0"),
        (arm("b", metric="val_loss"), [], "b0"),
        (arm("a"), [], "given twice"),
        ([edited(run("b7"), 5, 0)], [], "b7"),
    ],
)
def test_bad_input_is_one_line_and_status_2(twinrun, candidate, flags, words):
    status, out, err = twinrun(arm("a"), candidate, *flags, "--json")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err


def test_run_folders(tmp_path, capsys):
    def folders(name, offset):
        for i, replicate in enumerate(arm(name, offset, steps=STEPS[:50])):
            folder = store.RunFolder(tmp_path / replicate.name)
            config = {"ranks": "emulated", "varied": "rounding"}
            folder.create(
                store.Manifest(
                    id=replicate.name,
                    arm=name,
                    replicate=i,
                    config=config,
                    first_step=0,
                    last_step=replicate.steps.size,
                )
            )
            with folder.recorder(folder.begin_attempt()) as record:
                for step, loss in zip(replicate.steps, replicate.values, strict=True):
                    record({"step": int(step), "loss": loss, "step_seconds": 0.1})
            folder.update(state="finished")
            yield str(folder.path)

    assert main(["compare", "-a", *folders("a", 0), "-b", *folders("b", pct(0.3)), "--json"]) == 0
    [result] = json.loads(capsys.readouterr().out)["comparisons"]
    assert (result["verdict"], result["varied"]) == ("worse", "rounding")
    assert result["step_time"]["reason"] == "ranks were emulated"
