"""The real client, in a process of its own, against the loopback mock."""

import json
import os
import subprocess
import sys

import pytest
from wandb_mock import MockRun, serve

from twinrun.analysis.readers import read
from twinrun.errors import InputError

READ_EACH = """
import json, sys
from twinrun.analysis.readers import read
results = {}
for address in sys.argv[1:]:
    try:
        runs = read("wandb://team/" + address)
        results[address] = [{name: getattr(v, "tolist", lambda: v)() for name, v in vars(run).items()
                             if name != "guards"} for run in runs]
    except ValueError as error:
        results[address] = str(error)
print(json.dumps(results))
"""


def history(steps):
    # The grad norm is on some rows only, so a scan by keys would lose rows.
    return [
        {"_step": step, "lm loss": 9 - step / 1000, "samples vs steps": 8 * step}
        | ({} if step % 7 else {"grad-norm": 1.0})
        for step in steps
    ]


def read_each(mock, home, *addresses):
    done = subprocess.run(
        [sys.executable, "-c", READ_EACH, *addresses],
        env=os.environ | mock.environment(home),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        check=True,
        timeout=120,
    )
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with serve() as mock:
        config = {"seq_length": 4, "wandb_api_key": "sesame"}
        trainer = [{"_step": n, "train/global_step": 50 * n + 50, "train/loss": 2.0} for n in range(2)]
        mock.runs = {
            "long": MockRun(history(range(1, 5001)), config, display_name="tp1"),
            "r0": MockRun(history(range(1, 11)), group="arm/a"),
            "r1": MockRun([*history(range(1, 10)), {"_step": 10, "lm loss": "NaN"}], group="arm/a"),
            "live": MockRun(history(range(1, 11)), state="running", last_step=20),
            "trainer": MockRun(trainer),
            "empty": MockRun([]),
        }
        names = ("long", "arm/a", "live", "trainer", "empty", "typo")
        return read_each(mock, tmp_path_factory.mktemp("wandb"), *(f"pretraining/{name}" for name in names))


def test_run_of_5000_steps_arrives_whole(results):
    [run] = results["pretraining/long"]
    assert run["steps"] == list(range(1, 5001))
    assert run["values"] == [9 - step / 1000 for step in range(1, 5001)]
    assert (run["name"], run["tokens"][-1], run["sampling"]) == ("tp1", 160_000, "single_step")
    assert (run["settings"], run["warnings"]) == ({"seq_length": "4"}, [])


def test_group_gives_all_its_runs_and_keeps_a_nan(results):
    sound, diverged = results["pretraining/arm/a"]
    assert (sound["name"], diverged["name"], str(diverged["values"][-1])) == ("r0", "r1", "nan")


def test_incomplete_history_is_named(results):
    warnings = " ".join(results["pretraining/live"][0]["warnings"])
    assert "step 10 of 20" in warnings and "not finished" in warnings


def test_trainer_step_wins_over_the_log_counter(results):
    assert results["pretraining/trainer"][0]["steps"] == [50, 100]


def test_missing_or_empty_run(results):
    assert "no run with the id 'typo'" in results["pretraining/typo"]
    assert "no rows" in results["pretraining/empty"]


def test_refused_login(tmp_path):
    with serve() as mock:
        mock.refuse_login = True
        assert "wandb login" in read_each(mock, tmp_path, "pretraining/any")["pretraining/any"]


def test_incomplete_address():
    with pytest.raises(InputError, match="ENTITY/PROJECT/RUN_ID"):
        read("wandb://team/pretraining")
