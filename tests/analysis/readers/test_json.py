import json
import math

import numpy as np
import pytest
from sample_logs import warned, write

from twinrun.analysis.readers import read
from twinrun.errors import InputError

ROWS = [{"step": step, "loss": 5.0 - step, "tokens": 10 * step} for step in (1, 2, 3)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\ufeff\n" + LINES.replace("\n", "\r\n\r\n").rstrip(),
        '{"config": {"lr": 0.1}}\n' + LINES,
        json.dumps(ROWS),
        json.dumps({"history": ROWS}, indent=2),
        json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
        "".join(
            json.dumps({"step": r["step"], "tokens": r["tokens"], "train": {"loss": r["loss"]}}) + "\n"
            for r in ROWS
        ),
    ],
)
def test_records_in_any_usual_shape(tmp_path, text):
    [run] = read(write(tmp_path, text))
    assert (run.values.tolist(), run.tokens.tolist(), run.warnings) == ([4, 3, 2], [10, 20, 30], ())


@pytest.mark.parametrize("spelling", ["NaN", '"nan"', "null", "Infinity"])
def test_nan_in_any_spelling(tmp_path, spelling):
    [run] = read(write(tmp_path, LINES + f'{{"step": 4, "loss": {spelling}, "tokens": 40}}\n'))
    assert np.isfinite(run.values).tolist() == [True, True, True, False]


def test_null_in_the_middle_is_a_nan_unless_the_loss_is_logged_sparsely(tmp_path):
    def values(*losses):
        text = "".join(json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in enumerate(losses))
        return read(write(tmp_path, text))[0].values

    np.testing.assert_equal(values(5, 4, None, 3, 2), [5, 4, math.nan, 3, 2])
    np.testing.assert_equal(values(5, None, 4, None, 3), [5, 4, 3])


def test_broken_line_is_forgiven_only_at_the_end(tmp_path):
    [run] = read(write(tmp_path, LINES + '{"step": 4, "loss": 1.'))
    assert run.steps.tolist() == [1, 2, 3] and warned(run, "cut off")
    with pytest.raises(InputError, match="line 4 is no JSON object"):
        read(write(tmp_path, LINES + '{"step": 4, "lo\n' + LINES))


def test_cut_off_document_is_refused(tmp_path):
    with pytest.raises(InputError, match="damaged or cut off"):
        read(write(tmp_path, json.dumps({"log_history": ROWS}, indent=1)[:-20]))


def test_golden_values_tell_a_step_not_logged_from_a_nan(tmp_path):
    values = {"10": 2.0, "1": "nan", "5": 3.0, "15": math.nan, "20": "nan"}
    [run] = read(
        write(tmp_path, json.dumps({"lm loss": {"values": values}, "num-zeros": {"values": {"1": 7}}}))
    )
    assert run.steps.tolist() == [5, 10, 15]
    np.testing.assert_equal(run.values, [3, 2, math.nan])


def test_golden_values_as_a_list(tmp_path):
    golden = {
        "lm loss": {"start_step": 0, "end_step": 10, "step_interval": 5, "values": [3.0, 2.0]},
        "time": 0.1,
    }
    [run] = read(write(tmp_path, json.dumps(golden)))
    assert run.steps.tolist() == [0, 5] and warned(run, "from 0")


@pytest.mark.parametrize(("interval", "sampling"), [(1, "single_step"), (10, "interval_mean")])
def test_hugging_face_leaves_out_the_closing_summary(tmp_path, interval, sampling):
    history = [
        {"step": interval, "loss": 3.0, "num_input_tokens_seen": 100, "epoch": 0.1},
        {"step": interval, "eval_loss": 3.5, "epoch": 0.1},
        {"step": 2 * interval, "loss": 2.0, "num_input_tokens_seen": 200, "epoch": 0.2},
        {"step": 2 * interval + 1, "train_loss": 2.5, "train_runtime": 9.0, "epoch": 0.2},
    ]
    path = write(tmp_path, json.dumps({"log_history": history, "train_batch_size": 4}, indent=2))
    [run] = read(path)
    assert (run.values.tolist(), run.tokens.tolist(), run.sampling) == ([3, 2], [100, 200], sampling)
    assert run.settings == {"train_batch_size": "4"}
    assert read(path, "eval_loss")[0].values.tolist() == [3.5]
