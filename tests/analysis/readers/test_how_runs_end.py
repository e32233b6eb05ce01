"""What a log says of its run beside the curve: the plan, the end, the rounding and replaced NaNs."""

import json

import numpy as np
import pytest
from sample_logs import falling, megatron_line, megatron_log, titan_line, write

from twinrun.analysis.curves.run import Run
from twinrun.analysis.readers import read
from twinrun.analysis.readers.runs import segments

CURVE = 3 + 8 / np.arange(1, 60) ** 0.7


def read_text(folder, text, metric=None, name="train.log"):
    [run] = read(write(folder, text, name), metric)
    return run


@pytest.mark.parametrize(
    ("message", "on_purpose"),
    [
        ("exiting program at iteration 30", True),
        ("after training is done", True),
        ("exiting program after receiving SIGTERM.", False),
        ("exiting program after 230.1 minutes", False),
    ],
)
def test_megatron_says_why_it_ended(tmp_path, message, on_purpose):
    text = megatron_log(range(1, 31)) + f"[{message}] datetime: 2026-01-05 10:00:00 \n"
    run = read_text(tmp_path, text)
    assert (run.planned_steps, run.ended_on_purpose) == (1000, on_purpose)
    assert not read_text(tmp_path, text + megatron_log(range(31, 40))).ended_on_purpose


@pytest.mark.parametrize(("last", "on_purpose"), [(30, True), (29, False)])
def test_exit_interval_in_the_arguments(tmp_path, last, on_purpose):
    run = read_text(tmp_path, megatron_log(range(1, last + 1), exit_interval=30))
    assert run.ended_on_purpose == on_purpose


@pytest.mark.parametrize("ending", ["", "INFO - Training completed\n"])
def test_torchtitan_plan_and_end(tmp_path, ending):
    start = "Trainer is initialized with total steps 100 (warmup 10)\n"
    run = read_text(tmp_path, start + titan_line(1, 8.12345) + titan_line(2, 7.54321) + ending)
    assert (run.planned_steps, run.ended_on_purpose, run.resolution) == (100, bool(ending), 1e-5)


@pytest.mark.parametrize("summary", [[], [{"step": 2, "train_runtime": 9.0, "train_loss": 2.5}]])
def test_hugging_face_plan_and_end(tmp_path, summary):
    history = [{"step": 1, "loss": 3.1}, {"step": 2, "loss": 2.2}, *summary]
    run = read_text(tmp_path, json.dumps({"max_steps": 50, "log_history": history}))
    assert (run.planned_steps, run.ended_on_purpose) == (50, bool(summary))


def test_a_table_plans_nothing(tmp_path):
    run = read_text(tmp_path, "step,loss\n1,3.25\n2,3.10\n")
    assert (run.planned_steps, run.ended_on_purpose, run.resolution) == (None, False, 0.01)


@pytest.mark.parametrize(("style", "unit"), [(".2f", 0.01), (".4f", 1e-4), (".4g", 1e-3), (".17g", None)])
def test_resolution_is_told_from_the_numbers(style, unit):
    values = np.array([float(format(value, style)) for value in CURVE])
    assert Run.from_arrays(range(values.size), values).resolution == unit
    if unit:
        assert Run.from_arrays(range(values.size), values.astype(np.float32)).resolution == unit


def test_megatron_prints_seven_digits_whatever_they_are(tmp_path):
    assert read_text(tmp_path, megatron_line(1, 5.5)).resolution == 1e-6


@pytest.mark.parametrize(("loss", "replaced"), [(None, (6,)), (falling(6), ())])
def test_a_nan_that_a_restart_replaced_is_kept(tmp_path, loss, replaced):
    first = megatron_log(range(1, 6)) + megatron_line(6, loss) + megatron_line(7, loss)
    second = megatron_log(range(5, 11))
    parts = [read_text(tmp_path, first, name="1.log"), read_text(tmp_path, second, name="2.log")]
    for run in (read_text(tmp_path, first + second), *segments.stitch(parts)):
        assert np.isfinite(run.values).all() and run.replayed_non_finite == replaced
    assert parts[0].replayed_non_finite == ()
