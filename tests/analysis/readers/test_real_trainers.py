"""What the real tqdm, Lightning and Trainer print, held to the losses that the script itself kept."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from sample_logs import warned, write

from twinrun.analysis.readers import read
from twinrun.errors import InputError

pytestmark = pytest.mark.slow
EVERY_STEP = list(range(1, 25))
DIGITS = 5e-3
"""tqdm shows three significant digits."""


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("printed")
    script = Path(__file__).parents[2] / "real_trainers.py"
    done = subprocess.run([sys.executable, script, folder], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return folder


def kept_by(printed, case):
    return json.loads((printed / f"{case}.json").read_text())


@pytest.mark.parametrize(
    ("case", "validated_every"),
    [
        ("tqdm", 8),
        ("tqdm_throttled", 8),
        ("tqdm_description", 8),
        ("tqdm_one_bar", 8),
        ("lightning", 8),
        ("lightning_steps_only", 8),
        ("lightning_validates_often", 4),
    ],
)
def test_a_bar_gives_each_steps_loss_once(printed, case, validated_every):
    kept = kept_by(printed, case)
    [run], [held_out] = (read(printed / f"{case}.log", metric) for metric in (None, "validation_loss"))
    assert run.steps.tolist() == EVERY_STEP and not warned(run, "Replays") and not run.resumed_at
    assert run.values.tolist() == pytest.approx(kept["train"], rel=DIGITS)
    assert held_out.steps.tolist() == EVERY_STEP[validated_every - 1 :: validated_every]
    assert held_out.values.tolist() == pytest.approx(kept["val"], rel=DIGITS)


def test_lightnings_mean_of_an_epoch_has_one_point_an_epoch(printed):
    losses = kept_by(printed, "lightning")["train"]
    [run] = read(printed / "lightning.log", "train_loss_epoch")
    assert run.steps.tolist() == [8, 16, 24]
    assert run.values.tolist() == pytest.approx(
        [sum(losses[at : at + 8]) / 8 for at in (0, 8, 16)], rel=DIGITS
    )


def test_lightnings_rich_bar_leaves_no_curve(printed):
    with pytest.raises(InputError, match=r"only the last state of a progress bar.*metrics\.csv"):
        read(printed / "lightning_rich.log")


@pytest.mark.parametrize("case", ["tqdm", "lightning", "tqdm_one_bar", "trainer"])
def test_two_real_jobs_in_one_file_are_two_runs(printed, tmp_path, case):
    text = (printed / f"{case}.log").read_bytes()
    first, second = read(write(tmp_path, text + b"\n" + text.replace(b".5", b".6")))
    assert first.values.tolist() == read(printed / f"{case}.log")[0].values.tolist()
    assert second.steps.tolist() == first.steps.tolist()


@pytest.mark.parametrize("case", ["trainer", "trainer_no_bar"])
def test_trainers_lines_whole_and_resumed(printed, case):
    for name, first in ((case, 1), (f"{case}_resumed", 6)):
        kept = kept_by(printed, name)
        [run], [held_out] = (read(printed / f"{name}.log", metric) for metric in (None, "validation_loss"))
        assert run.steps.tolist() == list(range(first, 13)) and run.ended_on_purpose
        assert run.values.tolist() == pytest.approx(kept["train"][first - 1 :], rel=1e-3)
        assert held_out.steps.tolist() == [step for step in (4, 8, 12) if step >= first]
        assert held_out.values.tolist() == pytest.approx(kept["val"][-held_out.steps.size :], rel=1e-3)


def test_trainers_output_folder(printed, tmp_path):
    folder = shutil.copytree(printed / "trainer", tmp_path / "output")
    kept = kept_by(printed, "trainer_no_bar_resumed")
    [run] = read(folder)
    assert (run.steps.tolist(), run.values.tolist(), run.planned_steps) == (kept["steps"], kept["train"], 24)
    shutil.rmtree(folder / "checkpoint-24")
    assert read(folder)[0].steps[-1] == 20
    # A later, shorter training wrote into the same folder.
    state = folder / "checkpoint-10" / "trainer_state.json"
    state.write_text(state.read_text().replace('"loss": ', '"loss": 1'))
    with pytest.raises(InputError, match="states of two trainings"):
        read(folder)
