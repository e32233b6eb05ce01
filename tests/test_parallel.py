"""Work on several cores gives what it gives on one."""

import os
import subprocess
import sys

import pytest
from sample_logs import megatron_arguments, megatron_log, write
from sample_results import comparison, stored
from synthetic_runs import arm, write_csv

from twinrun.analysis.readers import locations
from twinrun.cli import main
from twinrun.parallel import mapped
from twinrun.report.documents import page


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 2)


@pytest.mark.parametrize("in_parallel", [False, True])
def test_answers_come_in_order_and_an_error_in_its_turn(in_parallel):
    def work(text):
        return int(text), os.getpid()

    seen = []
    with (
        pytest.raises(ValueError, match="first"),
        mapped(work, ["1", "2", "first", "second"], in_parallel=in_parallel) as answers,
    ):
        seen.extend(answers)
    assert [number for number, _ in seen] == [1, 2]
    assert all((process != os.getpid()) == in_parallel for _, process in seen)


def test_a_script_needs_no_main_guard(tmp_path):
    script = write(
        tmp_path,
        "from twinrun.parallel import mapped\n"
        "print('started')\n"
        "with mapped(abs, [-1, -2], in_parallel=True) as answers:\n"
        "    print(list(answers))\n",
        "script.py",
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "started\n[1, 2]\n", "")


@pytest.mark.parametrize("damaged", [False, True])
def test_logs_read_in_parallel_give_the_same_answer_warnings_and_error(
    tmp_path, monkeypatch, capsys, damaged
):
    losses = write(tmp_path, megatron_log(range(1, 1001))[:-30], "last-rank.log")
    arguments = write(tmp_path, megatron_arguments(seq_length=4, seed=1), "first-rank.log")
    others = [write(tmp_path, "no losses", f"{name}.txt") for name in "xy" if damaged]
    words = ["compare", "-a", losses, arguments, "-b", *write_csv(tmp_path, arm("b")), *others, "--json"]
    outcomes, pools = [], []
    monkeypatch.setattr(
        locations,
        "mapped",
        lambda *given, in_parallel: pools.append(in_parallel) or mapped(*given, in_parallel=in_parallel),
    )
    for threshold in (locations.PARALLEL_FROM_BYTES, 0):
        monkeypatch.setattr(locations, "PARALLEL_FROM_BYTES", threshold)
        outcomes.append((main(list(map(str, words))), *capsys.readouterr()))
    assert pools == [False, True]
    assert outcomes[0] == outcomes[1]
    status, printed, error = outcomes[1]
    if damaged:
        assert status == 2 and "x.txt has no loss line" in error
    else:
        assert status == 0 and "cut off" in printed and "arguments are taken from" in printed


@pytest.mark.slow
def test_pictures_drawn_in_parallel_are_the_same(monkeypatch):
    result, drawn = stored([comparison("worse"), comparison("diverged")]), []
    for threshold in (3, 2):
        monkeypatch.setattr(page, "PARALLEL_FROM", threshold)
        with page.drawing_pictures(result) as pictures:
            drawn.append(list(pictures))
    assert drawn[0] == drawn[1] and all(drawn[0])
