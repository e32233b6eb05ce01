"""What the supervisor of one attempt makes of what its ranks do."""

import pytest
from plain_command import ALL_STEPS, STEP, Bench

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


def test_ranks_that_print_and_take_no_step_are_ended_and_slow_ones_are_not(bench):
    bench.write(
        "scripts/train.py", f"import time\n{STEP.format(1)}while True: print('waiting'), time.sleep(0.1)"
    )
    assert "it hung after step 1" in bench.attempt(stall_minutes=0.05).stored.manifest().error

    bench.write("scripts/train.py", "import time\n" + ALL_STEPS.replace("\n", "\ntime.sleep(1.2)\n"))
    assert bench.attempt(stall_minutes=0.05).stored.manifest().state == "finished"
