"""What the supervisor of one attempt makes of what its ranks do."""

import time
import types

import pytest
from plain_command import LINE, Bench

from twinrun.launch.runs.rank_output import RankOutput

SECRET = "correct-horse-battery-staple"


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def test_no_secret_that_a_script_prints_is_stored(bench, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", SECRET)
    bench.write(
        "scripts/train.py",
        "import os, time\nkey = os.environ['MY_SERVICE_TOKEN']\nprint('Authorization: Basic c2Vz' + 'YW1l')\n"
        "print('using', key[:9], end='', flush=True), time.sleep(0.2), print(key[9:], 'to log in')\n"
        "raise ValueError(key)",
    )
    attempt = bench.attempt()
    stored = b"".join(file.read_bytes() for file in (bench.path / "out").rglob("*") if file.is_file())
    assert SECRET.encode() not in stored and b"c2VzYW1l" not in stored
    assert "using *** to log in\n" in attempt.log.read_text()
    assert attempt.stored.manifest().error == "ValueError: ***"


def test_ranks_that_print_and_take_no_step_are_ended_and_slow_ones_are_not(bench, monkeypatch):
    attempt, started = bench.begin(stall_minutes=60), time.monotonic()

    def is_ended_at(minute, printed):
        with attempt.log.open("a") as log:
            print(printed, file=log)
        clock = types.SimpleNamespace(monotonic=lambda: started + 60 * minute)
        monkeypatch.setattr("twinrun.launch.runs.attempt.time", clock)
        return attempt.follow()

    assert not is_ended_at(50, "starting")
    assert not is_ended_at(55, LINE.format(1))
    assert not is_ended_at(110, "waiting")
    assert not is_ended_at(114, LINE.format(2))
    assert is_ended_at(175, "waiting")
    assert attempt.conclude("killed") == "failed"
    assert "it hung after step 2" in attempt.stored.manifest().error


def test_what_two_ranks_print_at_once_stays_on_lines_of_its_own(tmp_path):
    output = RankOutput(tmp_path / "log")
    with output.new_pipe().open("wb", 0) as first, output.new_pipe().open("wb", 0) as second:
        for rank, text in [
            (first, b"loss 3.2"),
            (second, b"17 files"),
            (first, b"\ncut"),
            (second, b"\noff"),
        ]:
            rank.write(text)
    output.close()
    assert sorted((tmp_path / "log").read_text().splitlines()) == ["17 files", "cut", "loss 3.2", "off"]
