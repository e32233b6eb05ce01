import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console
from synthetic_runs import STEPS, arm, as_json, edited, pct, run, with_guard

from twinrun import compare
from twinrun.analysis.comparing.contrast import contrast
from twinrun.analysis.comparing.family import holm
from twinrun.analysis.comparing.result import result_of
from twinrun.report.terminal import print_result

FROZEN = Path(__file__).parents[1] / "frozen" / "v1" / "comparison.json"


def shown(comparisons, contrasts=()):
    console = Console(file=io.StringIO(), width=200)
    print_result(result_of(comparisons, contrasts), console)
    return console.file.getvalue()


def test_one_comparison_in_plain_words():
    baseline = with_guard(arm("a", tokens=STEPS * 16.8e6, settings={"tp": "1"}), [1, 1.01, 1.02])
    candidate = with_guard(arm("b", pct(0.1731), tokens=STEPS * 16.8e6, settings={"tp": "2"}), [8, 8.1, 8.2])
    output = shown([compare(baseline, candidate, name="gtp64", varied="rounding")])
    for words in (
        "gtp64: worse, and grad_norm moved",
        "+0.1731 % (95 % interval +0.1277 to +0.2185 %)",
        "-0.0453 to +0.0453 %; the delta is 3.8x that",
        "8.4B to 16.8B tokens (501 points)",
        "differ by rounding only",
        "tokens behind",
        "tp: 1 -> 2",
        "holds for one seed",
        "warning: The guard grad_norm",
    ):
        assert words in output


EVERY_VERDICT = [
    compare(arm("a"), arm("b", pct(-0.2)), name="first"),
    compare(arm("a", sd=0.01), arm("b", sd=0.01), name="noisy", max_runs=4),
    compare([run("a")], [run("b")], name="same"),
    compare([run("a")], [run("b", 0.1)], name="single", margin_abs=0.1),
    compare([run("a")], [edited(run("b"), 5, np.nan)], name="broken"),
]


@pytest.mark.parametrize("comparison", EVERY_VERDICT, ids=lambda c: c.name)
def test_every_verdict_is_shown_with_its_reason_and_has_the_same_keys(comparison):
    output = shown([comparison])
    assert f"{comparison.name}: {comparison.verdict}\n{comparison.reason}" in output
    assert "None" not in output and "nan" not in output
    assert as_json(comparison).keys() == as_json(EVERY_VERDICT[0]).keys()


def test_several_comparisons_are_one_table_that_loses_no_warning():
    family = holm([EVERY_VERDICT[0].with_warnings("Mind this."), *EVERY_VERDICT[1:]])
    output = shown(family, [contrast(*family[:2], name="gap")])
    rows = [line.split()[:2] for line in output.splitlines()[2:8]]
    assert rows == [*([c.name, c.verdict] for c in family), ["gap", "inconclusive"]]
    for words in (
        "warning: first: Mind this.",
        "broken: Run 'b' went non-finite",
        "(Holm); intervals are not",
    ):
        assert words in output


@pytest.mark.parametrize("copies", [1, 2])
def test_names_stay_text(copies):
    name = "[/bold][red]:smile:\x1b[2J"
    output = shown([compare(arm("a", warnings=(name,)), arm("b"), name=name)] * copies)
    assert "\x1b" not in output
    assert output.count(r"[/bold][red]:smile:\x1b[2J") == copies + 3


def test_a_stored_result_of_the_first_format_is_shown_without_numpy():
    script = (
        "import sys; from twinrun.formats.results import Result; "
        "from twinrun.report.terminal import print_result; "
        "print_result(Result.load(sys.argv[1])); sys.exit('numpy' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, FROZEN], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert "+0.1731 %" in done.stdout


def test_a_table_shows_a_guard_beside_its_verdict():
    moved = compare(with_guard(arm("a"), [1, 1.01, 1.02]), with_guard(arm("b"), [8, 8.1, 8.2]), name="moved")
    rows = [line.split()[:2] for line in shown([moved, EVERY_VERDICT[0]]).splitlines()[2:6]]
    assert rows == [["moved", "equivalent"], ["guard", "moved"], ["first", "better"], []]
